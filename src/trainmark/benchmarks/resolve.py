"""What a worker chooses where its Spec leaves a choice, and how the ranks agree on it."""

import dataclasses
import platform
from dataclasses import dataclass
from typing import Any

from trainmark.accelerators.cuda import Gpu
from trainmark.core.errors import UsageError, require_hosts_agree
from trainmark.core.events import Ranks, Resolved
from trainmark.core.reporter import Reporter
from trainmark.core.result import Options, RankInfo
from trainmark.core.serialization import to_json
from trainmark.machine.limits import cpu_model
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import Communicator
from trainmark.timing.stopping import LoopOptions

MAX_TIME = 30.0
MIN_TIME = {"cpu": 3.0, "gpu": 10.0}  # a GPU slows as it heats
COSTLY_BLOCK_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class RunLength:
    steps: int | None = None
    warmup: int | None = None
    min_time: float | None = None
    max_time: float | None = None

    @classmethod
    def of(cls, spec: Spec) -> "RunLength":
        return cls(
            steps=spec.steps, warmup=spec.warmup, min_time=spec.min_time, max_time=spec.max_time
        )

    def with_time_limits(self, device: str) -> "RunLength":
        """Fill in the default limits, which apply only where the length is open."""
        if self.steps is not None:
            return self
        max_time = self.max_time or max(MAX_TIME, self.min_time or 0)
        min_time = min(MIN_TIME[device], max_time) if self.min_time is None else self.min_time
        return dataclasses.replace(self, min_time=min_time, max_time=max_time)

    def loop_options(
        self, costly_ends: bool, compile_steps: int = 1, total_steps: int | None = None
    ) -> LoopOptions:
        """A block's end is costly on a GPU, and in a distributed job."""
        return LoopOptions(
            steps=self.steps,
            total_steps=total_steps,
            warmup=self.warmup,
            min_time=self.min_time or 0.0,
            max_time=self.max_time,
            compile_steps=compile_steps,
            block_seconds=COSTLY_BLOCK_SECONDS if costly_ends else LoopOptions.block_seconds,
            costly_ends=costly_ends,
        )


class Resolution:
    """Collects the options that set-up chooses, and reports them once, as its block ends.

    It reports after a failure too: `trainmark tune` needs the batch that ran out of memory.
    """

    def __init__(self, spec: Spec, plan: Plan, report: Reporter) -> None:
        self._spec, self._plan, self._report = spec, plan, report
        self._options: dict[str, Any] = {}
        self._keys = {each.key for each in options_of(type(spec))}
        self.add(devices=plan.devices, gpus=plan.gpus, rendezvous=plan.rendezvous)

    def __enter__(self) -> "Resolution":
        return self

    def __exit__(self, *_: object) -> None:
        self._report.emit(Resolved(Options.of(self._options)))

    def add(self, **options: Any) -> None:
        """Keys that are not options of this Spec are dropped."""
        self._options |= {key: to_json(v) for key, v in options.items() if key in self._keys}

    def get(self, key: str) -> Any:
        return self._options.get(key)

    def require_agreement(
        self, gpu: Gpu | None, communicator: Communicator, terms: dict[str, object] | None = None
    ) -> None:
        """Automatic choices follow the machine, so even equal requests must be compared again."""
        own = RankInfo(
            rank=communicator.rank,
            host=platform.node(),
            gpu=gpu.uuid if gpu else None,
            gpu_name=gpu.name if gpu else None,
            cpu_model=cpu_model(),
        )
        shared = self._plan.shared_options(self._spec, self._options) | (terms or {})
        everyone = communicator.exchange([shared, own])
        require_hosts_agree([theirs for theirs, _ in everyone], "rank")
        ranks = [RankInfo.of(info) for _, info in everyone]
        gpus = [rank.gpu for rank in ranks if rank.gpu]
        if repeated := next((each for each in gpus if gpus.count(each) > 1), None):
            raise UsageError(f"There are more ranks than GPUs: several were given {repeated}.")
        if communicator.size > 1:
            self._report.emit(Ranks(ranks))
