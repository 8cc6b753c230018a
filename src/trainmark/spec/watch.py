"""The Specs of programs that are not ours: a watched command, and a monitored block of code."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trainmark.core import secrets
from trainmark.core.errors import UsageError
from trainmark.spec.base import Spec
from trainmark.spec.options import Bounds, as_items, option, options_of
from trainmark.spec.targets import CloudOptions, TargetOptions

GRACE_SECONDS = 300.0

_MONITORING = ("label", "no_monitors", "monitor_rate", "monitor")
PLACES = tuple(each.key for kind in (TargetOptions, CloudOptions) for each in options_of(kind))


def _all_but(*applying: str) -> tuple[str, ...]:
    return tuple(each.key for each in options_of(Spec) if each.key not in applying)


def _parse_command(value: object) -> tuple[str, ...]:
    return tuple(map(str, as_items(value)))  # unlike other options, an argument may be empty


@dataclass(frozen=True, kw_only=True)
class ForeignSpec(Spec):
    """Most of a Spec's options steer our own workers, and mean nothing here."""

    uses_framework: ClassVar[bool] = False

    def to_record(self) -> dict[str, Any]:
        record = super().to_record()
        return {key: value for key, value in record.items() if key not in self.meaningless}


@dataclass(frozen=True, kw_only=True)
class WatchSpec(ForeignSpec):
    group: ClassVar[str] = "Reading its output"
    benchmark: ClassVar[str] = "watch"
    meaningless: ClassVar[tuple[str, ...]] = _all_but(
        "repeats", "timeout", "commit", "env", "gpu_clocks", *_MONITORING, *PLACES
    )

    command: tuple[str, ...] = option(
        (), "work", "The program and its arguments.", parse=_parse_command, hidden=True
    )
    pattern: str | None = option(
        None,
        "setting",
        "Read the throughput from the program's output with this regular expression.",
    )
    grace_period: float = option(
        GRACE_SECONDS,
        "setting",
        "Seconds to let the program save after --timeout, and to wait for processes that it "
        "leaves running.",
        Bounds(at_least=0),
    )

    @property
    def stall_limit(self) -> None:
        """A program reports no progress."""

    def check_together(self) -> None:
        if not self.command:
            raise UsageError("Give the command after --, as in `trainmark watch -- python x.py`.")

    def to_record(self) -> dict[str, Any]:
        record = super().to_record() | {"command": secrets.masked_command(self.command)}
        del record["grace_period"]  # it bears on no figure, and must not tell runs apart
        return record

    def hidden_values(self) -> list[tuple[str, str]]:
        return super().hidden_values() + secrets.hidden_arguments(self.command)


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ForeignSpec):
    benchmark: ClassVar[str] = "monitor"
    meaningless: ClassVar[tuple[str, ...]] = _all_but("warmup", *_MONITORING)

    name: str = option("unnamed", "work", "What the code is called in the Result.")
    unit: str = option("samples", "work", "What a step counts.")
