"""`trainmark watch`."""

import os
import select
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from trainmark.cli.check import Gates, Junit, Markdown, with_gates
from trainmark.cli.common import (
    MISSING_SEPARATOR,
    Json,
    Results,
    add_flags,
    measure_and_show,
    print_json,
)
from trainmark.cli.exits import warn
from trainmark.core.errors import UsageError
from trainmark.core.events import Event, Output, Progress
from trainmark.core.result import Result
from trainmark.spec.watch import WatchSpec
from trainmark.store import Store

_STDOUT, _STDERR = 1, 2


def command(
    *program: Annotated[str, Parameter(name="COMMAND", help="The program, after --.")],
    gates: Gates = None,
    junit: Junit = None,
    markdown: Markdown = None,
    json: Json = False,
    results: Results = None,
    **options: Any,
) -> int:
    """Monitor any program, and read its throughput from its output."""
    store, files = Store(results), (gates, junit, markdown)
    return with_gates(lambda: _watch(program, options, store, json), store, files, to_stderr=True)


def _watch(program: Sequence[str], options: dict[str, Any], store: Store, json: bool) -> int:
    from trainmark.runner import run_spec

    if program and "--" not in sys.argv:  # or we would take the program's flags for ours
        raise UsageError(MISSING_SEPARATOR)
    spec = WatchSpec.from_options(options | {"command": program})

    stages: dict[str, str] = {}

    def on_event(event: Event) -> None:
        if isinstance(event, Output):
            _forward(event.data, _STDERR if json or event.stream == "stderr" else _STDOUT)
        elif isinstance(event, Progress):  # as plain lines, since the program has the terminal
            host = f"{event.host}: " if event.host else ""
            if stages.get(host) != event.text:
                stages[host] = event.text
                warn(host + event.text)

    return measure_and_show(
        lambda: run_spec(spec, store, on_event),
        lambda found: _show(found, store.path, spec.is_sweep, json),
    )


def _show(found: list[Result], store: Path, is_sweep: bool, json: bool) -> None:
    from trainmark.report.summary import print_summary
    from trainmark.report.text import console, printable

    out = console(errors=True)  # standard output is the program's
    for result in found:
        if not json:
            out.print()
            print_summary(out, result, store / result.id)
        elif result.error:
            out.print(printable(f"trainmark: {result.status}: {result.error}"))
    if json:
        print_json([result.to_dict() for result in found] if is_sweep else found[0].to_dict())


def _forward(data: bytes, descriptor: int) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:  # as after `| head`, which would have ended the program too
            raise KeyboardInterrupt from None


add_flags(command, WatchSpec.offered_options())
