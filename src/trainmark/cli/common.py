"""What several commands share: flags, exit statuses and JSON output."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_args, get_origin

from cyclopts import Group, Parameter

from trainmark.cli.exits import INTERRUPTED, NOT_OK
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.serialization import to_json
from trainmark.spec.options import Option, without_none

MISSING_SEPARATOR = "Put -- before the command, as in `trainmark watch -- python x.py`."
HELP_FLAGS = ("--help", "-h", "--help-all")
DEFAULT_PARAMETER = Parameter(negative=(), show_env_var=False)

OUTPUT = Group("Output", sort_key=100)
Json = Annotated[
    bool, Parameter(group=OUTPUT, help="Print the output as JSON.", show_default=False)
]
Results = Annotated[
    str | None,
    Parameter(
        group=OUTPUT,
        help="Folder of stored runs. Default: $TRAINMARK_RESULTS, or ./trainmark-results.",
    ),
]


def exit_status(results: Iterable[Result]) -> int:
    statuses = {result.status for result in results}
    return INTERRUPTED if "interrupted" in statuses else 0 if statuses == {"ok"} else NOT_OK


def measure_and_show(
    measure: Callable[[], list[Result]], show: Callable[[list[Result]], None]
) -> int:
    """The Results are shown even if their upload, or the removal of their machines, fails."""
    from trainmark.runner.cloud import AfterRunError

    try:
        found = measure()
    except AfterRunError as error:
        show(error.results)
        raise
    show(found)
    return exit_status(found)


def parse_seconds(text: str, flag: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)?", text.strip().lower(), re.ASCII)
    if not found or not float(found[1]):
        raise UsageError(f"{flag} takes a time such as 90, 90s, 10m or 1h, not {text!r}.")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[(found[2] or "s")[0]]


def print_json(document: Any) -> None:
    print(json.dumps(to_json(document), indent=2))


def add_flags(command: Any, options: Iterable[Option]) -> None:
    """Give a command, which takes `**options`, a flag for each of these."""
    groups: dict[str, Group] = {}
    flags = []
    for each in options:
        group = groups.setdefault(each.group, Group(each.group, sort_key=len(groups)))
        kind = without_none(each.type)
        repeatable = each.default in ((), {})
        if repeatable or each.parse:
            kind = list[str] if repeatable else str
        choices = get_args(kind) if get_origin(kind) and not repeatable else ()
        parameter = Parameter(
            each.flag,
            group=group,
            help=each.help + (f" One of: {', '.join(choices)}." if choices else ""),
            negative=f"--no-{each.flag[2:]}" if kind is bool and each.default is None else (),
            show_default=bool(each.default),
        )
        # The Spec checks choices, so that every front end gives the same message.
        annotation = Annotated[(str if choices else kind) | None, parameter]  # type: ignore[valid-type]
        default = None if repeatable else each.default
        flags.append(
            inspect.Parameter(
                each.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
            )
        )
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    command.__signature__ = inspect.Signature([*own, *flags])
    command.__annotations__ = {p.name: p.annotation for p in [*own, *flags]}
