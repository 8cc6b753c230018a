"""A summary's lines about the hardware benchmarks, and about the share of their peaks."""

from collections.abc import Iterator

from trainmark.core.result import Result


def hardware_lines(result: Result) -> Iterator[tuple[str, str]]:
    yield from ()
