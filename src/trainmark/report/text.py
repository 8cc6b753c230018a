"""Figures as people read them, and a console on which users' text stays text."""

import math
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.table import Table

UNKNOWN = "-"
_NARROWEST = 20


def console(*, errors: bool = False) -> Console:
    stream = sys.stderr if errors else sys.stdout
    terminal = stream.isatty()
    # Into a file or a pipe, nothing is wrapped and there are no control codes.
    return Console(
        file=stream,
        markup=False,
        emoji=False,
        highlight=False,
        force_terminal=terminal,
        force_jupyter=False,
        width=None if terminal else 10_000,
    )


def printable(text: object) -> str:
    """Control codes in a label or a log must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text))


def print_line(out: Console, text: str, style: str = "", lead: str = "") -> None:
    """Wrapped between words, and indented to the end of `lead`. A path or a flag stays whole."""
    room = max(out.width - len(lead), _NARROWEST)
    rows = [
        row
        for part in printable(text).split("\n")
        for row in textwrap.wrap(part, room, break_long_words=False, break_on_hyphens=False) or [""]
    ]
    out.print(lead + f"\n{' ' * len(lead)}".join(rows), style=style, soft_wrap=True)


def markdown_text(text: object) -> str:
    """On one line, and as neither markup, a link nor a mention."""
    line = re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", " ".join(printable(text).split()))
    return re.sub(r"@|#|:(?=//)|www(?=\.)", "\\g<0>\u200b", line)  # GitHub ignores escapes in these


class _Table(Table):
    """Without the spaces that pad each line to the widest, which wrap in a CI log."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        padded = cast("Iterable[Segment]", super().__rich_console__(console, options))
        for line in Segment.split_lines(padded):
            width = cell_len("".join(each.text for each in line).rstrip())
            yield from Segment.adjust_line_length(line, width)
            yield Segment.line()


def table(headers: list[str], rows: list[list[object]], right: tuple[str, ...] = ()) -> Table:
    made = _Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        made.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        made.add_row(*(UNKNOWN if cell is None else printable(cell) for cell in row))
    return made


def number(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant ones, and an exponent only for an extreme figure."""
    if value is None:
        return UNKNOWN
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    if not 1e-4 <= abs(value) < 1e18:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def scale_of(value: float, unit: str) -> tuple[float, str]:
    """The factor and the unit in which such a value reads best."""
    if unit == "fraction":
        return 100.0, "%"
    if unit == "s":
        if value >= 1 or value <= 0:
            return 1.0, " s"
        return (1e3, " ms") if value >= 1e-3 else (1e6, " µs")
    if unit == "bytes" and value >= 2**20:
        return (2**-30, " GiB") if value >= 2**30 else (2**-20, " MiB")
    return 1, f" {unit}".rstrip()


def amount(value: float | None, unit: str, scale_for: float | None = None) -> str:
    """With its unit, which is the one that suits `scale_for` if that is given."""
    if value is None:
        return UNKNOWN
    factor, shown = scale_of(value if scale_for is None else scale_for, unit)
    return number(value * factor) + shown


def plural(count: int, noun: str) -> str:
    """The count and its noun: 1 run, 2 runs, 3 processes."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def duration(seconds: float | None) -> str:
    return amount(seconds, "s")


def size(count: float | None) -> str:
    return amount(count, "bytes", scale_for=max(count or 0, 2**20))


def print_facts(out: Console, title: str, facts: Mapping[str, Any]) -> None:
    if facts:
        out.print(f"\n{title}", style="bold")
        for line in _lines(facts, 1):
            out.print(printable(line), soft_wrap=True)


def _lines(facts: Mapping[str, Any], depth: int) -> Iterator[str]:
    for key, value in facts.items():
        label = "  " * depth + key
        if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
            value = ", ".join(UNKNOWN if item is None else str(item) for item in value) or None
        elif isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict) and value:
            yield label
            yield from _lines(value, depth + 1)
        elif key in ("memory", "memory_limit", "cache_bytes", "bytes") and isinstance(value, int):
            yield f"{label:<28} {size(value)}"
        else:
            yield f"{label:<28} {UNKNOWN if value in (None, {}) else value}"
