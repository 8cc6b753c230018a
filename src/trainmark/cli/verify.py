"""`trainmark verify`."""

import dataclasses
from typing import Annotated, Any

from cyclopts import Parameter

from trainmark.cli.common import DIFFERS, Json, add_flags, print_json
from trainmark.compare.verify import Verification, verify
from trainmark.report.progress import showing_progress
from trainmark.report.text import console, number, table
from trainmark.spec.options import options_of
from trainmark.spec.train import TrainSpec

_SHARED = ("model", "dataset", "image_size", "sequence_length", "classes", "device", "seed", "env")


def command(
    *,
    frameworks: Annotated[
        str, Parameter(help="The first is the reference.")
    ] = "torch,jax,tensorflow",
    steps: Annotated[int, Parameter(help="Steps, each from the reference's weights.")] = 3,
    batch_size: Annotated[int, Parameter(help="Samples in a batch.")] = 4,
    json: Json = False,
    **options: Any,
) -> int:
    """Show that several frameworks train the same network."""
    names = [name.strip().lower() for name in frameworks.split(",")]
    with showing_progress() as show:
        found = verify(names, options | {"steps": steps, "batch_size": batch_size}, show)
    if json:
        print_json(dataclasses.asdict(found))
    else:
        _print(found)
    return 0 if found.agrees else DIFFERS


def _print(found: Verification) -> None:
    out, reference = console(), found.frameworks[0].framework
    out.print(f"{found.model} in fp32: the largest relative errors against {reference}\n")
    rows: list[list[object]] = [
        [
            f"{each.framework} {each.version}",
            number(each.losses[-1], 7),
            *(f"{each.worst[name]:.1e}" if name in each.worst else None for name in found.bounds),
        ]
        for each in found.frameworks
    ]
    rows.append(["(bound)", "", *(f"{bound:.1e}" for bound in found.bounds.values())])
    out.print(table(["Framework", "Last loss", *(name.title() for name in found.bounds)], rows))
    out.print()
    for each in found.frameworks:
        if first := each.first_difference:
            out.print(
                f"{each.framework} differs first at {first.layer}: its {first.quantity} in step "
                f"{first.step} is off by {first.error:.1e}, over the bound of {first.bound:.0e}."
            )
    if found.agrees:
        out.print("They train the same network.")


add_flags(command, [each for each in options_of(TrainSpec) if each.name in _SHARED])
