"""All that one Spec asks for: its machines, its points, their explanation and their upload."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trainmark.core.errors import RunError
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.launch.link import Listener
from trainmark.results.store import Store
from trainmark.workflows.cloud import AfterRunError, provisioned, upload
from trainmark.workflows.explain import explained
from trainmark.workflows.points import measure_points


def run_spec(
    spec: Spec, store: Store, show: Listener, narrowed: Mapping[str, Any] | None = None
) -> list[Result]:
    """One Result for each point. Bad input raises UsageError; Ctrl-C gives `interrupted`.

    `narrowed` replaces options once the hosts are known, to run only some of the points.
    """
    earlier, found = len(store.begun), None
    try:
        with provisioned(spec, show) as (placed, cloud):
            try:
                placed = dataclasses.replace(placed, **narrowed) if narrowed else placed
                found = _measured(placed, cloud, store, show)
            finally:  # before the instances' removal, which is slow and may fail
                upload(spec, store.begun[earlier:], store)
    except RunError as error:
        raise AfterRunError(str(error), found) if found else error from None
    return found


def _measured(spec: Spec, cloud: dict[str, object], store: Store, show: Listener) -> list[Result]:
    def stored(result: Result, before: Result) -> Result:
        if result != before:
            store.rewrite(result)
        return result

    found = [
        stored(dataclasses.replace(each, machine=each.machine | cloud), each)
        for each in measure_points(spec, store, show)
    ]
    if found[-1].status == "interrupted":
        return found
    return [stored(explained(spec, each, show), each) for each in found]
