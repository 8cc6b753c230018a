"""What the tf_cnn_benchmarks front end asks of a worker beyond training, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from trainmark.core.events import Event
from trainmark.spec.options import NOT_NEGATIVE, POSITIVE, option
from trainmark.spec.train import TrainSpec


@dataclass(frozen=True, kw_only=True)
class TfCnnSpec(TrainSpec):
    group: ClassVar[str] = "tf_cnn_benchmarks"

    loss: Literal["cross_entropy", "mean_output"] = option(
        "cross_entropy", "work", "A layer graph's loss.", hidden=True
    )
    examples: list[Any] | None = option(
        None, "work", "[images, labels] to read in order, as data.", parse=list, hidden=True
    )
    report_every: int | None = option(
        None,
        "setting",
        "Have each host report its steps, in detail for these.",
        POSITIVE,
        hidden=True,
    )
    steps_include_resumed: bool = option(
        False, "setting", "A checkpoint's steps count toward --steps.", hidden=True
    )
    server_hosts: int = option(
        0,
        "placement",
        "The last hosts have no workers: each is one server or, without servers, only waits.",
        NOT_NEGATIVE,
        hidden=True,
    )


@dataclass(frozen=True, kw_only=True)
class StepReport(Event):
    """One block of steps on one host or, for a controller, on the whole job."""

    kind, from_every_rank = "steps", True
    first: int  # 1 is the first timed step
    resumed_at: int
    times: list[float]
    seconds: float
    losses: list[float | None] | None = None
    step_hits: list[list[int]] | None = None  # each step's correct predictions: top-1 and top-5
    penalties: dict[str, float | None] = field(default_factory=dict)  # the L2 term, by step
