"""The options that every benchmark has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from trainmark.core import secrets
from trainmark.core.errors import UsageError, unknown_name
from trainmark.spec.options import (
    NOT_NEGATIVE,
    POSITIVE,
    Bounds,
    Needs,
    Option,
    as_items,
    option,
    options_of,
    parse_pairs,
)
from trainmark.spec.targets import CloudOptions, TargetOptions

S = TypeVar("S", bound="Spec")

NO_PAIRS: Mapping[str, str] = {}


def _parse_clocks(value: object) -> str:
    text = ",".join(map(str, as_items(value)))
    if not (found := re.fullmatch(r"\s*([1-9][0-9]{1,4})\s*,\s*([1-9][0-9]{1,4})\s*", text)):
        raise ValueError(f"expected MEMORY,GRAPHICS in MHz, as in 877,1312, not {text!r}.")
    return f"{found[1]},{found[2]}"


@dataclass(frozen=True, kw_only=True)
class ClockOptions:
    group: ClassVar[str] = "Machine and environment"

    gpu_clocks: str | None = option(
        None,
        "setting",
        "Set GPU clocks to MEMORY,GRAPHICS MHz during the run. Requires root.",
        parse=_parse_clocks,
        needs=Needs("a GPU", lambda spec: spec.device != "cpu"),
    )


@dataclass(frozen=True, kw_only=True)
class TimingOptions:
    group: ClassVar[str] = "Timing"

    steps: int | None = option(
        None, "setting", "Time exactly this many steps, after warm-up.", POSITIVE
    )
    warmup: int | None = option(
        None,
        "setting",
        "Number of untimed warm-up steps. Default: detected automatically.",
        NOT_NEGATIVE,
    )
    min_time: float | None = option(
        None,
        "setting",
        "Measure for at least this many seconds. Default: 10 on a GPU, 3 on a CPU.",
        NOT_NEGATIVE,
    )
    max_time: float | None = option(
        None,
        "setting",
        "Measure for at most this many seconds. Default: 30, unless the run has a fixed length.",
        POSITIVE,
    )
    repeats: int = option(
        1,
        "setting",
        "Repeat the run in this many fresh processes, and report the confidence interval across "
        "them.",
        Bounds(at_least=1, at_most=10_000),
    )
    timeout: float | None = option(
        None, "setting", "Stop a process that runs longer than this many seconds.", POSITIVE
    )
    stall_timeout: float = option(
        900.0, "setting", "Stop a process that makes no progress for this many seconds.", POSITIVE
    )

    def check_together(self) -> None:
        if self.min_time is None:
            return
        if self.steps is not None:
            raise UsageError("--steps fixes the length, so --min-time cannot apply. Drop one.")
        if self.max_time is not None and self.min_time > self.max_time:
            raise UsageError(f"--min-time {self.min_time:g} exceeds --max-time {self.max_time:g}.")


_MONITORS_ON = Needs("the monitors on", lambda spec: not spec.no_monitors)


@dataclass(frozen=True, kw_only=True)
class MonitorOptions:
    group: ClassVar[str] = "Monitors"

    no_monitors: bool = option(False, "setting", "Turn off resource monitoring.")
    monitor_rate: float = option(
        10.0,
        "setting",
        "Resource monitoring rate, in samples per second.",
        Bounds(at_least=0.01, at_most=100),
        needs=_MONITORS_ON,
    )
    monitor: tuple[str, ...] = option(
        (),
        "placement",
        "Add a custom monitor: FILE.py:CLASS or MODULE:CLASS. Repeatable.",
        needs=_MONITORS_ON,
    )


@dataclass(frozen=True, kw_only=True)
class Spec(ClockOptions, CloudOptions, TargetOptions, MonitorOptions, TimingOptions):
    """What to run. None stands for an automatic choice, which the worker resolves."""

    group: ClassVar[str] = "Machine and environment"
    benchmark: ClassVar[str]
    uses_framework: ClassVar[bool] = True
    meaningless: ClassVar[tuple[str, ...]] = ()  # the keys of inherited options that do not apply

    framework: Literal["torch", "jax", "tensorflow", "mxnet"] = option(
        "torch", "setting", "The framework to measure."
    )
    device: Literal["auto", "cpu", "gpu"] = option(
        "auto", "placement", "Device to run on; auto uses the GPU if there is one."
    )
    threads: int | None = option(
        None,
        "setting",
        "Number of CPU compute threads. Default: one per available physical core.",
        Bounds(at_least=1, at_most=4096),
    )
    preset: Literal["tuned", "stock"] = option(
        "tuned",
        "setting",
        "Framework settings: tuned applies speed optimizations, and stock keeps the framework's "
        "defaults.",
    )
    seed: int = option(
        0, "setting", "Random seed for weights, data and dropout.", Bounds(at_least=0, below=2**31)
    )
    python: str | None = option(
        None, "placement", "Run with this Python interpreter or virtual environment."
    )
    with_: tuple[str, ...] = option(
        (),
        "placement",
        "Run in a cached environment with this package installed, such as torch==2.14. Repeatable.",
    )
    commit: str | None = option(
        None,
        "placement",
        "Measure your code at this git commit, branch or tag, in a temporary checkout.",
    )
    env: Mapping[str, str] = option(
        NO_PAIRS,
        "setting",
        "Set an environment variable, KEY=VALUE, in the measured process. Repeatable.",
        parse=parse_pairs,
    )
    label: Mapping[str, str] = option(
        NO_PAIRS,
        "placement",
        "Attach a label, KEY=VALUE, to the result. Repeatable.",
        parse=parse_pairs,
    )

    def __post_init__(self) -> None:
        options = options_of(type(self))
        for each in options:
            object.__setattr__(self, each.name, each.convert(getattr(self, each.name)))
        for each in options:
            given = getattr(self, each.name) != each.default
            if given and each.needs and not each.needs.holds(self):
                raise UsageError(f"{each.flag} needs {each.needs.description}.")
        for base in type(self).__mro__:
            if check := vars(base).get("check_together"):
                check(self)

    def check_together(self) -> None:
        if self.host_count > 1 and not self.each and not hasattr(self, "hosts_count"):
            raise UsageError(f"`{self.benchmark}` cannot span several hosts. Add --each.")
        files = (getattr(self, name, None) for name in ("trace", "mlperf_log"))
        if self.each and self.host_count > 1 and (written := next(filter(None, files), None)):
            raise UsageError(f"With --each, every host would write to {written}.")

    @classmethod
    def offered_options(cls) -> list[Option]:
        """Those that help, the docs and suite files list."""
        return [o for o in options_of(cls) if not o.hidden and o.key not in cls.meaningless]

    @classmethod
    def from_options(cls: type[S], options: Mapping[str, Any]) -> S:
        names = {each.key: each.name for each in options_of(cls)}
        for key in options:
            if key.rstrip("_") not in names:
                raise unknown_name(f"{cls.benchmark} option", key, names)
        return cls(**{names[key.rstrip("_")]: value for key, value in options.items()})

    def to_options(self) -> dict[str, Any]:
        """As JSON data, for the agent and the workers. It may hold secrets: never store it."""
        values = {each.key: getattr(self, each.name) for each in options_of(type(self))}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    def to_record(self) -> dict[str, Any]:
        """As JSON data, for a Result."""
        return self.to_options() | {
            "env": secrets.masked(self.env),
            "with": [secrets.without_credentials(text) for text in self.with_],
            "ssh_option": [secrets.masked_ssh_option(text) for text in self.ssh_option],
            "engine_option": secrets.masked_engine_options(self.engine_option),
        }

    def hidden_values(self) -> list[tuple[str, str]]:
        """The names and values that `to_record` hides."""
        options = (*self.ssh_option, *self.engine_option)
        record = self.to_record()
        shown = (*record["ssh_option"], *record["engine_option"]) if options else ()
        found = [pair for pair in self.env.items() if pair[0] not in secrets.RECORDED_VARIABLES]
        for text in set(options) - set(shown):
            name, _, value = text.removeprefix("--env").lstrip("= ").partition("=")
            found.append((name, value))
        return found + [("with", text) for text in self.with_ if secrets.is_secret("with", text)]

    def is_distributed(self, ranks: int) -> bool:
        """Whether so many run as ranks of torch.distributed, and not as one process."""
        return False

    def server_count(self, hosts: int) -> int:
        """The parameter-server processes of a job on so many hosts."""
        return 0

    @property
    def is_sweep(self) -> bool:
        """Whether it gives a list of Results, one for each point."""
        return self.each

    @property
    def sweep_sizes(self) -> tuple[int, ...]:
        """The sizes that each give a Result of their own."""
        return ()

    @property
    def host_count(self) -> int:
        """Those that we start the run on."""
        return self.count if self.ec2 else len(self.host) or 1

    @property
    def stall_limit(self) -> float | None:
        """Seconds without progress after which the work has hung."""
        return self.stall_timeout

    @property
    def runs_model(self) -> bool:
        """Whether steps compute a model, whose churn of memory the tuned preset serves."""
        return False


@dataclass(frozen=True, kw_only=True)
class InfoSpec(Spec):
    benchmark: ClassVar[str] = "info"
