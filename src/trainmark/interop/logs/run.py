"""What every format shares: one run's findings, and the events that they make."""

import dataclasses
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from trainmark.core.events import Block, Done, Event, Facts, Failure, Measurement, Note, Work
from trainmark.core.result import Direction, Options, Software, Status
from trainmark.interop.logs.ranks import RankEvidence

MAX_LINE_LENGTH = 1 << 12  # of an endless line, this much of its end is always read in one piece
AGREEMENT = 0.1  # how far two routes to one rate may differ

# It must end cleanly, so that 1,234.5 or 264,26 is not read as a smaller number.
NUMBER = r"[-+]?(?:\d{1,20}\.?\d{0,20}(?:[eE][-+]?\d{1,3})?|nan|inf)(?![\d.eE]|,\d)"
# Quicker to match, for rows in which plain text follows the number.
DECIMAL = r"(?:\d{1,20}\.\d{1,20}|" + NUMBER + ")"
COUNT = r"\d{1,15}"
GAP = r"[ \t]+"
PAD = r"[ \t]*"

PRECISIONS = {"float32": "fp32", "float16": "fp16"}
_DIVERGED = Failure("invalid", "The loss is NaN or infinite.")

Match = re.Match[str]
Handler = TypeVar("Handler", bound=Callable[..., None])


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    handle: Callable[[Any, Match], None]
    literal: str  # what the pattern begins with, which `in` finds faster than `re` does
    begins_run: bool


def on(pattern: str, *, begins_run: bool = False) -> Callable[[Handler], Handler]:
    """Call a method for each match. Patterns begin with plain text, which skips line prefixes."""

    def mark(method: Handler) -> Handler:
        literal = re.match(r"(?:[\w :=/#,\"-](?![?*{]))*", pattern)
        rule = Rule(re.compile(pattern, re.M), method, literal[0] if literal else "", begins_run)
        method.rule = rule  # type: ignore[attr-defined]
        return method

    return mark


class NewRunStarts(Exception):
    """Raised by a handler whose line cannot belong to this run. A fresh run then gets the line."""


class LogRun:
    """One run in a log. A format is a subclass: `on` methods for rare lines, `rows` for many."""

    markers: ClassVar[tuple[str, ...]]  # the format is not looked for until one of these appears
    row: ClassVar[re.Pattern[str] | None] = None
    wraps: ClassVar[tuple[str, ...]] = ()  # formats in which the same run may also be reported
    benchmark = "train"
    unit = "images"

    def __init__(self) -> None:
        self.format = ""
        self.position = 0  # in the log, of the line by which the run was recognised
        self.ranks = RankEvidence()
        self.spec: dict[str, Any] = {}
        self.software: dict[str, Any] = {}
        self.metrics: dict[str, Measurement] = {}
        self.notes: list[str] = []
        self.failure: Failure | None = None
        self.rate_withheld = False
        self.diverged = False
        self.recognised = False  # more was seen than lines that any program might print
        self.measured = False  # so that another heading means another run

    def find_rows(self, text: str, start: int, end: int) -> list[Any]:
        matches = list(self.row.finditer(text, start, end)) if self.row else []
        for match in first_and_last(matches):
            self.ranks.record(line_before(match))
        return [match.groups() for match in matches]

    def rows(self, rows: list[Any]) -> int:
        """Take the groups of `row`'s matches. Return how many come before the next run."""
        return len(rows)

    def close(self) -> None:
        """The run's lines have ended."""

    def conclude(self) -> None:
        """The whole log has ended."""

    @property
    def rate(self) -> float | None:
        throughput = self.metrics.get("throughput")
        return throughput.value if throughput and not self.rate_withheld else None

    def blocks(self) -> Iterator[Block]:
        return iter(())

    def metric(
        self, name: str, value: float | None, unit: str, better: Direction | None = None
    ) -> None:
        """A rate or a time that is not positive and finite makes the run invalid."""
        if value is not None and better and name != "loss" and not 0 < value < math.inf:
            what = "rate" if name == "throughput" else name
            self.fail("invalid", f"The log gives a {what} of {value:g}.")
            value = None
        self.metrics[name] = Measurement(name, value, unit, better)

    def throughput(self, rate: float) -> None:
        self.metric("throughput", rate, f"{self.unit}/s", "higher")

    def single_total(self, known: float | None, total: float) -> float:
        """A total that ranks repeat counts once; a different one is another run's."""
        if known is not None and str(known) != str(total):  # as text, so that NaN equals NaN
            raise NewRunStarts
        self.recognised = self.measured = True
        return total

    def conclude_with(self, total: float | None, line: str) -> None:
        if total is None:
            self.fail("incomplete", f"The log ends without its `{line}` line.")
        else:
            self.throughput(total)

    def start_new_run_if_measured(self) -> None:
        """For a line that heads a run."""
        if self.measured:
            raise NewRunStarts

    def fail(self, status: Status, message: str) -> None:
        """The first failure is the real one."""
        self.failure = self.failure or Failure(status, message)

    def withhold_rate(self, message: str) -> None:
        """The right rate is not known, so the run gets none."""
        self.rate_withheld = True
        self.fail("invalid", message)

    def cross_check(
        self, one: float | None, other: float | None, first: str, second: str, rounding: float = 0
    ) -> None:
        """Two routes to one rate must agree, where the log has both."""
        if one and other and not math.isclose(one, other, rel_tol=AGREEMENT, abs_tol=rounding):
            self.report_contradiction(one, other, first, second)

    def report_contradiction(self, one: float, other: float, first: str, second: str) -> None:
        self.withhold_rate(
            f"The log contradicts itself, so no rate is reported: {one:,.6g} according to {first}, "
            f"but {other:,.6g} according to {second}."
        )

    def absorb(self, inner: "LogRun") -> None:
        """Take in this same run as another format reports it."""
        self.notes.append(f"The log's {inner.format} lines were read as part of this run.")
        if inner.diverged:
            self.failure = _DIVERGED
        self.check_inner(inner)

    def check_inner(self, inner: "LogRun") -> None:
        if inner.failure and inner.failure.status == "invalid":  # its figure came from those lines
            self.withhold_rate(inner.failure.message)
        self.cross_check(
            self.rate, inner.rate, f"its {self.format} lines", f"its {inner.format} lines"
        )

    def events(self) -> list[Event]:
        spec = Options.of({"format": self.format, **self.spec})
        events: list[Event] = [
            Facts(benchmark=self.benchmark, spec=spec, software=Software.of(self.software)),
            Work(self.unit),
        ]
        if not self.rate_withheld:
            events += self.blocks()
        for metric in self.metrics.values():
            is_withheld = self.rate_withheld and metric.unit.endswith("/s")
            events.append(dataclasses.replace(metric, value=None) if is_withheld else metric)
        events += [*map(Note, self.notes), self.failure or Done()]
        now = time.time()
        return [
            dataclasses.replace(event, time=now, rank=0, phase=event.phase or "measure")
            for event in events
        ]


class TrainingRun(LogRun):
    @on(rf"oss['\"]?(?<=[Ll]oss|oss['\"])(?:{PAD}[:=]{PAD}|{GAP})-?(?i:nan|inf)\b")
    def loss_not_finite(self, _: Match) -> None:
        self.diverged = True
        self.failure = self.failure or _DIVERGED


def first_and_last(matches: list[Match]) -> list[Match]:
    """Enough of a batch's rows to show whether several ranks printed them."""
    return matches[:64] + matches[64:][-64:]


def line_before(match: Match) -> str:
    """What precedes a match on its line."""
    return match.string[max(match.start() - MAX_LINE_LENGTH, 0) : match.start()].rpartition("\n")[2]


def arguments(line: str) -> dict[str, str]:
    """The values in a printed `argparse.Namespace`, as text."""
    pairs = re.findall(r"\b(\w{1,64})=(?:'([^']*)'|([^,)]*))", line)
    return {name: quoted or bare for name, quoted, bare in pairs}


def whole_number(text: object) -> int | None:
    return int(str(text)) if re.fullmatch(r"[1-9]\d{0,14}", str(text)) else None
