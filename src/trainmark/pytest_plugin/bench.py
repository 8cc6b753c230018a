"""What the `trainmark` fixture gives a test."""

import os
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from trainmark.core.errors import UsageError
from trainmark.core.events import Facts
from trainmark.core.result import Result, Software, SuiteInfo
from trainmark.core.yaml_document import Value
from trainmark.gates.files import load_gates, read_gates
from trainmark.gates.judge import judge
from trainmark.gates.model import Outcome
from trainmark.pytest_plugin.markers import Markers
from trainmark.pytest_plugin.session import Session
from trainmark.report.gates import line
from trainmark.runner import Runner
from trainmark.runner.watch import PostProcess
from trainmark.spec import make_spec
from trainmark.spec.base import Spec


class Bench:
    def __init__(self, session: Session, test: pytest.Item, image: str | None) -> None:
        self._session, self._test, self._markers = session, test, Markers(session, test, image)
        self._runners: dict[str, Runner] = {}
        self._further: dict[str, list[Result]] = {}

    def run(self, benchmark: str = "train", **options: Any) -> Any:
        """As `trainmark.run`. The test fails unless the run ends well."""
        __tracebackhide__ = True
        return self._first(self._spec(benchmark, self._markers.options() | options))

    def watch(
        self,
        command: str | Sequence[object],
        post_process: PostProcess | None = None,
        **options: Any,
    ) -> Any:
        """Run a program. `post_process` takes each process's log, and gives its metrics."""
        __tracebackhide__ = True
        words = shlex.split(command) if isinstance(command, str) else command
        options = self._markers.options() | options | {"command": words}
        options.pop("device", None)  # the program's to choose
        spec = self._spec("watch", options)
        software = self._markers.facts(spec)["software"] if "framework" in options else {}
        named = {key: software[key] for key in ("framework", "framework_version") if software}
        return self._first(
            spec, facts=Facts(software=Software.of(named)), post_process=post_process
        )

    def check(
        self,
        results: Result | Sequence[Result],
        gates: str | os.PathLike[str] | None = None,
        **gate: Any,
    ) -> Outcome:
        """Judge by a gate file, or by one gate's keys. Paths start at the test's file.

        An inconclusive gate earns further repeats. The test fails unless every gate passes.
        """
        __tracebackhide__ = True
        if gates and gate:
            raise UsageError("Give either a gate file or a gate's keys.")
        file, place = self._test.path, (self._test.location[1] or 0) + 1
        rules = load_gates(file.parent / gates) if gates else read_gates(_value(gate, file, place))
        runs = [results] if isinstance(results, Result) else list(results)
        again = self._again if all(run.id in self._runners for run in runs) else None
        runs += [more for run in runs for more in self._further.get(run.id, [])]
        outcome = judge(runs, rules, self._session.store, warnings.warn, again)
        lines = [f"{each.verdict}: {each.gate}: {line(each)}" for each in outcome.judgements]
        self._test.user_properties += [("trainmark", text) for text in lines]
        if outcome.verdict != "pass":
            pytest.fail("\n".join(lines))
        return outcome

    def _spec(self, benchmark: str, options: Mapping[str, Any]) -> Spec:
        __tracebackhide__ = True
        with self._session.store.command():  # so that a later `trainmark check` sees a refusal
            spec = make_spec(benchmark, options)
        self._markers.skip_unless_suited(spec)
        return spec

    def _again(self, result: Result, repeats: int) -> Result:
        (more,) = self._measure(lambda: [self._runners[result.id].run_again(result, repeats)])
        self._further.setdefault(result.id, []).append(more)
        return more

    def _first(self, spec: Spec, **more: Any) -> Any:
        __tracebackhide__ = True
        suite = SuiteInfo(name="pytest", key=f"{self._test.nodeid} {next(self._session.numbers)}")
        runner = Runner(spec, self._session.store, suite=suite, **more)
        found = self._measure(runner.run)
        for result in found:
            if result.status != "ok":
                pytest.fail(f"Run {result.id} is {result.status}. {result.error}")
        if spec.is_sweep:
            return found
        self._runners[found[0].id] = runner
        return found[0]

    def _measure(self, run: Callable[[], list[Result]]) -> list[Result]:
        with self._session.store.command():
            found = run()
        if any(result.status == "interrupted" for result in found):
            raise KeyboardInterrupt
        return found


def _value(given: Any, file: Path, place: int) -> Value:
    """Keywords, as a gate file would hold them."""
    data: Any = None if given is None else str(given)
    if isinstance(given, Mapping):
        data = {str(key): _value(item, file, place) for key, item in given.items()}
    elif isinstance(given, list | tuple):
        data = [_value(item, file, place) for item in given]
    return Value(data, str(file), place)
