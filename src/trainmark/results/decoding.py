"""Results from JSON, checked, and quickly enough to read a whole store."""

import json
from typing import Any, TypedDict

import msgspec

from trainmark.core.result import Metric, Result, Status, require_known_schema


class _BriefSpec(TypedDict, total=False):
    model: Any
    command: Any
    name: Any
    format: Any
    framework: Any
    device: Any
    precision: Any
    batch_size: Any


class _BriefMetrics(TypedDict, total=False):
    throughput: Metric


class _BriefMachine(TypedDict, total=False):
    hostname: Any
    devices_chosen: Any


class _Brief(msgspec.Struct):
    schema_version: int
    id: str
    started: str
    benchmark: str
    status: Status
    spec: _BriefSpec
    labels: dict[str, str]
    metrics: _BriefMetrics
    machine: _BriefMachine
    invocation: str | None = None
    suite: dict[str, Any] | None = None


class Decoding:
    def __init__(self) -> None:
        self._whole, self._brief = msgspec.json.Decoder(Result), msgspec.json.Decoder(_Brief)

    def decode(self, content: bytes, brief: bool) -> Result:
        try:
            if brief:
                result = Result(**msgspec.structs.asdict(self._brief.decode(content)), requested={})
            else:
                result = self._whole.decode(content)
        except msgspec.DecodeError:  # a newer schema, or a file name's lone surrogate
            return self.check(json.loads(content))
        require_known_schema(result.schema_version)
        return result

    def check(self, data: dict[str, Any]) -> Result:
        require_known_schema(data["schema_version"])
        return msgspec.convert(data, Result)
