"""Reading the `gates` list of a gate file or a suite file."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from trainmark.core.errors import UsageError
from trainmark.core.result import Direction, Result
from trainmark.core.yaml_document import (
    Value,
    file_key,
    key_names,
    key_schemas,
    load_document,
    one_or_many,
)
from trainmark.gates.baselines import load_baseline
from trainmark.gates.model import Gate, Limit, Relative, Wanted, first_overlap
from trainmark.results.comparable import check_names
from trainmark.stats.estimates import ERROR_RATE, parse_share
from trainmark.store import is_id

SUITE_KEYS = ("name", "description", "defaults", "labels", "targets", "runs")
MAX_GATES, MAX_RANGES = 2000, 100

_RULES: tuple[Literal["min", "max", "baseline"], ...] = ("min", "max", "baseline")
_ANY_SCALARS = one_or_many({"type": ["string", "number", "boolean", "null"]})
_PERCENTAGE = {"type": ["string", "number"]}

_LoadBaseline = Callable[[Path], tuple[Result, ...]]
Where = dict[str, tuple[Wanted, ...]]


def read_range(text: str, where: Value) -> SpecifierSet:
    try:
        if text.strip(" ,") and "===" not in text:
            return SpecifierSet(text)
    except InvalidSpecifier:
        pass
    raise where.error(f'{text!r} is not a range of versions, such as ">=2.0,<2.4" or "==2.4.*".')


def _read_where(value: Value) -> Where:
    return {key.strip(): _read_choices(each) for key, each in value.mapping().items()}


def _read_choices(value: Value) -> tuple[Wanted, ...]:
    if value.data is None:
        return (None,)
    texts = [each.text().strip() for each in value.items() or [value]]
    return tuple(read_range(t, value) if re.match(r"[<>]|[=!~]=", t) else t for t in texts)


def _read_since(value: Value) -> str:
    text = value.text().strip()
    try:
        return text if is_id(text) else f"{date.fromisoformat(text):%Y%m%d}"
    except ValueError:
        raise value.error(f"Expected a date such as 2027-01-31, or a run's id: {text!r}.") from None


def _read_tolerance(value: Value) -> float:
    return value.located(functools.partial(parse_share, value.text(), "tolerance"))


def _read_error_rate(value: Value) -> float:
    alpha = value.located(functools.partial(parse_share, value.text(), "error_rate"))
    if not 1e-9 <= alpha <= 0.25:
        raise value.error("error_rate must be above 0 and at most 25%.")
    return alpha


@dataclass(frozen=True)
class _GateKeys:
    """One item of `gates:`."""

    name: str | None = file_key(None, "The gate's name in the output.")
    where: Where | None = file_key(
        None,
        "Selects the runs to check.",
        _read_where,
        {"type": "object", "additionalProperties": _ANY_SCALARS},
    )
    metric: str = file_key("throughput", "Default: throughput.", Value.word)
    min: float | dict[str, float] | None = file_key(None, "A number, or one per version range.")
    max: float | dict[str, float] | None = file_key(None, "A number, or one per version range.")
    version_of: str | None = file_key(
        None, "The version that the ranges apply to. Default: the framework's."
    )
    baseline: str | None = file_key(None, "history, or a file from `trainmark baseline save`.")
    tolerance: float | None = file_key(
        None,
        "A pass must prove that a run is at most this much worse than the baseline. "
        "Without it, a run passes unless it is measurably worse.",
        _read_tolerance,
        _PERCENTAGE,
    )
    may_differ: tuple[str, ...] = file_key(
        (), "Options or hardware that need not match the baseline's."
    )
    better: Direction | None = file_key(None, "For a metric that has no direction of its own.")
    since: str = file_key("", "The date or the run at which the history starts.", _read_since)
    error_rate: float = file_key(
        ERROR_RATE,
        "The probability of a wrong pass, and of a wrong failure. Default: 1%.",
        _read_error_rate,
        _PERCENTAGE,
    )
    optional: bool = file_key(False, "The gate may match no run, if another gate matches one.")


GATES_SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": key_schemas(_GateKeys),
        "additionalProperties": False,
        "anyOf": [{"required": [rule]} for rule in _RULES],
    },
}


def load_gates(file: Path) -> list[Gate]:
    document = load_document(file)
    found = document.mapping(("gates", *SUITE_KEYS))
    if "gates" not in found or not (gates := read_gates(found["gates"])):
        raise UsageError(f"{file} has no gates. They go in a list under `gates:`.")
    return gates


def read_gates(value: Value) -> list[Gate]:
    """An item with several of min, max and baseline gives a Gate for each."""
    if len(items := value.items()) > MAX_GATES:
        raise value.error(f"There are more than the limit of {MAX_GATES:,} gates.")
    load = functools.cache(load_baseline)
    return [gate for item in items for gate in _gates_of(item, load)]


def _gates_of(item: Value, load: _LoadBaseline) -> Iterator[Gate]:
    given = item.mapping(key_names(_GateKeys))  # for the lines of errors
    if not (kinds := [kind for kind in _RULES if kind in given]):
        raise item.error("A gate needs min, max or baseline.")
    _refuse_unused(given)
    keys = item.read(_GateKeys)
    for kind in kinds:
        rule = (
            _relative(keys, given, load) if kind == "baseline" else _limit(keys, kind, given[kind])
        )
        name = _name(keys, kind, is_one_of_several=len(kinds) > 1)
        yield Gate(name, keys.metric, rule, keys.where or {}, keys.error_rate, keys.optional)


def _name(keys: _GateKeys, kind: str, is_one_of_several: bool) -> str:
    """Stored verdicts are known by it, so it must not change."""
    if keys.name is not None:
        rule = keys.baseline if kind == "baseline" else kind
        return f"{keys.name} ({rule})" if is_one_of_several else keys.name
    name = (
        f"{keys.metric} against {keys.baseline}" if kind == "baseline" else f"{keys.metric} {kind}"
    )
    scope = " ".join(
        f"{key}={'|'.join(str(each or 'null') for each in choices)}"
        for key, choices in (keys.where or {}).items()
    )
    return f"{name} ({scope})" if scope else name


def _refuse_unused(given: dict[str, Value]) -> None:
    has_ranges = any(isinstance(given[key].data, dict) for key in ("min", "max") if key in given)
    has_history = "baseline" in given and given["baseline"].word() == "history"
    needs = dict.fromkeys(
        ("tolerance", "may_differ", "better"), ("baseline" in given, "a baseline")
    )
    needs |= {"since": (has_history, "baseline: history"), "version_of": (has_ranges, "ranges")}
    for key, (holds, what) in needs.items():
        if key in given and not holds:
            raise given[key].error(f"{key} has no effect without {what}.")


def _limit(keys: _GateKeys, kind: Literal["min", "max"], value: Value) -> Limit:
    limit = getattr(keys, kind)
    if not isinstance(limit, dict):
        return Limit(kind, limit)
    if not 0 < len(limit) <= MAX_RANGES:
        raise value.error(f"{kind} takes a number, or from 1 to {MAX_RANGES} ranges of versions.")
    rows = list(value.mapping().items())
    ranges = [read_range(*row) for row in rows]
    if overlap := first_overlap(ranges):
        (first, _), (second, row) = rows[overlap[0]], rows[overlap[1]]
        raise row.error(f"The ranges {first} and {second} overlap: both contain {overlap[2]}.")
    return Limit(kind, dict(zip(ranges, limit.values(), strict=True)), keys.version_of)


def _relative(keys: _GateKeys, given: dict[str, Value], load: _LoadBaseline) -> Relative:
    source, runs = given["baseline"], None
    if source.word() != "history":
        file = Path(source.file).parent / Path(source.text()).expanduser()
        runs = source.located(lambda: load(file))
    names = given.get("may_differ", source).located(lambda: check_names(keys.may_differ))
    return Relative(runs, keys.tolerance, names, keys.better, keys.since)
