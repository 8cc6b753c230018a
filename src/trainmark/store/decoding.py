"""Results, events and verdicts from JSON, checked against their types. Damage is a ValueError."""

import contextlib
import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypedDict, TypeVar

import msgspec

from trainmark.core.events import EVENT_TYPES, Block, Event
from trainmark.core.result import (
    Machine,
    Metric,
    Options,
    Result,
    Status,
    SuiteInfo,
    require_known_schema,
)
from trainmark.core.serialization import Section, fields_of, from_json, to_json

T = TypeVar("T")


@functools.cache
def _schema(kind: Any) -> Any:
    """The type, with a Struct in place of each Section, which msgspec cannot build."""
    if own := fields_of(kind):
        if (
            isinstance(kind, type)
            and not issubclass(kind, Section)
            and all(_schema(f.type) == f.type for f in own)
        ):
            return kind
        fields: Any = [
            (f.name, _schema(f.type), *[None] * (f.default is not f.default_factory)) for f in own
        ]
        return msgspec.defstruct("Section", fields, kw_only=True, gc=False)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return typing.Union[tuple(map(_schema, arguments))]  # noqa: UP007
    return origin[tuple(map(_schema, arguments))] if origin in (list, dict) else kind


def checked(kind: type[T], data: Any) -> T:
    try:
        found = msgspec.convert(data, _schema(typing.cast(Any, kind)))
    except msgspec.ValidationError as error:
        raise ValueError(error) from None
    return found if isinstance(found, typing.get_origin(kind) or kind) else from_json(kind, data)


def parsed(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except msgspec.DecodeError:  # a BOM, a file name's lone surrogate, or NaN, which becomes null
        return to_json(json.loads(content))


def checked_result(data: Any) -> Result:
    if isinstance(data, dict) and isinstance(version := data.get("schema_version"), int):
        require_known_schema(version)
    return checked(Result, data)


def checked_event(line: bytes) -> Event | None:
    """None for a kind that this process does not know."""
    if line.startswith(b'{"event":"block",'):  # most lines, and twice as fast this way
        with contextlib.suppress(msgspec.DecodeError):
            return _BLOCK.decode(line)
    data = parsed(line)
    kind = EVENT_TYPES.get(checked(_Kind, data).event)
    return checked(kind, data) if kind else None


@dataclasses.dataclass
class _Kind:
    event: str


class _BriefOptions(TypedDict, total=False):
    command: list[str]
    host: list[str]
    model: str | None
    name: str | None
    format: str | None
    framework: str | None
    device: str | None
    precision: str | int | None
    batch_size: int | float | None
    preset: str | None
    sequence_length: int | None
    layers: int | None
    lora: int | None
    tensor_parallel: int
    activation_checkpointing: str


class _BriefMachine(TypedDict, total=False):
    hostname: str | None
    devices_chosen: int | None


class _BriefSuite(TypedDict):
    name: str
    key: str


class _Brief(msgspec.Struct):
    schema_version: int
    id: str
    started: str
    benchmark: str
    status: Status
    spec: _BriefOptions
    labels: dict[str, str]
    metrics: msgspec.Raw
    machine: _BriefMachine
    invocation: str | None = None
    suite: _BriefSuite | None = None


class _Rate(TypedDict, total=False):
    throughput: Metric


_BRIEF, _RATE = msgspec.json.Decoder(_Brief), msgspec.json.Decoder(_Rate)
_BLOCK = msgspec.json.Decoder(Block)
_METRICS = msgspec.json.Decoder(dict[str, Metric])
_BLANK = Result(id="", started="", benchmark="", status="ok", spec=Options(), requested=Options())


def brief_result(content: bytes) -> Result:
    """Only what a list of runs shows, which is read several times as fast."""
    try:
        brief = _BRIEF.decode(content)
        rate = _RATE.decode(brief.metrics).get("throughput")
        # Without a rate, another metric must stand in for it.
        metrics = {"throughput": rate} if rate and rate.value else _METRICS.decode(brief.metrics)
    except msgspec.DecodeError:
        return checked_result(parsed(content))
    require_known_schema(brief.schema_version)
    result = object.__new__(Result)  # building its empty sections would double the time
    vars(result).update(
        vars(_BLANK) | msgspec.structs.asdict(brief),
        metrics=metrics,
        spec=Options.of(brief.spec),
        machine=Machine.of(brief.machine),
        suite=brief.suite and SuiteInfo.of(brief.suite),
    )
    return result
