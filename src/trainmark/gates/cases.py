"""From an estimate to a verdict, once the error rates of a whole check are known."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trainmark.gates.model import Judgement
from trainmark.stats.change_points import SMALLEST_CHANGE
from trainmark.stats.estimates import Estimate, Verdict, log_floor, sign_of, verdict_of

NO_ERROR = Estimate(0, 0, math.inf)
LARGE_SLOWDOWN = 0.2  # which a pass without a tolerance must rule out
# How often an unchanged run may be suspect: at one gate, and at any gate of a check.
_SUSPECT_RATE, _ANY_SUSPECT_RATE = 0.02, 0.08
_REPEATS_CANNOT_HELP = "More repeats would not help: the reference runs are too noisy."


class Alphas(NamedTuple):
    """The one-sided error rate of each claim."""

    passing: float
    failing: float
    suspect: float


def suspect_alpha(gates: int) -> float:
    return min(_SUSPECT_RATE, _ANY_SUSPECT_RATE / max(gates, 1))


class Onset(NamedTuple):
    """The runs on either side of the likeliest start of a slowdown."""

    last_good_run: str
    first_slow_run: str


@dataclass(frozen=True)
class Case:
    """One gate on one run, before its verdict. Without an estimate, the judgement is final."""

    judgement: Judgement
    estimate: Estimate | None = None  # of how far it is on the good side of the limit
    on_logs: bool = True
    irreducible: Estimate | None = NO_ERROR  # what more repeats cannot remove; None if all of it
    reasons: Mapping[Verdict, str] = field(default_factory=dict)
    details: str = ""  # which follow any reason
    onset: Onset | None = None
    may_fail: bool = True  # or else it is at worst inconclusive

    @property
    def p_value(self) -> float:
        return self.estimate.p_value(0) if self.estimate else 1.0

    def repeats_help(self, alpha: float) -> bool:
        """Whether they could decide it, even by moving the value two standard errors."""
        if not (self.irreducible and self.estimate):
            return bool(self.irreducible)
        movable = math.sqrt(max(self.estimate.error**2 - self.irreducible.error**2, 0))
        return self._distance(self.estimate, alpha) + 2 * movable > self.irreducible.margin(alpha)

    def _distance(self, estimate: Estimate, alpha: float) -> float:
        """From the limit that keeps it undecided."""
        return abs(estimate.value)

    def decide(self, alphas: Alphas) -> Judgement:
        """The interval's ends are the two bounds that decide, each at its own error rate."""
        if not self.estimate:
            return self.judgement
        ends = _bounds(self.estimate, alphas.passing, alphas.failing)
        verdict = verdict_of(*ends)
        if verdict == "fail" and not self.may_fail:
            verdict = "inconclusive"
        return self._judged(verdict, self.reasons[verdict], ends, alphas, verdict == "fail")

    def _judged(
        self,
        verdict: Verdict,
        reason: str,
        ends: tuple[float, float],
        alphas: Alphas,
        is_slow: bool,
    ) -> Judgement:
        found, sign = self.judgement, sign_of(self.judgement.better)
        origin = found.limit or found.reference or 0.0
        low, high = sorted(
            origin * math.exp(min(sign * end, 600)) if self.on_logs else origin + sign * end
            for end in ends
        )
        if is_slow and self.onset:
            first = self.onset.first_slow_run
            reason += " It is new in this run." if first in found.runs else f" Seen since {first}."
            found = dataclasses.replace(
                found, first_slow_run=first, last_good_run=self.onset.last_good_run
            )
        reason += self.details
        if verdict == "inconclusive" and not self.repeats_help(alphas.passing):
            reason += f" {_REPEATS_CANNOT_HELP}"
        return dataclasses.replace(found, verdict=verdict, reason=reason, low=low, high=high)


def _bounds(estimate: Estimate, lower_alpha: float, upper_alpha: float) -> tuple[float, float]:
    value = estimate.value
    return value - estimate.margin(lower_alpha), value + estimate.margin(upper_alpha)


class _Evidence(enum.IntEnum):
    NONE, SUSPECT, CERTAIN = range(3)


@dataclass(frozen=True, kw_only=True)
class SlowdownCase(Case):
    """A gate without a tolerance: is the run measurably worse than its reference?"""

    finding: str  # such as "2.0% slower than 20 earlier runs"
    worse: str  # slower, higher or lower
    tests: float = 1.0  # what its error rates are divided by, as one of several looks at the data
    shift: "SlowdownCase | None" = None  # the same question, of the latest runs together

    @property
    def p_value(self) -> float:
        return min(self._own_p_value, self.shift.p_value if self.shift else 1.0)

    @property
    def _own_p_value(self) -> float:
        """A metric without noise, such as a size, would otherwise fail for a byte."""
        is_large_enough = self.estimate and self.estimate.value <= -SMALLEST_CHANGE
        return min(super().p_value * self.tests, 1.0) if is_large_enough else 1.0

    @property
    def _floor(self) -> float:
        return log_floor(LARGE_SLOWDOWN, self.judgement.better)

    def _distance(self, estimate: Estimate, alpha: float) -> float:
        could_hide = estimate.value - estimate.margin(alpha) < self._floor
        return abs(estimate.value - self._floor if could_hide else estimate.value)

    def decide(self, alphas: Alphas) -> Judgement:
        assert self.estimate
        evidence = self._evidence(alphas)
        if self.shift and self.shift._evidence(alphas) > evidence:
            return self.shift.decide(alphas)
        ends = _bounds(self.estimate, alphas.passing / self.tests, alphas.failing / self.tests)
        if evidence == _Evidence.CERTAIN:
            return self._judged("fail", f"{self.finding}, beyond the noise.", ends, alphas, True)
        if evidence == _Evidence.SUSPECT:
            reason = f"{self.finding}, which is suspect but not certain."
            return self._judged("inconclusive", reason, ends, alphas, True)
        if ends[0] < self._floor:
            reason = f"{self.finding}, but too noisy to rule out {LARGE_SLOWDOWN:.0%} {self.worse}."
            return self._judged("inconclusive", reason, ends, alphas, False)
        most = abs(math.expm1(sign_of(self.judgement.better) * min(ends[0], 0)))
        size = f"more than {math.ceil(round(most * 1000, 6)) / 10:g}% " if most else ""
        reason = f"{self.finding}. This rules out that it is {size}{self.worse}."
        return dataclasses.replace(
            self._judged("pass", reason, ends, alphas, False), ruled_out=most
        )

    def _evidence(self, alphas: Alphas) -> _Evidence:
        if self._own_p_value < alphas.failing:
            return _Evidence.CERTAIN if self.may_fail else _Evidence.SUSPECT
        return _Evidence.SUSPECT if self._own_p_value < alphas.suspect else _Evidence.NONE
