"""The two Specs that `compare --a ... --b ...` describes."""

import shlex
from collections.abc import Sequence
from typing import Any

from cyclopts import App

from trainmark.cli.common import DEFAULT_PARAMETER, add_flags
from trainmark.core.errors import UsageError
from trainmark.spec import LISTED_BENCHMARKS, make_spec, spec_type
from trainmark.spec.base import Spec

_MERGED = ("env", "label")  # any other option of a side replaces the common one


def side_spec(common: Sequence[str], program: Sequence[str], own: str, flag: str) -> Spec:
    """A side's words after -- are added to the common program's."""
    try:
        words = shlex.split(own)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None
    cut = words.index("--") if "--" in words else len(words)
    words, program = words[:cut], [*program, *words[cut + 1 :]]
    benchmark = "watch" if program else "train"
    if common and common[0] in LISTED_BENCHMARKS:
        if program:
            raise UsageError(f"Give either the benchmark {common[0]} or a command, not both.")
        benchmark, *common = common
    shared, options = _parse(benchmark, common), _parse(benchmark, words)
    options |= {key: [*shared[key], *options.get(key, [])] for key in _MERGED if key in shared}
    return make_spec(benchmark, shared | options | ({"command": program} if program else {}))


def _parse(benchmark: str, words: Sequence[str]) -> dict[str, Any]:
    def flags(**options: Any) -> None: ...

    add_flags(flags, spec_type(benchmark).offered_options())
    app = App(default_parameter=DEFAULT_PARAMETER, help_flags=[], version_flags=[])
    app.default(flags)
    _, bound, _ = app.parse_args(list(words), exit_on_error=False, print_error=False)
    return dict(bound.arguments)
