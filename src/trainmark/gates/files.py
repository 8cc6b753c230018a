"""Reading the `gates` list of a gate file or a suite file."""

import functools
import re
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from trainmark.core.errors import UsageError, unknown_name
from trainmark.core.result import Result
from trainmark.core.yaml_document import Value, load_document
from trainmark.gates.baselines import load_baseline
from trainmark.gates.model import Gate, Limit, Relative, Wanted, first_overlap
from trainmark.results.comparable import check_names
from trainmark.stats.estimates import ERROR_RATE, TOLERANCE, parse_share
from trainmark.store import is_id

SUITE_KEYS = ("name", "description", "defaults", "labels", "targets", "runs")
MOST_GATES, MOST_RANGES = 2000, 100

_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean", "null"]}
_SCALARS = {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]}
_LIMIT = {"type": ["number", "object"], "additionalProperties": {"type": "number"}}
_SHARE, _TEXT = {"type": ["string", "number"]}, {"type": "string"}
_KEYS: dict[str, tuple[dict[str, Any], str]] = {
    "name": (_TEXT, "What the gate is called in the output."),
    "where": ({"type": "object", "additionalProperties": _SCALARS}, "The runs that it judges."),
    "metric": (_TEXT, "Default: throughput."),
    "min": (_LIMIT, "A number, or one for each range of versions."),
    "max": (_LIMIT, "A number, or one for each range of versions."),
    "version_of": (_TEXT, "The fact that the ranges are of. Default: the framework's version."),
    "baseline": (_TEXT, "history, or a file that `trainmark baseline save` wrote."),
    "tolerance": (_SHARE, "How much worse than the baseline it may be. Default: 3%."),
    "may_differ": (_SCALARS, "Options or hardware that need not match the baseline's."),
    "better": ({"enum": ["higher", "lower"]}, "For a metric that does not say."),
    "since": (_TEXT, "The date or the run at which the history starts."),
    "error_rate": (_SHARE, "The chance of a wrong verdict, each way. Default: 1%."),
    "optional": ({"type": "boolean"}, "It may match no run, if another gate does."),
}
_RULES = ("min", "max", "baseline")
GATES_SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {key: kind | {"description": text} for key, (kind, text) in _KEYS.items()},
        "additionalProperties": False,
        "anyOf": [{"required": [rule]} for rule in _RULES],
    },
}

_Load = Callable[[Path], tuple[Result, ...]]


def load_gates(file: Path) -> list[Gate]:
    document = load_document(file)
    found = document.mapping(("gates", *SUITE_KEYS))
    if "gates" not in found or not (gates := read_gates(found["gates"])):
        raise UsageError(f"{file} has no gates. They go in a list under `gates:`.")
    return gates


def read_gates(value: Value) -> list[Gate]:
    """An entry with several of min, max and baseline gives a Gate for each."""
    if len(entries := value.items()) > MOST_GATES:
        raise value.error(f"There are more than the limit of {MOST_GATES:,} gates.")
    load = functools.cache(load_baseline)
    return [gate for entry in entries for gate in _gates_of(entry, load)]


def _gates_of(entry: Value, load: _Load) -> Iterator[Gate]:
    given = entry.mapping(_KEYS)
    if not (rules := [rule for rule in _RULES if rule in given]):
        raise entry.error("A gate needs min, max or baseline.")
    _refuse_unused(given)
    metric = _word(given["metric"]) if "metric" in given else "throughput"
    facts = given["where"].mapping() if "where" in given else {}
    where = {key.strip(): _choices(value) for key, value in facts.items()}
    scope = " ".join(
        f"{key}={'|'.join(str(c or 'null') for c in each)}" for key, each in where.items()
    )
    for rule in rules:
        kind = given[rule].text() if rule == "baseline" else rule
        name = f"{metric} {'against ' * (rule == 'baseline')}{kind}{f' ({scope})' * bool(scope)}"
        if "name" in given:
            name = given["name"].text() + f" ({kind})" * (len(rules) > 1)
        yield Gate(
            name,
            metric,
            _relative(given, load) if rule == "baseline" else _limit(given, rule == "min"),
            where,
            _share(given, "error_rate", ERROR_RATE),
            "optional" in given and given["optional"].boolean(),
        )


def _refuse_unused(given: dict[str, Value]) -> None:
    has_ranges = any(isinstance(given[key].data, dict) for key in ("min", "max") if key in given)
    has_history = "baseline" in given and _word(given["baseline"]) == "history"
    needs = dict.fromkeys(
        ("tolerance", "may_differ", "better"), ("baseline" in given, "a baseline")
    )
    needs |= {"since": (has_history, "baseline: history"), "version_of": (has_ranges, "ranges")}
    for key, (holds, what) in needs.items():
        if key in given and not holds:
            raise given[key].error(f"{key} has no effect without {what}.")


def _word(value: Value) -> str:
    return value.text().strip().lower()


def _choices(value: Value) -> tuple[Wanted, ...]:
    if value.data is None:
        return (None,)
    texts = [each.text().strip() for each in value.items() or [value]]
    return tuple(read_range(t, value) if re.match(r"[<>]|[=!~]=", t) else t for t in texts)


def read_range(text: str, where: Value) -> SpecifierSet:
    try:
        if text.strip(" ,") and "===" not in text:
            return SpecifierSet(text)
    except InvalidSpecifier:
        pass
    raise where.error(f'{text!r} is not a range of versions, such as ">=2.0,<2.4" or "==2.4.*".')


def _limit(given: dict[str, Value], is_min: bool) -> Limit:
    kind: Literal["min", "max"] = "min" if is_min else "max"
    value = given[kind]
    if not isinstance(value.data, dict):
        return Limit(kind, value.number())
    rows = list(value.mapping().items())
    if not 0 < len(rows) <= MOST_RANGES:
        raise value.error(f"{kind} takes a number, or from 1 to {MOST_RANGES} ranges of versions.")
    ranges = [read_range(*row) for row in rows]
    if overlap := first_overlap(ranges):
        (first, _), (second, row) = rows[overlap[0]], rows[overlap[1]]
        raise row.error(f"The ranges {first} and {second} overlap, at {overlap[2]} for one.")
    table = {versions: row.number() for versions, (_, row) in zip(ranges, rows, strict=True)}
    return Limit(kind, table, given["version_of"].text() if "version_of" in given else None)


def _relative(given: dict[str, Value], load: _Load) -> Relative:
    source, better = given["baseline"], _word(given["better"]) if "better" in given else None
    if better not in (None, "higher", "lower"):
        raise given["better"].error(unknown_name("direction", str(better), ("higher", "lower")))
    runs, names = None, tuple[str, ...]()
    if _word(source) != "history":
        file = Path(source.file).parent / Path(source.text()).expanduser()
        runs = _located(source, lambda: load(file))
    if listed := given.get("may_differ"):
        texts = [each.text() for each in listed.items()]
        names = _located(listed, lambda: check_names(texts))
    since = _since(given["since"]) if "since" in given else ""
    return Relative(runs, _share(given, "tolerance", TOLERANCE), names, better, since)


def _since(value: Value) -> str:
    text = value.text().strip()
    try:
        return text if is_id(text) else f"{date.fromisoformat(text):%Y%m%d}"
    except ValueError:
        raise value.error(f"Expected a date such as 2027-01-31, or a run's id: {text!r}.") from None


def _share(given: dict[str, Value], key: str, default: float) -> float:
    if key not in given:
        return default
    text = given[key].text()
    share: float = _located(given[key], lambda: parse_share(text, key))
    if key == "error_rate" and not 1e-9 <= share <= 0.25:
        raise given[key].error("error_rate must be above 0 and at most 25%.")
    return share


def _located(value: Value, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except UsageError as error:
        raise value.error(error) from None
