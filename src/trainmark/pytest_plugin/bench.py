"""What the `trainmark` fixture gives a test."""

import itertools
import os
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from packaging.specifiers import SpecifierSet

from trainmark.core.errors import UsageError
from trainmark.core.events import Facts, ignore_event
from trainmark.core.result import Result, Software, SuiteInfo
from trainmark.core.yaml_document import Value
from trainmark.gates.files import load_gates, read_gates
from trainmark.gates.judge import judge
from trainmark.gates.model import Outcome, in_range
from trainmark.report.gates import judgement_text
from trainmark.runner import Runner
from trainmark.runner.cloud import provisioned
from trainmark.runner.target_probe import TargetInfo, probe_target, probed_options
from trainmark.runner.watch import PostProcess
from trainmark.spec import make_spec
from trainmark.spec.base import InfoSpec, Spec
from trainmark.spec.options import options_of
from trainmark.store import Store

_PLACEMENT = {each.key for each in options_of(InfoSpec) if each.kind == "placement"}
_ENVIRONMENT = _PLACEMENT - {"device", "label", "monitor", "upload"} | {"framework", "env"}


class RunFailed(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """A failure that the stored runs show, so `trainmark check` can still judge them."""


class Session:
    """All of a pytest session's runs count as one command's."""

    def __init__(self, results: str | None, start: Path) -> None:
        # From where pytest started, since tests change folder.
        self.store, self.numbers = Store(start / Store(results).path), itertools.count(1)
        self._targets: dict[str, TargetInfo] = {}
        with self.store.command():  # from now on, `trainmark check` ignores earlier commands
            pass

    def record_failure(self, error: BaseException | None) -> None:
        """A failed test may have left runs undone, so `trainmark check` must not pass the rest."""
        if not isinstance(error, RunFailed):
            self.store.commands.mark_failed()

    def probe(self, spec: Spec) -> TargetInfo:
        """Asks the framework where it would run, since an image's name is no evidence."""
        options = {key: value for key, value in spec.to_options().items() if key in _ENVIRONMENT}
        if (key := repr(options)) not in self._targets:
            first = options | {"host": options["host"][:1], "each": False}
            with provisioned(spec := InfoSpec.from_options(first), ignore_event) as (plan, _):
                self._targets[key] = probe_target(probed_options(spec, plan))
        return self._targets[key]


class Markers:
    def __init__(self, session: Session, test: pytest.Item, image: str | None) -> None:
        self._session, self._test, self._image = session, test, image

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"image": self._image} if self._image else {}
        for device in ("cpu", "gpu"):
            if self._test.get_closest_marker(f"{device}_only"):
                options["device"] = device
        if marker := self._test.get_closest_marker("framework_version"):
            options["framework"] = _version_range(*marker.args, **marker.kwargs)[0]
        return options

    def target(self, spec: Spec) -> TargetInfo:
        """Only an image that lacks the framework is a reason to skip: a broken one fails."""
        __tracebackhide__ = True
        found = self._session.probe(spec)
        if "framework_version" not in found.software:
            cause = found.missing[-1] if found.missing else found.error or "It did not start."
            installed = found.software.installed
            is_absent = installed is not None and spec.framework not in installed
            if is_absent and self._test.get_closest_marker("framework_version"):
                pytest.skip(cause)
            pytest.fail(f"Cannot load {spec.framework}. {cause}")
        return found

    def skip_if_unsuitable(self, spec: Spec) -> None:
        __tracebackhide__ = True
        if marker := self._test.get_closest_marker("framework_version"):
            name, versions = _version_range(*marker.args, **marker.kwargs)
            version = self.target(spec).software.framework_version or ""
            if spec.framework != name or not in_range(version, versions):
                pytest.skip(f"needs {name}{versions}, not {spec.framework} {version}")
        if self._test.get_closest_marker("gpu_only"):
            machine = self.target(spec).machine
            # A card that the framework cannot use is a failure, except in an image made for CPUs.
            if not machine.gpu and (spec.image or not machine.gpus):
                pytest.skip("needs a GPU")
        is_for_cpu = self._test.get_closest_marker("cpu_only")
        if is_for_cpu and spec.image and self.target(spec).machine.gpu:
            pytest.skip("is for images without a GPU")


def _version_range(name: str, versions: str = "") -> tuple[str, SpecifierSet]:
    return name, SpecifierSet(versions)


class Bench:
    def __init__(self, session: Session, test: pytest.Item, image: str | None) -> None:
        self._session, self._test, self._markers = session, test, Markers(session, test, image)
        self._runners: dict[str, Runner] = {}
        self._reruns: dict[str, list[Result]] = {}

    def run(self, benchmark: str = "train", **options: Any) -> Any:
        """As `trainmark.run`. The test fails unless the run's status is ok."""
        __tracebackhide__ = True
        return self._run(self._spec(benchmark, self._markers.options() | options))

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
        software = Software()
        if "framework" in options:
            found = self._markers.target(spec).software
            software = Software(
                framework=found.framework, framework_version=found.framework_version
            )
        return self._run(spec, facts=Facts(software=software), post_process=post_process)

    def check(
        self,
        results: Result | Sequence[Result],
        gates: str | os.PathLike[str] | None = None,
        **gate: Any,
    ) -> Outcome:
        """Judge by a gate file, or by one gate's keys. Paths start at the test's file.

        An inconclusive gate is rerun with more repeats. The test fails unless every gate passes.
        """
        __tracebackhide__ = True
        if gates and gate:
            raise UsageError("Give either a gate file or a gate's keys.")
        file, line = self._test.path, (self._test.location[1] or 0) + 1
        rules = (
            load_gates(file.parent / gates)
            if gates
            else read_gates(_as_yaml_value(gate, file, line))
        )
        runs = [results] if isinstance(results, Result) else list(results)
        rerun = self._rerun if all(run.id in self._runners for run in runs) else None
        runs += [more for run in runs for more in self._reruns.get(run.id, [])]
        outcome = judge(runs, rules, self._session.store, warnings.warn, rerun)
        lines = [
            f"{each.verdict}: {each.gate}: {judgement_text(each)}" for each in outcome.judgements
        ]
        self._test.user_properties += [("trainmark", text) for text in lines]
        if outcome.verdict != "pass":
            raise RunFailed("\n".join(lines))
        return outcome

    def _spec(self, benchmark: str, options: Mapping[str, Any]) -> Spec:
        __tracebackhide__ = True
        with self._session.store.command():  # so that a later `trainmark check` sees a refusal
            spec = make_spec(benchmark, options)
        self._markers.skip_if_unsuitable(spec)
        return spec

    def _rerun(self, result: Result, repeats: int) -> Result:
        (more,) = self._measure(lambda: [self._runners[result.id].run_again(result, repeats)])
        self._reruns.setdefault(result.id, []).append(more)
        return more

    def _run(self, spec: Spec, **more: Any) -> Any:
        __tracebackhide__ = True
        suite = SuiteInfo(name="pytest", key=f"{self._test.nodeid} {next(self._session.numbers)}")
        runner = Runner(spec, self._session.store, suite=suite, **more)
        found = self._measure(runner.run)
        for result in found:
            if result.status != "ok":
                raise RunFailed(result.failure_text)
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


def _as_yaml_value(given: Any, file: Path, line: int) -> Value:
    """Keywords, as a gate file would hold them."""
    data: Any = None if given is None else str(given)
    if isinstance(given, Mapping):
        data = {str(key): _as_yaml_value(item, file, line) for key, item in given.items()}
    elif isinstance(given, list | tuple):
        data = [_as_yaml_value(item, file, line) for item in given]
    return Value(data, str(file), line)
