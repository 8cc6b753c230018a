"""Declare an option once; flags, checks and the reference docs all derive from that."""

import dataclasses
import functools
import math
import numbers
import os
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from trainmark.core.errors import UsageError, unknown_name

T = TypeVar("T")

# work: what is computed. setting: how. placement: where.
Kind = Literal["work", "setting", "placement"]


@dataclass(frozen=True)
class Needs:
    """A condition without which an option would be ignored, and so is refused."""

    description: str
    holds: Callable[[Any], object]


@dataclass(frozen=True)
class Bounds:
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def check(self, flag: str, value: float) -> None:
        broken = (
            (self.at_least is not None and value < self.at_least)
            or (self.above is not None and value <= self.above)
            or (self.at_most is not None and value > self.at_most)
            or (self.below is not None and value >= self.below)
        )
        if broken:
            limits = {name: limit for name, limit in vars(self).items() if limit is not None}
            wanted = " and ".join(f"{k.replace('_', ' ')} {v:,.12g}" for k, v in limits.items())
            raise UsageError(f"{flag} must be {wanted}, not {value}.")


POSITIVE = Bounds(above=0)
NOT_NEGATIVE = Bounds(at_least=0)
FRACTION = Bounds(at_least=0, below=1)


@dataclass(frozen=True)
class Option:
    help: str
    kind: Kind
    bounds: Bounds | None = None
    needs: Needs | None = None
    parse: Callable[[Any], Any] | None = None  # replaces the conversion by type
    hidden: bool = False  # set by front ends, never typed
    name: str = ""
    type: Any = None
    default: Any = None
    group: str = ""

    @property
    def key(self) -> str:
        """The name in JSON; a Python keyword such as `with` has an underscore only in code."""
        return self.name.rstrip("_")

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    def convert(self, value: object) -> Any:
        """The value in this option's type, or a UsageError that names the flag."""
        if value is None and self.default is None:
            return None
        if self.parse:
            try:
                return self.parse(value)
            except ValueError as error:
                raise UsageError(f"{self.flag}: {error}") from None
        return self._convert(value, without_none(self.type))

    def _convert(self, value: Any, wanted: Any) -> Any:
        if get_origin(wanted) is Literal:
            if (choice := str(value).lower().replace("-", "_")) not in get_args(wanted):
                raise unknown_name(self.flag, str(value), get_args(wanted))
            return choice
        if get_origin(wanted) is tuple:
            return tuple(self._convert(item, get_args(wanted)[0]) for item in as_items(value))
        if wanted is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        accepted, description = _SCALARS[wanted]
        if not isinstance(value, accepted) or (isinstance(value, bool) and wanted is not bool):
            raise UsageError(f"{self.flag} takes {description}, not {value!r}.")
        value = wanted(value)
        if value == "" or (wanted is float and not math.isfinite(value)):
            raise UsageError(f"{self.flag} cannot be {value!r}.")
        if self.bounds:
            self.bounds.check(self.flag, value)
        return value


_SCALARS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


def option(default: T, kind: Kind, help: str, bounds: Bounds | None = None, **rest: Any) -> T:
    """A dataclass field that carries its Option."""
    metadata = {"option": Option(help, kind, bounds, default=default, **rest)}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def options_of(spec_type: type) -> tuple[Option, ...]:
    """Every option of a Spec type, grouped by the class that first declares it."""
    return _options_of(spec_type)


@functools.cache
def _options_of(spec_type: Any) -> tuple[Option, ...]:
    groups = {
        name: vars(base).get("group", "")
        for base in spec_type.__mro__
        for name in getattr(base, "__annotations__", {})
    }
    return tuple(
        dataclasses.replace(f.metadata["option"], name=f.name, type=f.type, group=groups[f.name])
        for f in dataclasses.fields(spec_type)
    )


def without_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, types.UnionType):
        return get_args(annotation)[0]
    return annotation


def as_items(value: object) -> list[Any]:
    """A repeatable option's values; one value may stand for a list of one."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def parse_pairs(value: object) -> dict[str, str]:
    """A mapping, or KEY=VALUE strings."""
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    pairs = {}
    for text in map(str, as_items(value)):
        key, equals, item = text.partition("=")
        if not key or not equals or "\0" in text:
            raise ValueError(f"expected KEY=VALUE, not {text!r}.")
        pairs[key] = item
    return pairs
