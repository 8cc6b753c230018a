"""What a trainer computes with: the Spec, its Plan, and the choices that the Spec left open."""

from dataclasses import dataclass, field

from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Read these fields here and not from `spec`, where they are as the user gave them."""

    spec: TrainSpec
    plan: Plan = field(default_factory=Plan)
    device: str = "cpu"
    threads: int = 1
    precision: str = "fp32"
    layout: str = "channels_first"
    compile: bool = False
    batch_size: int = 1  # per device
    loss: str = "cross_entropy"  # of a layer graph
    language_model: bool = False
    is_traced: bool = False  # on fake tensors, which have shapes and no values

    @property
    def optimizer(self) -> str:
        default = "adamw" if self.language_model and self.spec.trains else "momentum"
        return self.spec.optimizer or default

    @property
    def device_count(self) -> int:
        """On this host."""
        return self.plan.devices

    @property
    def server_count(self) -> int:
        return self.plan.server_count(self.spec)

    @property
    def data_parallel_size(self) -> int:
        """How many different batches the job trains on at once."""
        return self.plan.worker_count // self.spec.tensor_parallel

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.data_parallel_size
