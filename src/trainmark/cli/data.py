"""`trainmark data`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from trainmark.cli.common import Json, print_json
from trainmark.core.events import Progress
from trainmark.data import download_dataset, make_dataset
from trainmark.report.facts import print_facts
from trainmark.report.progress import showing_progress
from trainmark.report.text import console

command = App(name="data")


@command.command
def make(
    folder: Annotated[str, Parameter(help="A new or empty folder.")],
    /,
    *,
    format: Annotated[
        Literal["folder", "tfrecords"], Parameter(help="How to store it.")
    ] = "folder",
    images: Annotated[int, Parameter(help="Training images.")] = 2000,
    validation_images: Annotated[int, Parameter(help="Held-out images.")] = 200,
    classes: Annotated[int, Parameter(help="The class count.")] = 10,
    seed: Annotated[int, Parameter(help="Seeds the pictures.")] = 0,
    json: Json = False,
) -> None:
    """Write a JPEG data set whose files are the size of ImageNet's."""
    counts = {"images": images, "validation_images": validation_images, "classes": classes}
    with _progress() as progress:
        summary = make_dataset(folder, format=format, **counts, seed=seed, progress=progress)
    _show(summary, json)


@command.command
def get(
    name: Annotated[Literal["mnist", "cifar10"], Parameter(help="The data set.")],
    folder: Annotated[str | None, Parameter(help="Where to put it. Default: its name.")] = None,
    /,
    *,
    mirror: Annotated[str | None, Parameter(help="A URL that holds the same files.")] = None,
    json: Json = False,
) -> None:
    """Download a data set, and check its checksums."""
    with _progress() as progress:
        summary = download_dataset(name, folder or name, mirror=mirror, progress=progress)
    _show(summary, json)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    with showing_progress() as show:
        yield lambda text, done, total: show(Progress(text, done, total))


def _show(summary: dict[str, Any], json: bool) -> None:
    if json:
        print_json(summary)
    else:
        print_facts(console(), "Ready for --data", summary)
