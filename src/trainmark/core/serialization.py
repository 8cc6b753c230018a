"""Dataclasses to JSON data and back, by their type annotations."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

T = TypeVar("T")
S = TypeVar("S", bound="Section")
Converter = Callable[[Any], Any]


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 lacks it

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,)
)
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Section(dict[str, Any]):
    """Its subclasses are frozen dataclasses that are also the dicts which users' programs read.

    The dict holds the keys that were given and no others. They may include some that no field
    declares, such as an imported log's, so a stored Result opens exactly as it was written.
    """

    declared_fields: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        # `dataclasses.asdict` must take it for a dict, or the undeclared keys would be lost.
        kind: Any = cls
        kind.__base__.__dataclass_fields__ = cls.declared_fields  # to inherit
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        cls.declared_fields = kind.__dataclass_fields__
        del kind.__dataclass_fields__, kind.__base__.__dataclass_fields__

    def __new__(cls: type[S], *items: Any, **given: Any) -> S:
        if items:  # as `asdict` calls it
            return cast(S, dict(*items))
        section = super().__new__(cls)
        dict.update(section, given)
        return section

    @classmethod
    def of(cls: type[S], data: Mapping[str, Any]) -> S:
        return from_json(cls, data)

    def merged(self: S, other: Mapping[str, Any] | None) -> S:
        return self.of({**self, **other}) if other else self


def fields_of(kind: Any) -> tuple[Any, ...]:
    """Of a dataclass or a Section. Other types have none."""
    if dataclasses.is_dataclass(kind):
        return dataclasses.fields(kind)
    return tuple(getattr(kind, "declared_fields", {}).values())


def to_json(value: Any) -> Any:
    """JSON has no NaN or infinity, and unknown is null."""
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def from_json(kind: type[T], data: Any) -> T:
    """It converts and does not validate: the store checks what it reads from files."""
    value: T = (_converter(kind) or _unchanged)(data)  # type: ignore[arg-type]
    return value


def _unchanged(value: Any) -> Any:
    return value


@functools.cache
def _converter(kind: Any) -> Converter | None:
    """None for a type that JSON holds as it is."""
    if fields_of(kind):
        return _dataclass_converter(kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        inner = _converter(arguments[0])
        return inner and (lambda value: None if value is None else inner(value))
    if origin is tuple:
        each = _converter(arguments[0]) or _unchanged
        return lambda values: tuple(map(each, values))
    if origin in (list, Sequence) and (item := _converter(arguments[0])):
        return lambda values: list(map(item, values))
    if origin in (dict, Mapping) and (entry := _converter(arguments[1])):
        return lambda values: {key: entry(value) for key, value in values.items()}
    return None


def _dataclass_converter(kind: Any) -> Converter:
    fields = fields_of(kind)
    declared = {field.name for field in fields}
    nested = {field.name: each for field in fields if (each := _converter(field.type))}
    factories = [(f.name, f.default_factory) for f in fields if callable(f.default_factory)]

    def convert(data: Any) -> Any:
        if type(data) is kind:
            return data
        values = {**data, **{name: nested[name](data[name]) for name in nested.keys() & data}}
        known = {name: values[name] for name in declared.intersection(values)}
        if not issubclass(kind, Section):
            return kind(**known)
        section = dict.__new__(kind)  # without __init__, since a store holds millions
        dict.update(section, values)
        vars(section).update({name: make() for name, make in factories}, **known)
        return section

    return convert
