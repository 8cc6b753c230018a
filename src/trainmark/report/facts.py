"""Nested facts as an indented list."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console

from trainmark.report.text import UNKNOWN, printable, size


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
