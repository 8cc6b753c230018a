"""The Plan: where one Result's processes run. The Spec says what was asked, and never changes."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from trainmark.core import secrets
from trainmark.spec.base import Spec


@dataclass(frozen=True, kw_only=True)
class Paths:
    """The Spec's files, as the measured host finds them once they are staged."""

    model: str | None = None
    monitors: tuple[str, ...] = ()
    data: str | None = None
    checkpoint_dir: str | None = None
    trace: str | None = None
    requirements: tuple[str, ...] = ()  # of --with, which may be paths too

    @classmethod
    def of(cls, spec: Spec) -> "Paths":
        named = {
            key: getattr(spec, key, None) for key in ("model", "data", "checkpoint_dir", "trace")
        }
        return cls(**named, monitors=spec.monitor, requirements=spec.with_)


@dataclass(frozen=True, kw_only=True)
class Plan:
    # The runner decides these.
    repeats: int = 1
    size: int | None = None  # this point of a sweep over sizes
    device_index: int | None = None  # this point of --each-device
    hosts: tuple[str, ...] = ()  # to reach over SSH
    ssh_options: tuple[str, ...] = ()
    instance_group: str | None = None  # the EC2 instances that the hosts are
    deadline: float | None = None  # by which they must be done, in seconds since 1970
    hosts_count: int = 1  # under torchrun, srun or mpirun, each task counts as a host
    host_rank: int = 0
    local_size: int = 1  # such tasks on this machine
    local_rank: int = 0
    rendezvous: str | None = None
    paths: Paths = Paths()

    # The agent decides these, since only the measured host knows its devices.
    device: Literal["auto", "cpu", "gpu"] = "auto"
    devices: int = 1  # on this host
    gpus: tuple[int, ...] = ()  # as --gpus numbers them

    @classmethod
    def for_spec(cls, spec: Spec) -> "Plan":
        """What follows from the Spec alone."""
        keys = ("hosts_count", "host_rank", "rendezvous", "gpus")
        return cls(
            repeats=spec.repeats,
            hosts=spec.host,
            ssh_options=spec.ssh_option,
            paths=Paths.of(spec),
            device=spec.device,
            **{key: getattr(spec, key) for key in keys if hasattr(spec, key)},
        )

    @property
    def rendezvous_address(self) -> tuple[str, int]:
        host, _, port = str(self.rendezvous).rpartition(":")
        return host.strip("[]"), int(port)

    def record(self, spec: Spec) -> dict[str, Any]:
        """The Spec's options as a Result records them, narrowed to this Plan's point."""
        record = spec.to_record()
        own: dict[str, Any] = {
            "repeats": self.repeats,
            "host": list(self.hosts),
            "ssh_option": [secrets.masked_ssh_option(text) for text in self.ssh_options],
            "each": False,
            "with": [secrets.without_credentials(text) for text in self.paths.requirements],
            "size": [self.size] if self.size else record.get("size"),
        }
        record |= {key: value for key, value in own.items() if key in record}
        if "hosts_count" in record:
            keys = "hosts_count host_rank local_size local_rank rendezvous device_index".split()  # noqa: SIM905
            record |= {key: getattr(self, key) for key in keys}
        return record

    def check(self, spec: Spec) -> None:
        """Refuse a Spec that cannot run as placed."""
        placed_spec(spec, self, with_devices=False)

    def is_distributed(self, spec: Spec) -> bool:
        """Whether it runs as ranks of torch.distributed, and not as one process."""
        return bool(getattr(placed_spec(spec, self), "is_distributed", False))

    def local_ranks(self, spec: Spec) -> list[int]:
        """The ranks that this host's worker forks."""
        placed: Any = placed_spec(spec, self)
        return list(placed.local_ranks) if self.is_distributed(spec) else []


def placed_spec(spec: Spec, plan: Plan, with_devices: bool = True) -> Spec:  # TRANSITION
    keys = "hosts_count host_rank local_size local_rank rendezvous device_index device gpus"
    changes: dict[str, Any] = {key: getattr(plan, key) for key in keys.split()}
    changes |= {
        key: getattr(plan.paths, key) for key in ("model", "data", "checkpoint_dir", "trace")
    }
    changes |= {"devices": plan.devices} if with_devices else {}
    changes |= {"repeats": plan.repeats}
    if plan.size:
        changes |= {"size": (plan.size,), "largest_size": max(getattr(spec, "size", ()))}
    return dataclasses.replace(spec, **{k: v for k, v in changes.items() if hasattr(spec, k)})
