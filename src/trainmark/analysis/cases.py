"""The evidence that one gate has about one run, before other gates are allowed for."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis.evidence import Estimate, Verdict, sign_of, verdict_of
from trainmark.analysis.gates import Judgement
from trainmark.core.result import Result

Pool = Sequence[Result]  # a run, and the further repeats that it earned

NO_ERROR = Estimate(0, 0, math.inf)
_FUTILE = "Further repeats cannot settle it: its reference is too noisy for this tolerance."


@dataclass(frozen=True)
class Case:
    """Without an estimate, the judgement is final."""

    judgement: Judgement
    estimate: Estimate | None = None  # of how far it is on the good side of the limit
    on_logs: bool = True
    firm: Estimate | None = NO_ERROR  # what error endless repeats would leave; None if all of it

    @property
    def chance_that_it_holds(self) -> float:
        return self.estimate.chance_of_at_least(0) if self.estimate else 1.0

    def repeats_help(self, rate: float) -> bool:
        """Whether they could decide it, even by moving the figure two of their deviations."""
        if not (self.firm and self.estimate):
            return bool(self.firm)
        movable = math.sqrt(max(self.estimate.error**2 - self.firm.error**2, 0))
        return abs(self.estimate.value) + 2 * movable > self.firm.reach(rate)

    def decide(self, pass_rate: float, fail_rate: float) -> Judgement:
        """The interval's ends are the two bounds that decide, each at its own error rate."""
        if not (estimate := self.estimate):
            return self.judgement
        least = estimate.value - estimate.reach(pass_rate)
        most = estimate.value + estimate.reach(fail_rate)
        limit, sign = self.judgement.limit or 0.0, sign_of(self.judgement.better)
        low, high = sorted(
            limit * math.exp(min(sign * end, 600)) if self.on_logs else limit + sign * end
            for end in (least, most)
        )
        found = concluded(dataclasses.replace(self.judgement, low=low, high=high), least, most)
        if found.verdict == "inconclusive" and not self.repeats_help(pass_rate):
            return dataclasses.replace(found, reason=f"{found.reason} {_FUTILE}")
        return found


def concluded(draft: Judgement, least: float, most: float) -> Judgement:
    verdict = verdict_of(least, most)
    good, bad = ("Not below", "Below") if draft.better == "higher" else ("Not above", "Above")
    start = {"pass": good, "fail": bad, "inconclusive": "The interval straddles"}[verdict]
    return dataclasses.replace(draft, verdict=verdict, reason=f"{start} {draft.reason}")


def closed(draft: Judgement, verdict: Verdict, reason: str) -> Case:
    return Case(dataclasses.replace(draft, verdict=verdict, reason=reason), firm=None)
