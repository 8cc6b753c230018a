"""Suite and gate files: YAML whose values stay text until their reader says what it wants.

So `1e-3`, `no` and the version `2.10` mean what the user meant, and every error has a line.
A mapping's keys are declared as a dataclass, which gives both its reader and its JSON Schema.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import yaml

from trainmark.core.errors import UsageError, unknown_name

T = TypeVar("T")
Schema = dict[str, Any]

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # with aliases written out

_TRUTHS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_JSON_TYPES = {bool: "boolean", float: "number"}
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)(e[+-]?\d+)?", re.I | re.A)


@dataclass(frozen=True)
class Value:
    """Text, a list, a mapping or nothing, and where it stands."""

    data: "str | list[Value] | dict[str, Value] | None"
    file: str
    line: int  # in a mapping, that of its key

    def error(self, message: object) -> UsageError:
        return UsageError(f"{self.file}, line {self.line}: {message}")

    def text(self) -> str:
        if not isinstance(self.data, str):
            raise self._not("one value")
        return self.data

    def number(self) -> int | float:
        text = self.text().strip()
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise self._not("a number, such as 7000, 0.5 or 1e-3")
        return int(text) if re.fullmatch(r"[+-]?[\d_]+", text) else float(text)

    def boolean(self) -> bool:
        if (truth := _TRUTHS.get(self.text().strip().lower())) is None:
            raise self._not("true or false")
        return truth

    def items(self) -> "list[Value]":
        """A list's items; anything else stands for a list of one, and nothing for none."""
        return self.data if isinstance(self.data, list) else [] if self.data is None else [self]

    def mapping(self, known: Collection[str] | None = None) -> "dict[str, Value]":
        """Where the keys are `known`, their letter case is free, and - may stand for _."""
        if not isinstance(self.data, dict | None):
            raise self._not("a mapping")
        if known is None:
            return self.data or {}
        found: dict[str, Value] = {}
        for written, value in (self.data or {}).items():
            key = written.strip().lower().replace("-", "_")
            if key not in known:
                raise value.error(unknown_name("key", written, known))
            if key in found:
                raise value.error(f"{key} is already given on line {found[key].line}.")
            found[key] = value
        return found

    def word(self) -> str:
        return self.text().strip().lower()

    def located(self, read: Callable[[], T]) -> T:
        """Adds this value's file and line to an error of code that does not know them."""
        try:
            return read()
        except UsageError as error:
            raise self.error(error) from None

    def read(self, kind: type[T]) -> T:
        """As a dataclass whose fields are made by `file_key`."""
        fields = _fields(kind)
        values = {}
        for key, value in self.mapping(fields).items():
            read = fields[key].metadata["read"]
            values[key] = read(value) if read else value._as_type(fields[key].type)
        return kind(**values)

    def _as_type(self, kind: Any) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            mappings = [each for each in arguments if get_origin(each) is dict]
            is_mapping = mappings and isinstance(self.data, dict)
            return self._as_type(mappings[0] if is_mapping else arguments[0])
        if origin is dict:
            return {key: item._as_type(arguments[1]) for key, item in self.mapping().items()}
        if origin is tuple:
            return tuple(item._as_type(arguments[0]) for item in self.items())
        if origin is Literal:
            if self.word() not in arguments:
                raise self.error(unknown_name("value", self.text(), arguments))
            return self.word()
        return {bool: self.boolean, float: self.number, str: self.text}[kind]()

    def _not(self, wanted: str) -> UsageError:
        kinds = {list: "a list", dict: "a mapping", type(None): "nothing"}
        return self.error(f"Expected {wanted}, not {kinds.get(type(self.data), repr(self.data))}.")


def file_key(
    default: Any,
    description: str,
    read: Callable[[Value], Any] | None = None,
    schema: Schema | None = None,
) -> Any:
    """A field for `Value.read`. `read` and `schema` replace what would follow from its type."""
    metadata = {"description": description, "read": read, "schema": schema}
    return dataclasses.field(default=default, metadata=metadata)


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {each.name: each for each in dataclasses.fields(kind)}


def key_names(kind: type) -> list[str]:
    return list(_fields(kind))


def key_schemas(kind: type) -> dict[str, Schema]:
    """The JSON Schema of each key of a dataclass that `Value.read` reads."""
    return {
        key: (each.metadata["schema"] or _schema(each.type))
        | {"description": each.metadata["description"]}
        for key, each in _fields(kind).items()
    }


def one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _schema(kind: Any) -> Schema:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        choices = [_schema(each) for each in arguments if each is not NoneType]
        return {"anyOf": choices} if len(choices) > 1 else choices[0]
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if origin is tuple:
        return one_or_many(_schema(arguments[0]))
    if origin is Literal:
        return {"enum": list(arguments)}
    return {"type": _JSON_TYPES.get(kind, "string")}


def load_document(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        # Events, because composing recurses in C, without a limit on depth.
        return _Builder(str(path), yaml.parse(content, yaml.CSafeLoader)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, (error.problem, error.context)))
        hint = " Quote text that starts with > or |." if "block scalar" in problem else ""
        raise Value(None, str(path), line).error(f"This is not YAML: {problem}.{hint}") from None
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16: {problem}.") from None


class _Builder:
    def __init__(self, file: str, events: Iterator[yaml.Event]) -> None:
        self._file, self._events, self._count = file, events, 0
        self._anchors: dict[str, tuple[Value, int]] = {}

    def document(self) -> Value:
        found = [
            self._value(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        first, *others = [v for v in found if v.data is not None] or [Value(None, self._file, 1)]
        if others:
            raise others[0].error("A second document begins here; the file must hold one.")
        return first

    def _value(self, event: yaml.Event, depth: int) -> Value:
        assert isinstance(event, yaml.NodeEvent)
        assert event.start_mark
        here, before = Value(None, self._file, event.start_mark.line + 1), self._count
        if depth > MAX_DEPTH:
            raise here.error(f"Nested deeper than the limit of {MAX_DEPTH}.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"No anchor &{event.anchor} is defined before this line.")
            value, size = self._anchors[event.anchor]
        else:
            value, size = Value(self._data(event, here, depth), here.file, here.line), 1
        self._count += size
        if self._count > MAX_VALUES:
            raise here.error(f"The file holds more than the limit of {MAX_VALUES:,} values.")
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _data(
        self, event: yaml.NodeEvent, here: Value, depth: int
    ) -> "str | list[Value] | dict[str, Value] | None":
        if (tag := getattr(event, "tag", None)) not in (None, "tag:yaml.org,2002:str"):
            raise here.error(f"The tag {tag} is not supported. Quote text that starts with !.")
        if isinstance(event, yaml.ScalarEvent):
            is_null = event.implicit[0] and event.value.lower() in ("", "~", "null")
            return None if is_null else str(event.value)
        inner = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):  # type: ignore[assignment]
            inner.append(self._value(event, depth + 1))
        return inner if isinstance(event, yaml.SequenceEndEvent) else _pairs(inner)


def _pairs(inner: list[Value]) -> dict[str, Value]:
    own: dict[str, Value] = {}
    for key, value in zip(inner[::2], inner[1::2], strict=True):
        if (name := key.text()) in own:
            raise key.error(f"{name} is already given on line {own[name].line}.")
        own[name] = Value(value.data, key.file, key.line)
    merged = own.pop("<<").items() if "<<" in own else []
    return {k: v for each in reversed(merged) for k, v in each.mapping().items()} | own
