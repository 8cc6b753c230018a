"""The Result of a run, its sections, and its JSON form. What is unknown is None, never 0."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from trainmark.core.serialization import Section, from_json, to_json

SCHEMA_VERSION = 1

Status = Literal["ok", "invalid", "incomplete", "failed", "out_of_memory", "timeout", "interrupted"]
Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class Metric:
    value: int | float | None
    unit: str
    better: Direction | None = None
    low: float | None = None
    high: float | None = None
    interval: Literal["within_run", "between_runs"] | None = None


class Options(Section):
    """A run's options, by their keys. The Specs declare them; these are read of every Result."""

    model: str | None = None
    name: str | None = None  # of a `trainmark.monitor` block
    command: list[str] = field(default_factory=list)  # of a watched program
    format: str | None = None  # of a log
    framework: str | None = None
    device: str | None = None
    precision: str | int | None = None
    batch_size: int | float | None = None
    devices: int | str | None = None
    device_index: int | None = None
    hosts_count: int | None = None
    host: list[str] = field(default_factory=list)
    image: str | None = None


class GpuInfo(Section):
    name: str | None = None
    uuid: str | None = None
    memory: int | None = None
    compute_capability: int | None = None  # the major number


class HostInfo(Section):
    hostname: str | None = None
    cpu_model: str | None = None
    usable_cores: int | None = None
    memory: int | None = None
    gpus: list[GpuInfo] = field(default_factory=list)


class Machine(HostInfo):
    os: str | None = None
    cpu_count: int | None = None
    cpu_affinity: int | None = None
    cpu_quota: float | None = None
    memory_limit: int | None = None
    gpus_missing_because: str | None = None
    gpu: GpuInfo | None = None  # the one that was used
    devices_chosen: int | None = None  # how many --each-device goes through
    hosts: list[HostInfo | None] = field(default_factory=list)  # of a job on several
    instance_type: str | int | None = None


class Software(Section):
    trainmark: str | None = None
    commit: str | None = None  # trainmark's own
    python: str | None = None
    framework: str | None = None
    framework_version: str | None = None
    installed: dict[str, str | None] | None = None  # as `trainmark info` finds them
    environment: dict[str, str] = field(default_factory=dict)
    engine: str | None = None
    image_id: str | None = None
    image_digest: str | None = None


class Settings(Section):
    """What trainmark changed. Each framework adds keys of its own."""

    environment: dict[str, str] = field(default_factory=dict)
    gpu_clock_kinds: Any = None


class DataInfo(Section):
    """What --data turned out to hold."""

    format: str | None = None
    examples: int | None = None
    eval_examples: int | None = None
    channels: int | None = None
    bytes: int | None = None
    classes: int | None = None
    class_names: list[str] | None = None
    cache_resolution: int | None = None
    cache_bytes: int | None = None
    tokens: int | None = None  # the rest are of text, whose examples are sequences
    vocabulary: int | None = None
    digest: str | None = None  # of the split's files
    tokenizer: str | None = None
    tokenizer_digest: str | None = None


class ModelInfo(Section):
    architecture: str | None = None  # the class of an hf: model
    input_shapes: dict[str, list[int]] | None = None
    loss: str | None = None


class Source(Section):
    """The user's commit, and digests of their code and hidden values."""

    commit: str | None = None
    branch: str | None = None
    target_branch: str | None = None  # only in a pull or merge request
    pull_request: str | None = None
    default_branch: str | None = None
    dirty: bool | None = None
    directory: str | None = None
    model_file: str | None = None
    script: str | None = None
    packages: str | None = None  # what --with installed from paths and URLs
    env: dict[str, str | None] = field(default_factory=dict)
    hidden_arguments: str | None = None


class SuiteInfo(Section):
    name: str
    key: str  # of this run in the suite


class Repeat(Section):
    """One process. Its other keys are the names of metrics."""

    stop: str | None = None
    throughput: float | None = None


class RankInfo(Section):
    rank: int | None = None
    host: str | None = None
    cpu_model: str | None = None
    gpu: str | None = None  # its UUID
    gpu_name: str | None = None
    step_time: float | None = None
    compute_time: float | None = None  # less its waits for communication


class EvaluationInfo(Section):
    repeat: int = 0
    step: int | float | None = None
    epoch: float | None = None
    top_1: float | None = None
    top_5: float | None = None
    loss: float | None = None
    tokens: int | None = None
    examples: int | None = None
    seconds: float | None = None


class Statistics(Section):
    mean: float | None = None
    p95: float | None = None
    peak: float | None = None


class ChannelSummary(Statistics):
    unit: str = ""
    total: float | None = None
    missing_because: str | None = None
    phases: dict[str, Statistics] = field(default_factory=dict)


class MonitorSummary(Section):
    missing_because: str | None = None
    channels: dict[str, ChannelSummary] = field(default_factory=dict)


class Doubt(Section):
    kind: str
    text: str


class Peak(Section):
    """The measured rate that `mfu` or `bandwidth_share` is a share of."""

    value: float
    unit: str
    measured: str  # when


class Control(Section):
    """A short run of --explain. Without a throughput, `text` says why there was none."""

    name: str
    throughput: dict[str, Any] | None  # a Metric's JSON
    ratio: float | None
    text: str


class Operator(Section):
    name: str
    share: float
    seconds: float
    calls: float


class Diagnosis(Section):
    time: dict[str, float | None] = field(default_factory=dict)  # each part's share
    loader_cores: float | None = None
    peak: Peak | None = None
    advice: str | None = None
    doubts: list[Doubt] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    @property
    def findings(self) -> list[str]:
        """The texts that a Result's notes repeat."""
        return [*(doubt.text for doubt in self.doubts), *filter(None, [self.advice])]


@dataclass(frozen=True, kw_only=True)
class Result:
    # A front end sets it, so that a notebook shows a table and `core` needs no report.
    render_html: ClassVar[Callable[["Result"], str] | None] = None

    schema_version: int = SCHEMA_VERSION
    id: str
    started: str
    invocation: str | None = None  # shared by the runs that one command stored
    suite: SuiteInfo | None = None
    benchmark: str
    status: Status
    error: str | None = None  # why the status is not ok
    exit_status: int | None = None  # a watched program's; minus the signal, if one killed it
    spec: Options  # as it ran, with automatic choices resolved
    requested: Options
    labels: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)
    ranks: list[RankInfo] = field(default_factory=list)
    evaluations: list[EvaluationInfo] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)  # seconds in each
    monitors: dict[str, MonitorSummary] = field(default_factory=dict)
    data: DataInfo = field(default_factory=DataInfo)
    model: ModelInfo = field(default_factory=ModelInfo)
    source: Source = field(default_factory=Source)
    settings: Settings = field(default_factory=Settings)
    machine: Machine = field(default_factory=Machine)
    software: Software = field(default_factory=Software)
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Plain dicts may be given for the sections."""
        for each in dataclasses.fields(self):
            vars(self)[each.name] = from_json(each.type, vars(self)[each.name])  # type: ignore[arg-type]

    @property
    def failure_text(self) -> str:
        """For a run whose status is not `ok`."""
        end = "failed" if self.status == "failed" else f"did not succeed ({self.status})"
        return f"Run {self.id} {end}. {self.error or ''}".strip()

    def value(self, metric: str) -> float | None:
        """A metric's value, or None if the run has none."""
        return self.metrics[metric].value if metric in self.metrics else None

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = to_json(self)
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Result":
        require_known_schema(data["schema_version"])
        return cls(**data)

    def _repr_html_(self) -> str | None:
        return Result.render_html(self) if Result.render_html else None


def require_known_schema(version: int) -> None:
    if version > SCHEMA_VERSION:
        raise ValueError(f"its schema, {version}, needs a newer trainmark")
