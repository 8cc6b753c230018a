"""A suite file as a list of Specs. Every mistake that can be found before running is found here."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmark.core.errors import UsageError, unknown_name
from trainmark.core.yaml_document import Value, load_document
from trainmark.gates.files import SUITE_KEYS, read_gates
from trainmark.runner import check_before_launch
from trainmark.spec import LISTED_BENCHMARKS, make_spec
from trainmark.spec.base import Spec
from trainmark.suites.conditions import Conditions
from trainmark.suites.entries import (
    BENCHMARKS,
    REAL_DATA,
    SHAPING,
    SYNTHETIC,
    WATCH,
    Fields,
    Matrix,
    Suite,
    SuiteEntry,
    keys_for,
    options_for,
    read_key,
    title_of,
    with_keys,
)

MAX_RUNS = 10_000
MAX_EXCLUSIONS = 200
BUILT_IN = Path(__file__).with_name("builtin")

FILE_KEYS = (*SUITE_KEYS, "gates")
RUN_KEYS = ("name", "benchmark", "targets", "only", *SHAPING)

_MERGED = ("env", "label")


@dataclass(frozen=True)
class SuiteOverrides:
    """What the command line adds to the file."""

    options: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, str] = field(default_factory=dict)
    targets: Sequence[str] = ()


def built_in_suites() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUILT_IN.glob("*.yaml"))}


def read_suite(name: str, request: SuiteOverrides) -> Suite:
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        if name.lower() not in built_in_suites() and re.fullmatch(r"[\w-]+", name):
            raise unknown_name("file or built-in suite", name, built_in_suites())
        path = built_in_suites().get(name.lower(), path)
    return _Reader(load_document(path), path.stem, request).suite()


class _Reader:
    def __init__(self, document: Value, stem: str, request: SuiteOverrides) -> None:
        self._document, self._request = document, request
        self._top = top = document.mapping(FILE_KEYS)
        self._name = top["name"].text() if "name" in top else stem
        self._any_key = {key for benchmark in BENCHMARKS for key in keys_for(benchmark)}
        self._defaults = self._part("defaults").mapping(self._any_key - {"command"})
        self._targets = {
            name: value.mapping(self._any_key - {"command"})
            for name, value in self._part("targets").mapping().items()
        }
        self._taken: set[str] = set()
        self._data_names: set[str] = set()
        self._count = 0

    def _part(self, key: str) -> Value:
        return self._top.get(key) or dataclasses.replace(self._document, data=None)

    def suite(self) -> Suite:
        for name in self._request.targets:
            if name not in self._targets:
                raise unknown_name("--target", name, self._targets)
        entries = [entry for run in self._part("runs").items() for entry in self._entries(run)]
        if not entries:
            raise self._part("runs").error("The suite has no runs. List them under `runs:`.")
        self._refuse_unused()
        gates = read_gates(self._top["gates"]) if "gates" in self._top else []
        return Suite(self._name, list(with_keys(entries)), gates)

    def _refuse_unused(self) -> None:
        for key, value in (p for r in (self._defaults, *self._targets.values()) for p in r.items()):
            if key not in self._taken:
                raise value.error(f"No run of this suite has the option {key}.")
        for key in self._request.options.keys() - self._taken:
            raise UsageError(f"No run of this suite has --{key.replace('_', '-')}.")
        for name in self._request.data.keys() - self._data_names:
            raise unknown_name("--data name", name, self._data_names)

    def _entries(self, value: Value) -> Iterator[SuiteEntry]:
        benchmark = self._benchmark(value)
        known = keys_for(benchmark)
        self._taken |= set(known)
        run = value.mapping([*RUN_KEYS, *known])
        matrix, targets = Matrix(run, known), self._targets_of(run)
        self._count += matrix.size * len(targets)
        if self._count > MAX_RUNS:
            raise value.error(f"This makes {self._count:,} runs; the limit is {MAX_RUNS:,}.")
        if "exclude" in run and len(run["exclude"].items()) > MAX_EXCLUSIONS:
            raise run["exclude"].error(f"A run may have at most {MAX_EXCLUSIONS} exclusions.")
        only = run["only"].read(Conditions) if "only" in run else Conditions()
        combinations = list(matrix.combinations(lambda key, each: read_key(benchmark, key, each)))
        for target, placed in targets.items():
            self._refuse_clashes(run | matrix.keys, matrix.keys, placed)
            for combination in combinations:
                layers = [self._defaults, placed, run, combination]
                given = [(k, v) for layer in layers for k, v in layer.items() if k in known]
                spec, lacking = self._spec(benchmark, given, run, target, value)
                yield SuiteEntry(title_of(run, combination, spec, target), spec, only, lacking)

    def _benchmark(self, value: Value) -> str:
        run = {key.strip().lower(): item for key, item in value.mapping().items()}
        if "benchmark" in run:
            if (name := run["benchmark"].text().lower()) not in BENCHMARKS:
                raise run["benchmark"].error(unknown_name("benchmark", name, LISTED_BENCHMARKS))
            return name
        axes = [each for key in ("matrix", "zip") if key in run for each in run[key].items()]
        keys = [*run, *(key.lower() for each in axes for key in each.mapping())]
        if "command" not in keys:
            value.mapping([*RUN_KEYS, *self._any_key])  # the key may be misspelt
            raise value.error("A run needs a `benchmark:` or a `command:`.")
        return WATCH

    def _targets_of(self, run: Fields) -> dict[str | None, Fields]:
        names = list(self._targets)
        if "targets" in run:
            for each in run["targets"].items():
                if each.text() not in self._targets:
                    raise each.error(unknown_name("target", each.text(), self._targets))
            names = [each.text() for each in run["targets"].items()]
        chosen = self._request.targets or names
        if not self._targets:
            return {None: {}}
        return {name: self._targets[name] for name in names if name in chosen}

    def _refuse_clashes(self, run: Fields, axes: Fields, target: Fields) -> None:
        """Overriding an axis or a target would give runs that only seem to differ."""
        for key, value in target.items():
            if key in run and key not in _MERGED:
                raise run[key].error(f"{key} is also set by the target on line {value.line}.")
        for key, value in (target | axes).items():
            if key in self._request.options and key not in _MERGED:
                flag = "--" + key.replace("_", "-")
                raise value.error(f"{flag} would override this axis or target. Drop one.")

    def _spec(
        self,
        benchmark: str,
        given: list[tuple[str, Value]],
        run: Fields,
        target: str | None,
        place: Value,
    ) -> tuple[Spec, str | None]:
        labels = {
            "suite": self._name,
            "run": "name" in run and run["name"].text(),
            "target": target,
        }
        options: dict[str, Any] = {"label": {key: v for key, v in labels.items() if v}}
        if "labels" in self._top:
            given = [("label", self._top["labels"]), *given]
        asked = {
            key: options_for(benchmark)[key].convert(value)
            for key, value in self._request.options.items()
            if key in options_for(benchmark)
        }
        for key, found in [*((k, read_key(benchmark, k, v)) for k, v in given), *asked.items()]:
            options[key] = options.get(key, {}) | found if found and key in _MERGED else found
        options = {key: found for key, found in options.items() if found is not None}
        lines, lacking = dict(given), None
        if (name := options.pop(REAL_DATA, SYNTHETIC)) != SYNTHETIC:
            if "data" in options:
                raise lines["data"].error(f"{REAL_DATA} names the data already.")
            self._data_names.add(name)
            lacking = None if name in self._request.data else name
            options["data"] = self._request.data.get(name, f"<{name}>")
            options["label"] = options.get("label", {}) | {REAL_DATA: name}
        try:
            spec = make_spec(benchmark, options)
            check_before_launch(spec)
            if not lacking:
                _require_data(spec)
        except UsageError as error:
            words = re.findall(r"--([\w-]+)", str(error)) or re.findall(r"\w+", str(error))
            named = (lines.get(word.replace("-", "_")) for word in words)
            raise next(filter(None, named), place).error(error) from None
        return spec, lacking


def _require_data(spec: Spec) -> None:
    data = getattr(spec, "data", None)
    if data and not (spec.host or spec.ec2) and not Path(data).expanduser().exists():
        raise UsageError(f"--data {data} does not exist.")
