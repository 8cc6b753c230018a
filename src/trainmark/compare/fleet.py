"""The hosts and GPUs that stand out from comparable ones."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from trainmark.compare.comparison import Question, directed_metric, sample_in, setup_key
from trainmark.core.errors import RunError
from trainmark.core.result import Result
from trainmark.stats.estimates import ERROR_RATE, Estimate, Sample, Verdict, sign_of, worst

MIN_MEMBERS = 3
_MAD_TO_DEVIATION = 1.4826
_LEAST_NOISE = 0.01  # between processes, where no repeats show it

Standing = Literal["typical", "worse", "better", "too few", "error"]
_VERDICTS: dict[Standing, Verdict] = {
    "typical": "pass",
    "worse": "fail",
    "better": "fail",
    "too few": "inconclusive",
    "error": "error",
}


@dataclass(frozen=True)
class Member:
    host: str
    gpu: str | None
    runs: list[str]
    standing: Standing
    group: int | None = None  # members with one number are alike
    value: float | None = None
    unit: str | None = None
    median: float | None = None  # of its group
    change: float | None = None  # from that median
    error: str | None = None

    @property
    def stands_out(self) -> bool:
        return self.standing in ("worse", "better")


def fleet_verdict(members: Sequence[Member]) -> Verdict:
    return worst([_VERDICTS[member.standing] for member in members])


def compare_fleet(results: Sequence[Result], question: Question) -> list[Member]:
    groups: dict[Hashable, dict[tuple[str, str | None], list[Result]]] = defaultdict(dict)
    members = []
    for result in results:
        try:
            directed_metric(result, question.metric)
        except RunError as error:
            members.append(Member(*_place(result), [result.id], "error", error=str(error)))
        else:
            group = groups[setup_key(result, question)]
            group.setdefault(_place(result), []).append(result)
    alpha = ERROR_RATE / max(2 * sum(map(len, groups.values())), 1)
    for number, group in enumerate(groups.values(), 1):
        members += _judge_group(number, group, question, alpha)
    return members


def _place(result: Result) -> tuple[str, str | None]:
    """A container's own host name is new every time, so what SSH was given comes first."""
    spec, gpu = result.spec, result.machine.gpu
    local = "local" if spec.image else result.machine.hostname
    host = ",".join(spec.host) or local or result.labels.get("log") or "unknown"
    index = spec.device_index
    names = [None if index is None else f"device {index}", gpu.uuid if gpu else None]
    return host, " ".join(filter(None, names)) or None


def _judge_group(
    number: int, group: dict[tuple[str, str | None], list[Result]], question: Question, alpha: float
) -> Iterator[Member]:
    metric = next(iter(group.values()))[0].metrics[question.metric]
    samples = [sample_in(runs, question.metric, metric.unit) for runs in group.values()]
    median = statistics.median(sample.centre for sample in samples)
    gaps = [math.log(sample.centre / median) for sample in samples]
    limit = math.log1p(question.tolerance) + _margin(samples, gaps, alpha)
    for (place, runs), sample, gap in zip(group.items(), samples, gaps, strict=True):
        side: Standing = "better" if sign_of(metric.better) * gap > 0 else "worse"
        standing: Standing = side if abs(gap) > limit else "typical"
        yield Member(
            *place,
            runs=[run.id for run in runs],
            standing=standing if len(group) >= MIN_MEMBERS else "too few",
            group=number,
            value=sample.centre,
            unit=metric.unit,
            median=median,
            change=math.expm1(gap),
        )


def _margin(samples: Sequence[Sample], gaps: Sequence[float], alpha: float) -> float:
    """How far a sound member may lie from the median: by its group's spread, or its own noise."""
    noises = [
        math.sqrt(each.log_variance / each.count) if each.count > 1 else _LEAST_NOISE
        for each in samples
    ]
    spread = _MAD_TO_DEVIATION * statistics.median(map(abs, gaps))
    return Estimate(0, max(spread, statistics.median(noises)), math.inf).margin(alpha)
