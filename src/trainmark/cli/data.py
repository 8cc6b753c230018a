"""`trainmark data`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from trainmark.cli.common import HELP_FLAGS, Json, print_json
from trainmark.core.events import Progress
from trainmark.data import download_dataset, make_dataset
from trainmark.report.progress import show_progress
from trainmark.report.text import console, print_facts

command = App(name="data", help_flags=HELP_FLAGS)


@command.command
def make(
    folder: Annotated[str, Parameter(help="A new or empty folder.")],
    /,
    *,
    format: Annotated[
        Literal["folder", "tfrecords"], Parameter(help="Image folders or TFRecord files.")
    ] = "folder",
    images: Annotated[int, Parameter(help="Number of training images.")] = 2000,
    validation_images: Annotated[int, Parameter(help="Number of validation images.")] = 200,
    classes: Annotated[int, Parameter(help="Number of classes.")] = 10,
    seed: Annotated[int, Parameter(help="Random seed for the images.")] = 0,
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
    with show_progress() as listener:
        yield lambda text, done, total: listener(Progress(text, done, total))


def _show(summary: dict[str, Any], json: bool) -> None:
    if json:
        print_json(summary)
    else:
        print_facts(console(), "Ready for --data", summary)
