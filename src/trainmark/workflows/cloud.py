"""Rented machines around a run, and the upload after it.

Every run passes through here, so what only these need is imported late.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.launch.link import Listener
from trainmark.launch.s3 import Destination
from trainmark.results.store import Store
from trainmark.workflows.measure import check_before_launch

if TYPE_CHECKING:
    from trainmark.launch.ec2.inventory import Rental


class UploadError(RunError):
    """The runs themselves are stored, and can still be shown."""

    def __init__(self, message: str, results: list[Result]) -> None:
        super().__init__(message)
        self.results = results


class _Rentals:
    def __init__(self) -> None:
        self._held: dict[str, Rental] = {}
        self._failed: dict[str, Exception] = {}  # or each Spec would pay for the same failure

    def get(self, spec: Spec, tell: Callable[[str], None]) -> "Rental":
        from trainmark.launch.ec2 import renting

        shape = renting.shape(spec)
        if shape in self._failed:
            raise self._failed[shape]
        if shape in self._held:  # never others in their place: runs on them may be compared
            renting.require_running(self._held[shape], spec)
            return self._held[shape]
        try:
            self._held[shape] = renting.rent(spec, tell)
        except (UsageError, RunError) as error:
            self._failed[shape] = error
            raise
        return self._held[shape]

    def end(self, tell: Callable[[str], None]) -> None:
        if not self._held:
            return
        from trainmark.launch.ec2.inventory import remove

        ending = [rental for rental in self._held.values() if "kept" not in rental.tags]
        try:
            for rental in self._held.values():
                rental.keys.release()
                if "kept" in rental.tags:  # not as progress, which a terminal wipes
                    end = f"{rental.tags['expires']} or `trainmark cloud down`"
                    print(f"trainmark: {rental.id} keeps running until {end}.", file=sys.stderr)
                else:
                    tell(f"Removing {rental.id}")
        finally:  # also when there is no terminal left to tell
            remove(ending)


_shared: ContextVar[_Rentals | None] = ContextVar("rentals", default=None)


def _telling(show: Listener | None) -> Callable[[str], None]:
    event = {"event": "progress", "repeat": 0, "done": None, "total": None}
    return lambda text: show(event | {"text": text}) if show else None


@contextlib.contextmanager
def sharing_instances(show: Listener | None = None) -> Iterator[_Rentals]:
    """Inside, Specs with equal cloud options start their instances once. Its end removes them."""
    if outer := _shared.get():
        yield outer
        return
    token = _shared.set(rentals := _Rentals())
    try:
        yield rentals
    finally:
        _shared.reset(token)
        rentals.end(_telling(show))


@contextlib.contextmanager
def provisioned(spec: Spec, show: Listener) -> Iterator[tuple[Spec, dict[str, object]]]:
    """The Spec with the hosts that were started for it, and facts for the Result's `machine`."""
    if spec.upload:
        Destination(spec.upload).check()
    if not spec.ec2:
        yield spec, {}
        return
    from trainmark.launch.ec2 import renting

    if not (spec.ami or spec.with_ or spec.python or spec.image or isinstance(spec, WatchSpec)):
        # The default AMI has no framework, and any built environment gets the Spec's.
        spec = dataclasses.replace(spec, with_=("numpy",))
    imagined = tuple(f"instance-{number}" for number in range(spec.count))
    # Before anything costs money.
    check_before_launch(dataclasses.replace(spec, host=imagined, rental="imagined"))
    with sharing_instances(show) as rentals:
        rental = rentals.get(spec, _telling(show))
        options = renting.ssh_options(rental, spec)
        placed = dataclasses.replace(
            spec, host=renting.hosts(rental), ssh_option=options, rental=rental.id
        )
        yield placed, renting.facts(rental, spec)


def upload(spec: Spec, results: list[Result], store: Store) -> None:
    """Copy each run's folder to --upload, however it ended. UploadError if that fails."""
    folders = [store.path / result.id for result in results]
    if not spec.upload or not (folders := [folder for folder in folders if folder.is_dir()]):
        return  # only host 0 keeps a job's
    try:
        destination = Destination(spec.upload)
        for folder in folders:
            destination.put(folder)
    except (UsageError, RunError, OSError) as error:
        kept = ", ".join(map(str, folders))
        raise UploadError(f"{error}\nNothing is lost: see {kept}.", results) from None
