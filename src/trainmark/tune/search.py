"""The search: one setting at a time, for as long as a change gains and the budget lasts."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.tune.candidates import CLEAR_GAIN, LEAST_GAIN, alternatives
from trainmark.tune.trials import Changes, Trial, Trials

_PROCESSES_IN_AN_AMPLE_BUDGET = 16
_SLACK = 1.15  # on what a process is expected to take
_LONGEST_TRIAL = 4  # times the best's, unless it compiles


class Search:
    def __init__(self, trials: Trials, free: Sequence[str]) -> None:
        self._trials, self._free = trials, free
        self.history: list[Trial] = []
        self.is_complete = True  # the budget cut nothing short
        self.start = self.best = self._first_that_runs()
        ample = trials.remaining >= _PROCESSES_IN_AN_AMPLE_BUDGET * self.start.seconds
        self._final_processes = 2 if ample else 1  # of each side, to keep time for

    def run(self) -> None:
        before = None
        while self.best is not before:  # a change may make an earlier loser pay
            before = self.best
            for setting in self._free:
                while any(self._wins(changes) for changes in self._untried(setting)):
                    pass

    def _try(self, changes: Changes, limit: float, to_beat: float | None = None) -> Trial:
        self.history.append(self._trials.run(changes, limit, to_beat))
        return self.history[-1]

    def _first_that_runs(self) -> Trial:
        trial = self._try({}, self._trials.remaining)
        while trial.status == "out_of_memory" and "batch_size" in self._free:
            assert trial.result
            batch = trial.result.spec["batch_size"] or 1
            if batch == 1 or self._trials.remaining <= 0:
                break
            trial = self._try({"batch_size": batch // 2}, self._trials.remaining)
        if trial.status in ("ok", "timeout") and self._trials.remaining < trial.seconds:
            took = f"{'over ' * (trial.status == 'timeout')}{trial.seconds:.0f} s"
            needed = math.ceil(self._trials.spent + 7 * trial.seconds)
            raise UsageError(f"--budget is too short: one trial takes {took}. Try {needed}.")
        if trial.status != "ok":
            raise RunError(f"There is nothing to start from: {trial.status}: {trial.error}")
        return trial

    def _untried(self, setting: str) -> list[Changes]:
        assert self.best.result
        candidates = [self._with(setting, v) for v in alternatives(setting, self.best.result)]
        tried = [trial.changes for trial in self.history]
        return [changes for changes in candidates if changes not in tried]

    def _with(self, setting: str, value: Any) -> Changes:
        """A setting that is back where it began needs no flag."""
        first = self.history[0].result
        assert first
        changes = {**self.best.changes, setting: value}
        return {name: own for name, own in changes.items() if own != first.spec[name]}

    def _allowance(self) -> float:
        """The longest trial that leaves time for the final measurement, whoever wins."""
        count = self._final_processes * _SLACK
        left = self._trials.remaining - count * self.start.seconds
        return min(left / (1 + count), left - count * self.best.seconds)

    def _has_room(self) -> bool:
        return self._allowance() >= _SLACK * self.best.seconds

    def _rate(self, changes: Changes) -> float:
        own = [each for each in self.history if each.changes == changes and each.status == "ok"]
        return statistics.geometric_mean(each.rate or 0 for each in own)

    def _wins(self, changes: Changes) -> bool:
        if not self._has_room():
            self.is_complete = False
            return False
        best, allowance = self.best, self._allowance()
        compiles = changes.get("compile") or (best.result and best.result.spec["compile"])
        limit = allowance if compiles else min(allowance, _LONGEST_TRIAL * best.seconds)
        trial = self._try(changes, limit, self._rate(best.changes))
        self.is_complete &= not (trial.status == "timeout" and limit == allowance)
        if trial.status != "ok":
            return False
        if LEAST_GAIN <= self._rate(changes) / self._rate(best.changes) < CLEAR_GAIN:
            for again in (trial, best):
                if self._allowance() >= _SLACK * max(trial.seconds, best.seconds):
                    self._try(again.changes, self._allowance())
        if self._rate(changes) >= LEAST_GAIN * self._rate(best.changes):
            self.best = trial
        return self.best is trial
