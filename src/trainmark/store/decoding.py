"""Results from JSON, checked, and quickly enough to read a whole store."""

import json
from typing import Annotated, Any, TypedDict

import msgspec

from trainmark.core.events import finite_or_null
from trainmark.core.result import Metric, Result, Status, require_known_schema


class _Spec(TypedDict, total=False):
    """As in `_Machine`, the keys that every reader takes apart."""

    command: Annotated[list[str], msgspec.Meta(min_length=1)]
    host: list[str]


class _Machine(TypedDict, total=False):
    gpu: dict[str, Any] | None
    gpus: list[dict[str, Any]]


class _Verdict(TypedDict, total=False):
    metric: str | None
    verdict: str


class _BriefSpec(_Spec, total=False):
    model: Any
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
    metrics: msgspec.Raw
    machine: _BriefMachine
    invocation: str | None = None
    suite: dict[str, Any] | None = None


class Decoding:
    def __init__(self) -> None:
        self._whole, self._brief = msgspec.json.Decoder(Result), msgspec.json.Decoder(_Brief)
        self._rate = msgspec.json.Decoder(_BriefMetrics)
        self._metrics = msgspec.json.Decoder(dict[str, Metric])

    def decode(self, content: bytes, brief: bool) -> Result:
        try:
            result = self._decode_brief(content) if brief else self._whole.decode(content)
        except msgspec.DecodeError:  # a newer schema, a BOM, or a file name's lone surrogate
            return self.check(json.loads(content))
        require_known_schema(result.schema_version)
        return result if brief else _well_shaped(result)

    def _decode_brief(self, content: bytes) -> Result:
        """With the throughput alone, or with every metric where another must stand in for it."""
        fields = msgspec.structs.asdict(self._brief.decode(content))
        only_rate = self._rate.decode(fields["metrics"])
        has_rate = "throughput" in only_rate and only_rate["throughput"].value
        fields["metrics"] = only_rate if has_rate else self._metrics.decode(fields["metrics"])
        return Result(**fields, requested={})

    def check(self, data: dict[str, Any]) -> Result:
        require_known_schema(data["schema_version"])
        # Python's reader takes NaN and Infinity, which would pass gates.
        return _well_shaped(msgspec.convert(finite_or_null(data), Result))

    def check_verdicts(self, data: Any) -> list[dict[str, Any]]:
        msgspec.convert(data, list[_Verdict])
        return [{"metric": None, "verdict": "error"} | each for each in data]


def _well_shaped(result: Result) -> Result:
    msgspec.convert(result.spec, _Spec)
    msgspec.convert(result.machine, _Machine)
    return result
