"""The Result of a run, and its JSON form."""

import dataclasses
import importlib
from dataclasses import dataclass, field
from typing import Any, Literal

from trainmark.core.events import finite_or_null

SCHEMA_VERSION = 1

Status = Literal["ok", "invalid", "incomplete", "failed", "out_of_memory", "timeout", "interrupted"]


@dataclass(frozen=True)
class Metric:
    """A figure. What is unknown is None, never 0."""

    value: int | float | None
    unit: str
    better: Literal["higher", "lower"] | None = None
    low: float | None = None
    high: float | None = None
    interval: Literal["within_run", "between_runs"] | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    schema_version: int = SCHEMA_VERSION
    id: str
    started: str
    invocation: str | None = None  # shared by the runs that one command stored
    suite: dict[str, Any] | None = None  # its `name`, and this run's `key` and `attempt` in it
    benchmark: str
    status: Status
    error: str | None = None  # why the status is not ok
    exit_status: int | None = None  # a watched program's; minus the signal, if one killed it
    spec: dict[str, Any]
    requested: dict[str, Any]
    labels: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    repeats: list[dict[str, Any]] = field(default_factory=list)  # each process's own values
    ranks: list[dict[str, Any]] = field(default_factory=list)  # each rank's place and step time
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)  # seconds in each
    monitors: dict[str, Any] = field(default_factory=dict)  # summaries of their series
    data: dict[str, Any] = field(default_factory=dict)  # what --data turned out to hold
    model: dict[str, Any] = field(default_factory=dict)  # its input shapes and its loss
    source: dict[str, Any] = field(default_factory=dict)  # the user's commit, and digests of code
    settings: dict[str, Any] = field(default_factory=dict)  # what trainmark changed
    machine: dict[str, Any] = field(default_factory=dict)
    software: dict[str, Any] = field(default_factory=dict)
    diagnosis: dict[str, Any] = field(default_factory=dict)  # where the time went, and doubts
    notes: list[str] = field(default_factory=list)

    def value(self, metric: str) -> float | None:
        """A metric's value, or None if the run has none."""
        return self.metrics[metric].value if metric in self.metrics else None

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = finite_or_null(dataclasses.asdict(self))
        return data

    def _repr_html_(self) -> str:
        """What a notebook shows. By an import string, since nothing here depends on reports."""
        return str(importlib.import_module("trainmark.report.notebook").table(self))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Result":
        require_known_schema(data["schema_version"])
        metrics = {name: Metric(**metric) for name, metric in data["metrics"].items()}
        return dataclasses.replace(cls(**data), metrics=metrics)


def require_known_schema(version: int) -> None:
    if version > SCHEMA_VERSION:
        raise ValueError(f"its schema, {version}, needs a newer trainmark")
