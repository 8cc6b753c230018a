"""A Spec's options, from the values of a suite file."""

import functools
from typing import Any, get_args, get_origin

from trainmark.core.documents import Value
from trainmark.core.errors import UsageError
from trainmark.core.options import Option, options_of, without_none
from trainmark.core.specs import LISTED_BENCHMARKS, spec_type

WATCH = "watch"
BENCHMARKS = [*LISTED_BENCHMARKS, WATCH]


@functools.cache
def options_for(benchmark: str) -> dict[str, Option]:
    kind = spec_type(benchmark)
    applying = getattr(kind, "applying", None)
    return {
        each.key: each
        for each in options_of(kind)
        if not each.hidden
        and (applying is None or each.key in applying)
        and each.key not in getattr(kind, "meaningless", ())
    }


def read_option(option: Option, value: Value) -> Any:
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
