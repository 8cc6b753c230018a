"""What fresh processes say about a figure, and how sure that is."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trainmark.core.errors import UsageError
from trainmark.core.result import Result

Verdict = Literal["pass", "fail", "inconclusive", "error"]

TOLERANCE, ERROR_RATE = 0.03, 0.01
MIN_PROCESSES = 3  # that say anything about their spread


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """Nothing to judge is an error."""
    order: tuple[Verdict, ...] = ("error", "fail", "inconclusive", "pass")
    return min(verdicts, key=order.index, default="error")


def parse_share(text: str, name: str) -> float:
    """3% or 0.03. A bare 3 could mean either, and so could 0.5."""
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", text.strip(), re.ASCII):
        share = float(found[1]) / (100 if found[2] else 1)
        if share < (1 if found[2] else 0.5):
            return share
    raise UsageError(f"{name} takes a percentage below 100, such as 3%, not {text!r}.")


@dataclass(frozen=True)
class Sample:
    """A metric over fresh processes."""

    values: list[float]
    centre: float

    @property
    def count(self) -> int:
        return len(self.values)

    @property
    def log_variance(self) -> float:
        return variance([math.log(value) for value in self.values])


def variance(values: Sequence[float]) -> float:
    """0 for a single value, which has no degree of freedom to weigh it with."""
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1)


def sample_of(results: Sequence[Result], metric: str) -> Sample | None:
    """None unless every Result has the metric."""
    values: list[float] = []
    centres: list[float] = []
    for result in results:
        if (value := result.value(metric)) is None:
            return None
        own = _process_values(result, metric, value)
        values += own
        # A rate's own value is total work over total time, which no mean of rates is.
        centres += [value] * len(own) if result.metrics[metric].interval else own
    if len(set(centres)) == 1:
        return Sample(values, centres[0])
    mean = statistics.geometric_mean if min(centres) > 0 else statistics.fmean
    return Sample(values, mean(centres))


def positive_sample(results: Sequence[Result], metric: str, unit: str | None) -> Sample | None:
    """None unless it can be set in ratio to another in this unit."""
    sample = sample_of(results, metric)
    is_alike = sample and all(result.metrics[metric].unit == unit for result in results)
    return sample if sample and is_alike and min(sample.values) > 0 else None


def _process_values(result: Result, metric: str, value: float) -> list[float]:
    if len(result.repeats) < 2:
        return [value]
    name, factor = metric, 1.0
    if metric not in result.repeats[0] and result.metrics[metric].interval == "between_runs":
        name, factor = "throughput", value / (result.value("throughput") or value)  # a multiple
    own = [process.get(name) for process in result.repeats]
    return [value] if None in own else [each * factor for each in own if each is not None]


@dataclass(frozen=True)
class Estimate:
    """A figure whose error follows Student's t."""

    value: float
    error: float
    degrees: float

    def margin(self, alpha: float) -> float:
        """The distance from the value to its one-sided confidence bound."""
        from scipy.special import stdtrit  # late: slow to load, and many gates do without

        return -float(stdtrit(self.degrees, alpha)) * self.error if self.error else 0.0

    def widened(self, deviation: float) -> "Estimate":
        """With a further, known error. The degrees of freedom are Satterthwaite's."""
        error = math.hypot(self.error, deviation)
        degrees = self.degrees * (error / self.error) ** 4 if self.error else math.inf
        return Estimate(self.value, error, degrees)

    def detectable_gap(self, alpha: float, power: float) -> float:
        """How far past a limit the truth must be, to be detected with this probability."""
        from scipy.special import nctdtrinc

        if not self.error:
            return 0.0
        return (
            float(nctdtrinc(self.degrees, 1 - power, self.margin(alpha) / self.error)) * self.error
        )

    def p_value(self, limit: float) -> float:
        """The one-sided p-value of the claim that the truth is the limit or more."""
        if not self.error:
            return float(self.value >= limit)
        from scipy.special import stdtr

        return float(stdtr(self.degrees, (self.value - limit) / self.error))


def mean_of(values: Sequence[float]) -> Estimate:
    count = len(values)
    return Estimate(statistics.fmean(values), math.sqrt(variance(values) / count), count - 1)


def log_ratio(new: Sample, old: Sample) -> Estimate:
    """Of two sets of separate processes. One of them may be a single process."""
    few, many = sorted((new, old), key=lambda sample: sample.count)
    degrees: float = few.count + many.count - 2
    pooled = sum(each.log_variance * (each.count - 1) for each in (few, many)) / degrees
    own = few.log_variance / few.count, many.log_variance / many.count
    if few.log_variance > 4 * many.log_variance:  # too unlike to share their spread: Welch
        degrees = sum(own) ** 2 / (own[0] ** 2 / (few.count - 1) + own[1] ** 2 / (many.count - 1))
    error = math.sqrt(max(pooled * (1 / few.count + 1 / many.count), sum(own)))
    return Estimate(math.log(new.centre / old.centre), error, degrees)


def sign_of(better: str | None) -> int:
    return 1 if better == "higher" else -1


def log_floor(tolerance: float, better: str | None) -> float:
    """The log of the least that is allowed, on a scale where 1 is no change and more is better."""
    return math.log1p(-tolerance) if better == "higher" else -math.log1p(tolerance)


def verdict_of(least: float, most: float) -> Verdict:
    """From the bounds of how far a figure is on the good side of its limit."""
    return "pass" if least >= 0 else "fail" if most < 0 else "inconclusive"


def holm(p_values: Sequence[float], alphas: Sequence[float]) -> list[float]:
    """The error rate that each claim may use, so that all of them together keep to theirs."""
    order = sorted(range(len(p_values)), key=lambda index: p_values[index] / alphas[index])
    allowed, left, stopped = [0.0] * len(order), len(order), False
    for index in order:
        allowed[index] = alphas[index] / left
        stopped = stopped or p_values[index] >= allowed[index]
        left -= not stopped
    return allowed
