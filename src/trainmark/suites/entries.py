"""A suite's entries: their options, the matrix that multiplies them, and their titles and keys."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from trainmark.core.secrets import masked_command
from trainmark.core.yaml_document import Value
from trainmark.gates.model import Gate
from trainmark.spec import LISTED_BENCHMARKS, spec_type
from trainmark.spec.base import Spec
from trainmark.spec.options import Option, options_of, without_none
from trainmark.suites.conditions import Conditions

Fields = dict[str, Value]
SHAPING = ("matrix", "zip", "exclude")

WATCH = "watch"
BENCHMARKS = [*LISTED_BENCHMARKS, WATCH]
REAL_DATA, SYNTHETIC = "real_data", "synthetic"

_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d)?|<")

# What people change in order to resume, and what cannot alter a run that ended well.
_NOT_IN_A_KEY = ("timeout", "stall_timeout", "ec2_minutes", "ssh_from", "keep", "upload")


class Matrix:
    def __init__(self, run: Fields, known: Collection[str]) -> None:
        groups = [each.mapping(known) for each in run["zip"].items()] if "zip" in run else []
        if "matrix" in run:
            for key, axis in run["matrix"].mapping([*known, *SHAPING]).items():
                if key in SHAPING:
                    raise axis.error(f"`{key}:` belongs beside `matrix:`, not inside it.")
                groups.append({key: axis})
        self.keys: Fields = {}
        for key, axis in (pair for group in groups for pair in group.items()):
            if earlier := self.keys.get(key) or run.get(key):
                raise axis.error(f"{key} is also given on line {earlier.line}.")
            self.keys[key] = axis
        self._axes = [_in_lockstep(group) for group in groups if group]
        self._exclusions = run["exclude"].items() if "exclude" in run else []
        self.size = math.prod(map(len, self._axes))

    def combinations(self, read: Callable[[str, Value], Any]) -> Iterator[Fields]:
        """The last axis varies fastest. `read` gives what a value means, to compare it."""
        unwanted = [
            {key: read(key, value) for key, value in each.mapping(self.keys).items()}
            for each in self._exclusions
        ]
        unused = set(range(len(unwanted)))
        for parts in itertools.product(*self._axes):
            combination = {key: value for part in parts for key, value in part.items()}
            matching = {
                index
                for index, pairs in enumerate(unwanted)
                if pairs
                and all(read(key, combination[key]) == value for key, value in pairs.items())
            }
            unused -= matching
            if not matching:
                yield combination
        if unused:
            raise self._exclusions[min(unused)].error("This exclusion matches no combination.")


def _in_lockstep(group: Fields) -> list[Fields]:
    first, *_ = group
    length = len(group[first].items())
    for key, axis in group.items():
        if not axis.items():
            raise axis.error(f"The axis {key} has no values.")
        if len(axis.items()) != length:
            raise axis.error(f"{key} has {len(axis.items())} values, but {first} has {length}.")
    return [{key: axis.items()[index] for key, axis in group.items()} for index in range(length)]


@functools.cache
def options_for(benchmark: str) -> dict[str, Option]:
    return {each.key: each for each in spec_type(benchmark).offered_options()}


def keys_for(benchmark: str) -> list[str]:
    """What a run, or an axis of its matrix, may set."""
    keys = list(options_for(benchmark))
    if benchmark == WATCH:
        return [*keys, "command"]
    return [*keys, REAL_DATA] if "data" in keys else keys


def read_key(benchmark: str, key: str, value: Value) -> Any:
    """None stands for the option's own default."""
    if value.data is None:
        return None
    if key == REAL_DATA:
        return value.text().lower()
    if key == "command":
        return _command(value)
    return _option(options_for(benchmark)[key], value)


def _command(value: Value) -> list[str]:
    if isinstance(value.data, list):
        return [each.text() for each in value.data]
    try:
        words = shlex.split(value.text())
    except ValueError as error:
        raise value.error(f"Cannot split the command: {error}.") from None
    several_lines = "\n" in re.sub(r"\"[^\"]*\"|'[^']*'", "", value.text().strip())
    if several_lines or any(map(_SHELL_OPERATOR.fullmatch, words)):
        raise value.error(
            "Commands are not run in a shell. To use one, write [sh, -c, YOUR SCRIPT]."
        )
    return words


def _option(option: Option, value: Value) -> Any:
    """In the option's type, and within its bounds."""
    found = _plain(value) if option.parse else _typed(value, without_none(option.type))
    return value.located(lambda: option.convert(found))


def _typed(value: Value, wanted: Any) -> Any:
    if get_origin(wanted) is tuple:
        return [_typed(item, get_args(wanted)[0]) for item in value.items()]
    if isinstance(value.data, list):
        raise value.error("Expected one value. Several go under `matrix:`.")
    if wanted is bool:
        return value.boolean()
    if wanted in (int, float):
        number = value.number()
        return int(number) if wanted is int and number == int(number) else number
    return value.text()


def _plain(value: Value) -> Any:
    """As it would come from the command line, for an option that parses its own text."""
    if isinstance(value.data, dict):
        return {key: item.text() for key, item in value.data.items()}
    return [_plain(item) for item in value.data] if isinstance(value.data, list) else value.text()


@dataclass(frozen=True)
class SuiteEntry:
    """One Spec of a suite."""

    title: str
    spec: Spec
    only: Conditions
    lacks_data: str | None  # the name of real data that nobody gave
    key: str = ""  # the same as long as the run is, for --resume


@dataclass(frozen=True)
class Suite:
    name: str
    entries: list[SuiteEntry]
    gates: list[Gate]


def title_of(run: Fields, combination: Fields, spec: Spec, target: str | None) -> str:
    record = spec.to_record()  # which hides secrets
    what = record.get("model") or (record["command"][0] if "command" in record else spec.benchmark)
    if "name" in run or "model" in combination:
        what = run["name"].text() if "name" in run else spec.benchmark
    shown = record | {REAL_DATA: spec.label.get(REAL_DATA, SYNTHETIC)}
    varied = [f"{key}={brief(shown.get(key))}" for key in combination]
    title = " ".join([what, *varied])
    return f"{title} on {target}" if target else title


def brief(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}:{item}" for key, item in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def with_keys(entries: list[SuiteEntry]) -> Iterator[SuiteEntry]:
    counts: Counter[str] = Counter()
    for entry in entries:
        spec = entry.spec
        # Without defaults, so that a new option in a later trainmark changes no key.
        options = {
            each.key: getattr(spec, each.name)
            for each in options_of(type(spec))
            if getattr(spec, each.name) != each.default and each.key not in _NOT_IN_A_KEY
        }
        # Without secrets, which could be guessed from their hash.
        record, variables = spec.to_record(), sorted(map("=".join, spec.env.items()))
        options = {key: record.get(key, value) for key, value in options.items()}
        text = json.dumps([spec.benchmark, options, masked_command(variables)], sort_keys=True)
        counts[text] += 1
        key = hashlib.sha256(f"{text}{counts[text]}".encode()).hexdigest()[:12]
        yield dataclasses.replace(entry, key=key)
