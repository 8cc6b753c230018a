"""A sweep's points: its sizes or devices in turn, and with --each its hosts all at once."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.launch.launchers import launcher_options
from trainmark.launch.link import Listener
from trainmark.results.store import RunFolder, Store
from trainmark.workflows.measure import (
    check_before_launch,
    concluded,
    measure,
    recorded,
    refused_outright,
)


def measure_points(spec: Spec, store: Store, show: Listener) -> Iterator[Result]:
    """One Result for each point. One that fails stops no other; an interrupted one comes last."""
    if spec.each:
        return iter(_on_each_host(spec, store, show))
    if isinstance(spec, DistributedSpec) and spec.hosts_count == 1 and not spec.host:
        spec = dataclasses.replace(spec, **launcher_options(os.environ, spec.rendezvous))
    return _in_turn(spec, partial(measure, store=store, show=show))


def _in_turn(spec: Spec, measure_one: Callable[[Spec], Result]) -> Iterator[Result]:
    results: list[Result] = []
    for point in _points(spec, results):
        results.append(result := measure_one(point))
        yield result
        if result.status == "interrupted":
            return


def _points(spec: Spec, so_far: list[Result]) -> Iterator[Spec]:
    if not (isinstance(spec, DistributedSpec) and spec.each_device and spec.device_index is None):
        yield from spec.points()
        return
    # Only the measured host knows how many devices it has, and its first Result says.
    while not so_far or len(so_far) < so_far[0].machine.get("devices_chosen", 0):
        yield dataclasses.replace(spec, device_index=len(so_far))


def _on_each_host(spec: Spec, store: Store, show: Listener) -> list[Result]:
    """What only some hosts refuse is a failure of theirs; what all refuse is bad input."""
    from trainmark.launch.parallel import all_at_once, naming_hosts

    check_before_launch(spec)
    stop, show_for = threading.Event(), naming_hosts(show)
    by_host: dict[str, list[Result]] = {host: [] for host in spec.host}
    refused: list[RunFolder] = []

    def measure_on(host: str) -> None:
        def measure_one(point: Spec) -> Result:
            folder = recorded(point, store, show_for(host), stop)
            if refused_outright(folder):
                refused.append(folder)
            return concluded(point, folder)

        alone = dataclasses.replace(spec, host=(host,), each=False)
        by_host[host].extend(_in_turn(alone, measure_one))

    with contextlib.suppress(KeyboardInterrupt):  # the Results say so
        all_at_once([partial(measure_on, host) for host in spec.host], stop)
    results = [result for own in by_host.values() for result in own]
    if not results:
        raise KeyboardInterrupt
    if len(refused) == len(results):
        for folder in refused:
            folder.discard()
        raise UsageError(refused_outright(refused[0]))
    return sorted(_told_apart(results, store), key=lambda result: result.status == "interrupted")


def _told_apart(results: list[Result], store: Store) -> Iterator[Result]:
    """Clones of one machine image may all have one name."""
    pairs = {(result.machine.get("hostname"), result.spec["host"][0]) for result in results}
    names = [name for name, _ in pairs]
    for result in results:
        if (name := result.machine.get("hostname")) and names.count(name) > 1:
            machine = result.machine | {"hostname": f"{name} ({result.spec['host'][0]})"}
            store.rewrite(result := dataclasses.replace(result, machine=machine))
        yield result
