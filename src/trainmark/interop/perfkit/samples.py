"""PerfKit's JSON lines, parsed and sorted into runs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainmark.interop.perfkit import names as names

_LAST_TIMESTAMP = 2.5e11  # in the year 9892
_OF_ONE_SAMPLE = {
    "iteration",
    *(
        f"trainmark_{key}"
        for key in ("metric", "value", "unit", "better", "low", "high", "interval")
    ),
}


class Sample(NamedTuple):
    metric: str
    value: float | None
    unit: str
    timestamp: float
    test: str
    run_uri: str
    sample_uri: str
    is_ours: bool
    metadata: dict[str, str]  # as text, so that both forms of labels give the same
    line: str

    @property
    def shared(self) -> dict[str, str]:
        return {key: text for key, text in self.metadata.items() if key not in _OF_ONE_SAMPLE}


def read_samples(lines: Iterable[str]) -> Iterator[Sample]:
    """ValueError names the line. One that is there twice counts once."""
    seen = set()
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and line not in seen:
            seen.add(line)
            try:
                yield _sample(line)
            except KeyError as error:
                raise ValueError(f"line {number} lacks {error}") from None
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"line {number} is not one of PerfKit's samples: {error}"
                ) from None


def _sample(line: str) -> Sample:
    record = json.loads(line)
    value = math.nan if record["value"] is None else float(record["value"])
    if not 0 <= (timestamp := float(record["timestamp"])) < _LAST_TIMESTAMP:
        raise ValueError(f"{timestamp} is no time in seconds")
    found = _expanded(record.get("labels") or "") | (record.get("metadata") or {})
    return Sample(
        str(record["metric"]),
        value if math.isfinite(value) else None,
        str(record["unit"]),
        timestamp,
        str(record["test"]),
        str(record.get("run_uri", "")),
        str(record.get("sample_uri", "")),
        record.get("product_name") == names.PRODUCT,
        {key: text for key, item in sorted(found.items()) if (text := str(item)) != "None"},
        line,
    )


def _expanded(labels: str) -> dict[str, Any]:
    if labels and not (labels[0] == labels[-1] == "|"):
        raise ValueError("its labels are not of the form |key:value|")
    return dict(pair.partition(":")[::2] for pair in labels[1:-1].split("|,|") if pair)


def group(samples: Iterable[Sample]) -> list[list[Sample]]:
    """One `run_uri` may cover many models, sizes and hosts, which differ in their metadata."""
    runs: dict[object, list[Sample]] = defaultdict(list)
    seen: dict[object, int] = defaultdict(int)
    for sample in samples:
        key = sample.run_uri, sample.test, tuple(sample.shared.items())
        seen[figure := (key, sample.metric, sample.metadata.get("iteration"))] += 1
        runs[key, seen[figure]].append(sample)  # the same figure again is another run's
    return list(runs.values())
