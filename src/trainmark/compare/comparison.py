"""How B stands to A: from stored runs, or from pairs of fresh processes."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Metric, Result
from trainmark.results.comparable import (
    Difference,
    comparison_key,
    contents_key,
    differences,
    length_key,
    listed,
    mismatches,
    other_setup,
)
from trainmark.stats.estimates import (
    ERROR_RATE,
    MIN_PROCESSES,
    TOLERANCE,
    Estimate,
    Sample,
    Verdict,
    log_floor,
    log_ratio,
    mean_of,
    positive_sample,
    sign_of,
    verdict_of,
)

LARGE_SLOWDOWN = 0.1
POWER = 0.8  # a change counts as detectable if it is found this often


@dataclass(frozen=True)
class Question:
    metric: str = "throughput"
    tolerance: float = TOLERANCE
    may_differ: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ratio:
    """B's speed over A's. Above 1 is better, whichever way the metric runs."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Side:
    runs: list[str]
    processes: int
    value: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    verdict: Verdict
    reason: str
    ratio: Ratio = Ratio()
    interval: Literal["within_run", "between_runs"] | None = None
    significant: bool | None = None  # whether B differs from A at all, by however little
    smallest_detectable: float | None = None  # the least slowdown that would probably have failed
    metric: str
    unit: str | None = None
    tolerance: float
    pairs: int | None = None
    pairs_by_turns: int | None = None  # the others ran as whole processes
    whole_processes_because: str | None = None
    a: Side
    b: Side
    differences: list[Difference] = field(default_factory=list)
    limit: float | None = None  # the lowest ratio that passes; not in the JSON
    was_interrupted: bool = False  # not in the JSON

    @property
    def may_be_much_worse(self) -> bool:
        return (self.ratio.low or self.ratio.value or 0) < 1 - LARGE_SLOWDOWN

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self) | {"differences": [d._asdict() for d in self.differences]}
        del data["limit"], data["was_interrupted"]
        return data


def directed_metric(result: Result, name: str) -> Metric:
    """Refuses a metric that has no ratio: one without a direction, or not above 0."""
    if result.status != "ok":
        raise RunError(result.failure_text)
    usable = [key for key, each in result.metrics.items() if each.better and (each.value or 0) > 0]
    if name not in usable:
        choices = ", ".join(usable) or "nothing"
        raise RunError(f"Run {result.id} has no {name} to compare. --metric can be: {choices}.")
    return result.metrics[name]


def sample_in(results: Sequence[Result], name: str, unit: str) -> Sample:
    for result in results:
        if (own := directed_metric(result, name).unit) != unit:
            raise UsageError(f"{name} is in {unit} for one run, but in {own} for {result.id}.")
    if not (sample := positive_sample(results, name, unit)):
        raise RunError(f"A process of run {results[0].id} has no {name} above 0.")
    return sample


def compare_stored(a: Sequence[Result], b: Sequence[Result], question: Question) -> Comparison:
    """Each side is one run, or several of one setup."""
    metric = directed_metric(a[0], question.metric)
    old, new = (sample_in(side, question.metric, metric.unit) for side in (a, b))
    _require_comparable(a, b, question)
    draft, sign = _draft(a, b, old, new, question), sign_of(metric.better)
    if old.count + new.count > MIN_PROCESSES:
        change = log_ratio(new, old)
        gain = dataclasses.replace(change, value=sign * change.value)
        return _judged(draft, gain, metric.better, ERROR_RATE)
    value = (new.centre / old.centre) ** sign
    reason = (
        f"{'Two single runs' if old.count == new.count else 'So few processes'} cannot show the "
        "noise between processes, so no significance is claimed. Measure with --repeats 5, or "
        "use `trainmark compare --a ... --b ...`."
    )
    if value < 1 - LARGE_SLOWDOWN:
        reason = f"B measured {1 - value:.0%} worse than A. {reason}"
    margins = [_own_margin(run.metrics[question.metric]) for run in (*a, *b)]
    if old.count != new.count or not all(margins):
        return dataclasses.replace(draft, reason=reason, ratio=Ratio(value))
    factor = math.exp(math.hypot(*margins))
    ratio = Ratio(value, value / factor, value * factor)
    return dataclasses.replace(draft, reason=reason, ratio=ratio, interval="within_run")


def compare_pairs(
    a: Sequence[Result], b: Sequence[Result], question: Question, error_rate: float
) -> Comparison:
    """The runs at one index ran one after the other, so what drifts slowly cancels."""
    metric = directed_metric(a[0], question.metric)
    old, new = (sample_in(side, question.metric, metric.unit) for side in (a, b))
    for name, side in (("A", a), ("B", b)):
        if changed := _variety(side, question):
            raise RunError(f"{name} changed its setup between runs ({listed(changed)}).")
    sign, pairs = sign_of(metric.better), zip(old.values, new.values, strict=True)
    gain = mean_of([sign * math.log(after / before) for before, after in pairs])
    draft = dataclasses.replace(_draft(a, b, old, new, question), pairs=len(a))
    if len(a) >= MIN_PROCESSES:
        return _judged(draft, gain, metric.better, error_rate)
    reason = f"{len(a)} pair(s) cannot show the noise between processes."
    return dataclasses.replace(draft, reason=reason, ratio=Ratio(math.exp(gain.value)))


def without_figures(
    a: Sequence[Result], b: Sequence[Result], question: Question, verdict: Verdict, reason: str
) -> Comparison:
    old, new = (Side([run.id for run in side], len(side), None) for side in (a, b))
    metric, tolerance = question.metric, question.tolerance
    return Comparison(
        verdict=verdict, reason=reason, metric=metric, tolerance=tolerance, a=old, b=new
    )


def _own_margin(metric: Metric) -> float:
    return math.log(metric.high / metric.low) / 2 if metric.low and metric.high else 0.0


def setup_key(run: Result, question: Question) -> Hashable:
    names = question.may_differ
    length = length_key(run, question.metric, names)
    return comparison_key(run, names), contents_key(run, names), length


def _variety(runs: Sequence[Result], question: Question) -> list[Difference]:
    """What differs between two runs of different setups, if there are such."""
    lengths = (mismatches(runs[0], run, question.metric, question.may_differ) for run in runs)
    return other_setup(runs, question.may_differ) or next(filter(None, lengths), [])


def _require_comparable(a: Sequence[Result], b: Sequence[Result], question: Question) -> None:
    for name, side in (("A", a), ("B", b)):
        if found := _variety(side, question):
            raise UsageError(
                f"{name} names runs of several setups ({listed(found)}). Select only one."
            )
    names = question.may_differ
    if different := mismatches(a[0], b[0], question.metric, names):
        flag = ",".join([*names, *(each.name for each in different)])
        raise UsageError(
            f"The runs differ in their work or hardware ({listed(different, 8)}). "
            f"To compare them even so, give --may-differ {flag}."
        )


def _draft(
    a: Sequence[Result], b: Sequence[Result], old: Sample, new: Sample, question: Question
) -> Comparison:
    blank = without_figures(a, b, question, "inconclusive", "")
    return dataclasses.replace(
        blank,
        limit=math.exp(log_floor(question.tolerance, a[0].metrics[question.metric].better)),
        unit=a[0].metrics[question.metric].unit,
        a=Side(blank.a.runs, old.count, old.centre),
        b=Side(blank.b.runs, new.count, new.centre),
        differences=differences(a[-1], b[-1]),
    )


def _judged(draft: Comparison, gain: Estimate, better: str | None, alpha: float) -> Comparison:
    floor, margin = log_floor(draft.tolerance, better), gain.margin(alpha)
    low, high = gain.value - margin, gain.value + margin
    verdict, tolerance = verdict_of(low - floor, high - floor), f"{draft.tolerance * 100:g}%"
    reasons = {
        "pass": "B is better than A." if low > 0 else f"B is within {tolerance} of A, or better.",
        "fail": f"B is worse than A by more than {tolerance}.",
        "inconclusive": f"Too noisy to tell whether B is more than {tolerance} worse than A.",
    }
    detectable = sign_of(better) * (floor - gain.detectable_gap(alpha, POWER))
    return dataclasses.replace(
        draft,
        verdict=verdict,
        reason=reasons[verdict],
        ratio=Ratio(*(math.exp(min(each, 600)) for each in (gain.value, low, high))),
        interval="between_runs",
        significant=low > 0 or high < 0,
        smallest_detectable=abs(math.expm1(min(detectable, 600))),
    )
