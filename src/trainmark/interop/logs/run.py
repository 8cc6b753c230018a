"""What every format shares: one run's findings, and the events that they make."""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from trainmark.core.events import Event, decode
from trainmark.interop.logs.ranks import Ranks

LONGEST_LINE = 1 << 12  # of an endless line, this much of its end is always read in one piece
AGREEMENT = 0.1  # how far two routes to one rate may differ

# It must end cleanly, so that 1,234.5 or 264,26 is not read as a smaller number.
NUMBER = r"[-+]?(?:\d{1,20}\.?\d{0,20}(?:[eE][-+]?\d{1,3})?|nan|inf)(?![\d.eE]|,\d)"
# Quicker to match, for rows in which plain text follows the number.
FIGURE = r"(?:\d{1,20}\.\d{1,20}|" + NUMBER + ")"
COUNT = r"\d{1,15}"
GAP = r"[ \t]+"
PAD = r"[ \t]*"

PRECISIONS = {"float32": "fp32", "float16": "fp16"}
_DIVERGED = "The loss is NaN or infinite."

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


class AnotherRun(Exception):
    """Raised by a handler whose line cannot belong to this run. A fresh run then gets the line."""


class Run:
    """One run in a log. A format is a subclass: `on` methods for rare lines, `rows` for many."""

    marks: ClassVar[tuple[str, ...]]  # the format is not looked for until one of these appears
    row: ClassVar[re.Pattern[str] | None] = None
    wraps: ClassVar[tuple[str, ...]] = ()  # formats in which the same run may also be reported
    benchmark = "train"
    unit = "images"

    def __init__(self) -> None:
        self.format = ""
        self.position = 0  # in the log, of the line by which the run was recognised
        self.ranks = Ranks()
        self.spec: dict[str, Any] = {}
        self.software: dict[str, Any] = {}
        self.metrics: dict[str, Event] = {}
        self.notes: list[str] = []
        self.failure: tuple[str, str] | None = None
        self.rate_withheld = False
        self.diverged = False
        self.recognised = False  # more was seen than lines that any program might print
        self.measured = False  # so that another heading means another run

    def find_rows(self, text: str, start: int, end: int) -> list[Any]:
        matches = list(self.row.finditer(text, start, end)) if self.row else []
        for match in ends_of(matches):
            self.ranks.see(line_before(match))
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
        return None if self.rate_withheld else self.metrics.get("throughput", {}).get("value")

    def blocks(self) -> Iterator[Event]:
        return iter(())

    def metric(self, name: str, value: float | None, unit: str, better: str | None = None) -> None:
        """A rate or a time that is not positive and finite makes the run invalid."""
        if value is not None and better and name != "loss" and not 0 < value < math.inf:
            what = "rate" if name == "throughput" else name
            self.fail("invalid", f"The log gives a {what} of {value:g}.")
            value = None
        self.metrics[name] = {"name": name, "value": value, "unit": unit, "better": better}

    def throughput(self, rate: float) -> None:
        self.metric("throughput", rate, f"{self.unit}/s", "higher")

    def only_total(self, known: float | None, total: float) -> float:
        """A total that ranks repeat counts once; a different one is another run's."""
        if known is not None and str(known) != str(total):  # as text, so that NaN equals NaN
            raise AnotherRun
        self.recognised = self.measured = True
        return total

    def conclude_with(self, total: float | None, line: str) -> None:
        if total is None:
            self.fail("incomplete", f"The log ends without its `{line}` line.")
        else:
            self.throughput(total)

    def begin_again(self) -> None:
        """For a line that heads a run."""
        if self.measured:
            raise AnotherRun

    def fail(self, status: str, message: str) -> None:
        """The first failure is the real one."""
        self.failure = self.failure or (status, message)

    def refuse(self, message: str) -> None:
        """The right rate is not known, so the run gets none."""
        self.rate_withheld = True
        self.fail("invalid", message)

    def check(
        self, one: float | None, other: float | None, first: str, second: str, rounding: float = 0
    ) -> None:
        """Two routes to one rate must agree, where the log has both."""
        if one and other and not math.isclose(one, other, rel_tol=AGREEMENT, abs_tol=rounding):
            self.disagree(one, other, first, second)

    def disagree(self, one: float, other: float, first: str, second: str) -> None:
        self.refuse(
            f"The log contradicts itself, so it gives no rate: {one:,.6g} by {first}, "
            f"but {other:,.6g} by {second}."
        )

    def absorb(self, inner: "Run") -> None:
        """Take in this same run as another format tells it."""
        self.notes.append(f"The log's {inner.format} lines were taken to describe this same run.")
        if inner.diverged:
            self.failure = "invalid", _DIVERGED
        self.check_inner(inner)

    def check_inner(self, inner: "Run") -> None:
        if inner.failure and inner.failure[0] == "invalid":  # its figure came from those lines
            self.refuse(inner.failure[1])
        self.check(self.rate, inner.rate, f"its {self.format} lines", f"its {inner.format} lines")

    def events(self) -> list[Event]:
        spec = {"format": self.format, **self.spec}
        for metric in self.metrics.values() if self.rate_withheld else ():
            if metric["unit"].endswith("/s"):
                metric["value"] = None
        found: list[Event] = [
            {
                "event": "facts",
                "benchmark": self.benchmark,
                "spec": spec,
                "software": self.software,
            },
            {"event": "work", "unit": self.unit},
            *(() if self.rate_withheld else self.blocks()),
            *({"event": "metric", **metric} for metric in self.metrics.values()),
            *({"event": "note", "text": text} for text in self.notes),
        ]
        if self.failure:
            status, message = self.failure
            found.append({"event": "failure", "status": status, "message": message})
        else:
            found.append({"event": "done"})
        header = {"time": time.time(), "rank": 0, "repeat": 0, "phase": "measure"}
        return [e for event in found if (e := decode(header | event))]  # TRANSITION


class TrainingRun(Run):
    @on(rf"oss['\"]?(?<=[Ll]oss|oss['\"])(?:{PAD}[:=]{PAD}|{GAP})-?(?i:nan|inf)\b")
    def loss_not_finite(self, _: Match) -> None:
        self.diverged = True
        self.fail("invalid", _DIVERGED)


def ends_of(matches: list[Match]) -> list[Match]:
    """Enough of a batch's rows to show whether several ranks printed them."""
    return matches[:64] + matches[64:][-64:]


def line_before(match: Match) -> str:
    """What precedes a match on its line."""
    return match.string[max(match.start() - LONGEST_LINE, 0) : match.start()].rpartition("\n")[2]


def arguments(line: str) -> dict[str, str]:
    """The values in a printed `argparse.Namespace`, as text."""
    pairs = re.findall(r"\b(\w{1,64})=(?:'([^']*)'|([^,)]*))", line)
    return {name: quoted or bare for name, quoted, bare in pairs}


def whole_number(text: object) -> int | None:
    return int(str(text)) if re.fullmatch(r"[1-9]\d{0,14}", str(text)) else None
