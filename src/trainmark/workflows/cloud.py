"""Rented machines around a run, and the upload after it."""

import contextlib
from collections.abc import Iterator

from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.launch.link import Listener
from trainmark.results.store import Store


@contextlib.contextmanager
def provisioned(spec: Spec, show: Listener) -> Iterator[tuple[Spec, dict[str, object]]]:
    """The Spec with the hosts that were started for it, and facts for the Result's `machine`."""
    yield spec, {}


def upload(spec: Spec, results: list[Result], store: Store) -> None:
    """Copy each run's folder to --upload."""
