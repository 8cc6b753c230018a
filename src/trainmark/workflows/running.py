"""All that one Spec asks for: its machines, its points, their explanation and their upload."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.launch.link import Listener
from trainmark.results.store import Store
from trainmark.workflows.cloud import provisioned, upload
from trainmark.workflows.explain import explained
from trainmark.workflows.measure import measure_points


def run_spec(
    spec: Spec, store: Store, show: Listener, narrowed: Mapping[str, Any] | None = None
) -> list[Result]:
    """One Result for each point. Bad input raises UsageError; Ctrl-C gives `interrupted`.

    `narrowed` replaces options once the hosts are known, to run only some of the points.
    """
    with provisioned(spec, show) as (placed, cloud):
        placed = dataclasses.replace(placed, **narrowed) if narrowed else placed
        found = measure_points(placed, store, show)
        for index, measured in enumerate(found):
            result = dataclasses.replace(measured, machine=measured.machine | cloud)
            found[index] = explained(placed, result, show)
            if found[index] != measured:
                store.rewrite(found[index])
        upload(spec, found, store)  # before the instances' removal, which is slow and may fail
    return found
