"""What a launcher asks of an agent, and how an agent asks for a turn."""

import time
from dataclasses import dataclass, field
from typing import Any

from trainmark.core.result import Software
from trainmark.core.turns import TurnEnded
from trainmark.spec import make_spec
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan


@dataclass(frozen=True)
class TurnOrder:
    """A side's place among those that take turns on its host, in the order of their starts."""

    index: int
    count: int


@dataclass(frozen=True)
class TurnRequest:
    state: TurnEnded
    all_sides_fit: bool  # in this host's memory and its GPUs'
    gpus: list[str]
    was_disturbed: bool  # other processes or the hypervisor took its cores in the last turn


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """One process of one run, on one host."""

    benchmark: str
    options: dict[str, Any]  # the Spec's, which may hold secrets
    plan: Plan
    repeat: int = 0
    software: Software = field(default_factory=Software)  # the launcher's trainmark
    seconds_left: float | None = None  # until the Plan's deadline; the host's clock may differ
    files: dict[str, str] | None = None  # to stage, in base64; None where the host is ours
    in_container: bool = False
    standard_input: int | None = None  # a descriptor that a local agent inherits
    runs_user_program: bool = False  # which is never killed unannounced, and needs no uv
    turn_order: TurnOrder | None = None  # None for a whole process

    def spec(self) -> Spec:
        return make_spec(self.benchmark, self.options)

    @classmethod
    def create(cls, spec: Spec, plan: Plan, repeat: int = 0, **more: Any) -> "RunRequest":
        from trainmark.core.version import trainmark_facts  # slow, and of no use to an agent

        return cls(
            benchmark=spec.benchmark,
            options=spec.to_options() | {"ssh_option": []},
            plan=plan,
            repeat=repeat,
            software=Software.of(trainmark_facts()),
            seconds_left=plan.deadline and plan.deadline - time.time(),
            **more,
        )
