"""The one runner: from a Spec to its Plans, their processes, and their stored Results."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trainmark.agent.image_tags import tag_mismatch
from trainmark.agent.request import RunRequest
from trainmark.agent.staging import Staging
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import (
    INTERRUPTION,
    Event,
    Facts,
    Failure,
    Listener,
    Note,
    Price,
    Work,
    ignore_event,
    of_type,
)
from trainmark.core.result import Machine, Result, SuiteInfo
from trainmark.launchers import Turns, launch
from trainmark.launchers.external import launcher_options
from trainmark.results.finalize import finalize, merged_facts
from trainmark.results.process import Process
from trainmark.runner.checkout import checked_out, pinned
from trainmark.runner.cloud import AfterRunError, provisioned, upload
from trainmark.runner.recorder import Recorder
from trainmark.runner.watch import PostProcess, check_pattern, run_watched
from trainmark.spec.base import Spec
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.train import TrainSpec
from trainmark.spec.watch import WatchSpec
from trainmark.store import Store


def run_spec(spec: Spec, store: Store | None, listener: Listener = ignore_event) -> list[Result]:
    """One Result for each point. Bad input raises UsageError; Ctrl-C gives `interrupted`."""
    return Runner(spec, store, listener).run()


@dataclass
class Runner:
    spec: Spec
    store: Store | None  # None for a trial, which no gate may see
    listener: Listener = ignore_event
    suite: SuiteInfo | None = None
    facts: Facts | None = None  # that the caller knows of every run
    post_process: PostProcess | None = None  # reads metrics from a watched program's log
    results: list[Result] = field(default_factory=list, init=False)  # so far, however it ends
    _cloud_facts: Facts | None = field(default=None, init=False)

    def run(self, hosts: Sequence[str] | None = None) -> list[Result]:
        """Every point of the Spec; with --each, on all its hosts or on those given."""
        return self.guarded(lambda plan: self._run_points(plan, hosts))

    def run_again(self, earlier: Result, repeats: int) -> Result:
        """More processes of one Result's point."""

        def run_point(plan: Plan) -> None:
            asked = earlier.requested
            plan = dataclasses.replace(
                plan,
                repeats=repeats,
                hosts=tuple(asked.host),
                device_index=asked.device_index,
                size=asked["size"][0] if self.spec.sweep_sizes else None,
            )
            self.finish(self.record(plan, self.listener))

        return self.guarded(run_point)[-1]

    def guarded(self, work: Callable[[Plan], None]) -> list[Result]:
        """Rent the machines, work, and upload. Results survive a failure of what follows them."""
        spec, first = self.spec, len(self.results)
        try:
            check_before_launch(spec)
            with provisioned(spec, self.listener) as (plan, self._cloud_facts):
                try:
                    work(self._under_external_launcher(plan))
                finally:  # before the instances' removal, which is slow and may fail
                    upload(spec, self.results[first:], self.store)
        except RunError as error:
            if found := self.results[first:]:
                raise AfterRunError(str(error), found) from None
            raise
        return self.results[first:]

    def store_failure(self, cause: str) -> Result:
        """For a run that could not start, so that no gate passes over it."""
        recorder = Recorder(self.spec, Plan.for_spec(self.spec), self.store, self.suite)
        recorder.record(Failure("failed", cause))
        self.results.append(result := recorder.finish())
        try:
            upload(self.spec, [result], self.store)
        except RunError as error:
            raise AfterRunError(str(error), [result]) from None
        return result

    def _under_external_launcher(self, plan: Plan) -> Plan:
        if isinstance(self.spec, DistributedSpec) and plan.hosts_count == 1 and not plan.hosts:
            plan = dataclasses.replace(plan, **launcher_options(os.environ, plan.rendezvous))
            plan.check(self.spec)
        return plan

    def _run_points(self, plan: Plan, hosts: Sequence[str] | None) -> None:
        if self.spec.each:
            self._run_on_each_host(plan, hosts or plan.hosts)
            return
        for recorder in self._record_points(plan, self.listener):
            self.finish(recorder)

    def _record_points(
        self, plan: Plan, listener: Listener, stop: threading.Event | None = None
    ) -> Iterator[Recorder]:
        """A point that fails stops no other; an interrupted one comes last."""
        is_by_device = getattr(self.spec, "each_device", False)
        points = [dataclasses.replace(plan, size=size) for size in self.spec.sweep_sizes] or [plan]
        if is_by_device:
            points = [dataclasses.replace(points[0], device_index=0)]
        for point in points:
            yield (recorder := self.record(point, listener, stop))
            if any(each.status == "interrupted" for each in of_type(Failure, recorder.events)):
                return
            if point.device_index == 0:  # only the measured host knows how many devices it has
                count = merged_facts(recorder.events).machine.devices_chosen or 0
                points += [dataclasses.replace(point, device_index=i) for i in range(1, count)]

    def _run_on_each_host(self, plan: Plan, hosts: Sequence[str]) -> None:
        """What only some hosts refuse is a failure of theirs; what all refuse is bad input."""
        from trainmark.launchers.multi_host import listeners_by_host, run_in_parallel

        stop, listener_for = threading.Event(), listeners_by_host(self.listener)
        by_host: dict[str, list[Recorder]] = {host: [] for host in hosts}

        def run_on(host: str) -> None:
            alone = dataclasses.replace(plan, hosts=(host,))
            by_host[host].extend(self._record_points(alone, listener_for(host), stop))

        with contextlib.suppress(KeyboardInterrupt):  # the Results say so
            run_in_parallel([partial(run_on, host) for host in hosts], stop)
        if not (recorders := [each for own in by_host.values() for each in own]):
            raise KeyboardInterrupt
        if all(each.was_refused_outright for each in recorders):
            for each in recorders:
                each.discard()
            raise UsageError(recorders[0].refusal)
        _make_hostnames_unique(recorders)
        first = len(self.results)
        try:
            while recorders:
                self._conclude(recorders.pop(0))
        finally:  # after Ctrl-C in a control run, the other hosts' runs are still stored
            self.results += [each.finish() for each in recorders]
        self.results[first:] = sorted(self.results[first:], key=lambda r: r.status == "interrupted")

    def record(
        self,
        plan: Plan,
        listener: Listener,
        stop: threading.Event | None = None,
        turns: Turns | None = None,
    ) -> Recorder:
        """Run the Plan's processes in turn, until one fails."""
        spec, recorder = self.spec, Recorder(self.spec, plan, self.store, self.suite)

        def listen(event: Event) -> None:
            recorder.record(event)
            listener(event)

        repeat, checkout = 0, contextlib.ExitStack()
        try:
            spec, plan = checkout.enter_context(checked_out(spec, plan, recorder.source.commit))
            for repeat in range(plan.repeats):
                earlier = len(recorder.events)
                if isinstance(spec, WatchSpec):
                    run_watched(spec, plan, repeat, listen, stop, self.post_process)
                else:
                    launch(RunRequest.create(spec, plan, repeat), listen, stop, turns)
                if Process(recorder.events[earlier:]).failure:
                    break
        except KeyboardInterrupt:
            recorder.record(dataclasses.replace(INTERRUPTION, repeat=repeat))
        except UsageError as error:
            recorder.record(Failure("refused", str(error), repeat=repeat))
        except Exception as error:  # from the caller's own listener or post_process
            recorder.record(
                Failure("incomplete", f"{type(error).__name__}: {error}", repeat=repeat)
            )
            recorder.finish()
            raise
        finally:
            checkout.close()
        return recorder

    def finish(self, recorder: Recorder) -> None:
        if recorder.was_refused_outright:
            recorder.discard()
        else:
            self._conclude(recorder)
        if recorder.refusal:
            raise UsageError(recorder.refusal)

    def _conclude(self, recorder: Recorder) -> None:
        """Add what the runner knows, and store the Result."""
        spec, plan = self.spec, recorder.plan
        if plan.host_rank and (result := finalize(recorder.events)).status == "ok":
            recorder.discard()
            notes = ["The job's Result is on host 0."]
            self.results.append(dataclasses.replace(result, notes=notes))
            return
        for event in filter(None, (self._cloud_facts, self.facts)):
            recorder.record(event)
        if spec.price_per_hour:  # several tasks of another launcher may share a machine
            recorder.record(Price(spec.price_per_hour * plan.hosts_count / plan.local_size))
        if note := spec.image and tag_mismatch(spec.image, merged_facts(recorder.events).software):
            recorder.record(Note(note))
        try:
            if isinstance(spec, TrainSpec) and spec.explain:
                from trainmark.runner.explain import run_controls

                run_controls(spec, plan, recorder, self.listener, _run_control)
        finally:  # after Ctrl-C, the run is stored without them
            self.results.append(result := recorder.finish())
        if isinstance(spec, TrainSpec) and spec.mlperf_log and of_type(Work, recorder.events):
            from trainmark.interop.mlperf import write_mlperf_log

            write_mlperf_log(Path(spec.mlperf_log).expanduser(), result, recorder.events)


def _run_control(spec: Spec, plan: Plan) -> list[Event]:
    """The events of a run on the same machines, outside the store."""
    return Runner(spec, None).record(plan, ignore_event).events


def _make_hostnames_unique(recorders: list[Recorder]) -> None:
    """Hosts that were started from one machine image may all have one name."""
    names = [merged_facts(each.events).machine.hostname for each in recorders]
    pairs = {(name, each.plan.hosts[0]) for name, each in zip(names, recorders, strict=True)}
    for name, recorder in zip(names, recorders, strict=True):
        if name and sum(other == name for other, _ in pairs) > 1:
            recorder.record(Facts(machine=Machine(hostname=f"{name} ({recorder.plan.hosts[0]})")))


def check_before_launch(spec: Spec) -> None:
    """Find now what would otherwise cost a framework's start-up, a whole run, or money."""
    if spec.ec2:
        Staging(Paths.of(spec))  # refuses files that cannot be sent
    check_pattern(getattr(spec, "pattern", None))
    pinned(spec)  # refuses a commit that cannot be measured
    if isinstance(spec, DistributedSpec) and spec.is_ssh_job and spec.host_rank:
        raise UsageError("The order of --host numbers the hosts, so drop --host-rank.")
    if not isinstance(spec, TrainSpec):
        return
    if spec.graph is None and ":" not in spec.model and not spec.model.endswith(".py"):
        from trainmark.frameworks.support import require_layers  # these load NumPy
        from trainmark.models.registry import find_model

        if (model := find_model(spec.model)).depth:
            require_layers(spec.framework, model.graph(layers=1), spec.model)
    if spec.mlperf_log:
        from trainmark.interop.mlperf import require_mlperf_logging

        require_mlperf_logging()
    for file in filter(None, (spec.trace, spec.mlperf_log)):
        path = Path(file).expanduser()
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UsageError(f"Cannot write {file}: it must be a file in a folder that exists.")
