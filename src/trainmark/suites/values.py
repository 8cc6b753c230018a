"""A Spec's options, from the values of a suite file."""

import functools
import re
import shlex
from typing import Any, get_args, get_origin

from trainmark.core.errors import UsageError
from trainmark.core.yaml_document import Value
from trainmark.spec import LISTED_BENCHMARKS, spec_type
from trainmark.spec.options import Option, without_none

WATCH = "watch"
BENCHMARKS = [*LISTED_BENCHMARKS, WATCH]
REAL_DATA, SYNTHETIC = "real_data", "synthetic"

_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d)?|<")


@functools.cache
def options_for(benchmark: str) -> dict[str, Option]:
    return {each.key: each for each in spec_type(benchmark).offered_options()}


def keys_for(benchmark: str) -> list[str]:
    """What a run, or an axis of its matrix, may set."""
    own = ["command"] if benchmark == WATCH else [REAL_DATA] * ("data" in options_for(benchmark))
    return [*options_for(benchmark), *own]


def read_key(benchmark: str, key: str, value: Value) -> Any:
    """None stands for the option's own default."""
    if value.data is None:
        return None
    if key == REAL_DATA:
        return value.text().lower()
    if key == "command":
        return _command(value)
    return _option(options_for(benchmark)[key], value)


def _command(value: Value) -> list[str]:
    if isinstance(value.data, list):
        return [each.text() for each in value.data]
    try:
        words = shlex.split(value.text())
    except ValueError as error:
        raise value.error(f"Cannot split the command: {error}.") from None
    several_lines = "\n" in re.sub(r"\"[^\"]*\"|'[^']*'", "", value.text().strip())
    if several_lines or any(map(_SHELL_OPERATOR.fullmatch, words)):
        raise value.error("No shell reads a command. For one, write [sh, -c, YOUR SCRIPT].")
    return words


def _option(option: Option, value: Value) -> Any:
    """In the option's type, and within its bounds."""
    found = _plain(value) if option.parse else _typed(value, without_none(option.type))
    try:
        return option.convert(found)
    except UsageError as error:
        raise value.error(error) from None


def _typed(value: Value, wanted: Any) -> Any:
    if get_origin(wanted) is tuple:
        return [_typed(item, get_args(wanted)[0]) for item in value.items()]
    if isinstance(value.data, list):
        raise value.error("Expected one value. Several go under `matrix:`.")
    if wanted is bool:
        return value.boolean()
    if wanted in (int, float):
        number = value.number()
        return int(number) if wanted is int and number == int(number) else number
    return value.text()


def _plain(value: Value) -> Any:
    """As it would come from the command line, for an option that parses its own text."""
    if isinstance(value.data, dict):
        return {key: item.text() for key, item in value.data.items()}
    return [_plain(item) for item in value.data] if isinstance(value.data, list) else value.text()
