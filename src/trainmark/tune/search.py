"""The search: one setting at a time, for as long as a change gains and the budget lasts."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypedDict

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.diagnosis.advice import cores_of_a_process, host_memory, loads_image_files
from trainmark.frameworks import FRAMEWORKS
from trainmark.spec.train import BATCH_SIZES, TrainSpec
from trainmark.timing.intervals import t_95
from trainmark.tune import language
from trainmark.tune.trials import Changes, Trial, Trials

MIN_GAIN = 1.03  # less is not worth a flag
CLEAR_GAIN = 1.15  # less may be one process's luck, so both sides run again
_MAX_MEMORY_SHARE = 0.8

_PROCESSES_IN_AN_AMPLE_BUDGET = 16
_SLACK = 1.15  # on what a process is expected to take
_LONGEST_TRIAL = 4  # times the best's, unless it compiles


def _precisions(best: Result) -> list[Any]:
    """Narrower ones. Most CPUs only emulate fp16, a hundred times more slowly."""
    spec = best.spec
    offered = FRAMEWORKS[str(spec.framework)].precisions[str(spec.device)]
    narrower = offered[offered.index(str(spec.precision)) + 1 :]
    narrower = tuple(each for each in narrower if each != "fp8" or language.can_use_fp8(best))
    return [each for each in narrower if spec.device == "gpu" or each != "fp16"]


def _batch_sizes(best: Result) -> list[Any]:
    batch = int(best.spec.batch_size or 1)
    # A GPU that is full refuses at once, but a full host swaps or kills other programs.
    room = _MAX_MEMORY_SHARE * (host_memory(best) or 0)
    fits = best.spec.device == "gpu" or 2 * (best.value("peak_memory") or 0) < room
    return _doubled_and_halved(batch, int(BATCH_SIZES.at_most or 0) if fits else batch)


def _layouts(best: Result) -> list[Any]:
    has_choice = best.spec.framework == "torch" and best.spec["image_size"]
    return ["channels_last", "channels_first"] if has_choice else []


def _threads(best: Result) -> list[Any]:
    on_cpu = best.spec.device == "cpu"
    return _doubled_and_halved(best.spec["threads"], cores_of_a_process(best)) if on_cpu else []


def _loader_threads(best: Result) -> list[Any]:
    if not loads_image_files(best):
        return []
    return _doubled_and_halved(best.spec["loader_threads"], 2 * cores_of_a_process(best))


def _compilation(best: Result) -> list[Any]:
    """JAX is never faster without, and MXNet has no choice."""
    return [True, False] if best.spec.framework in ("torch", "tensorflow") else []


def _doubled_and_halved(value: int, most: int) -> list[int]:
    return [min(2 * value, max(value, most)), max(1, value // 2)]


# In the order of the search. Compiling comes last, since it makes every later trial slow.
SETTINGS: dict[str, Callable[[Result], list[Any]]] = {
    "precision": _precisions,
    "batch_size": _batch_sizes,
    "activation_checkpointing": language.less_recomputation,
    "strategy": language.strategies,
    "tensor_parallel": language.tensor_parallel_sizes,
    "threads": _threads,
    "loader_threads": _loader_threads,
    "layout": _layouts,
    "compile": _compilation,
}


def free_settings(asked: TrainSpec, given: Collection[str] = ()) -> list[str]:
    """Those that the user left open. Only `given` tells that of one with a plain default."""
    names_threads = asked.env.keys() & FRAMEWORKS[asked.framework].thread_variables
    for_blocks = set(language.BLOCK_SETTINGS if language.may_have_blocks(asked) else ())
    for_blocks -= {*given, "tensor_parallel"} if asked.batch_size else {*given}
    free = [n for n in SETTINGS if getattr(asked, n) in (None, "auto") or n in for_blocks]
    return [name for name in free if not (name == "threads" and names_threads)]


def alternatives(setting: str, best: Result) -> list[Any]:
    return [value for value in SETTINGS[setting](best) if value != best.spec[setting]]


class Speedup(TypedDict):
    value: float
    low: float | None
    high: float | None


def speedup(start: Sequence[float], winner: Sequence[float]) -> Speedup:
    """From as many processes a side: the ratio of their rates, and Student's 95% interval."""
    logs = [[math.log(rate) for rate in side] for side in (start, winner)]
    ratio = math.exp(statistics.fmean(logs[1]) - statistics.fmean(logs[0]))
    if len(start) < 2:
        return {"value": ratio, "low": None, "high": None}
    error = math.sqrt(sum(map(statistics.variance, logs)) / len(start))
    factor = math.exp(t_95(2 * len(start) - 2) * error)
    return {"value": ratio, "low": ratio / factor, "high": ratio * factor}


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
        while trial.status == "out_of_memory" and self._trials.remaining > 0:
            assert trial.result
            batch = int(trial.result.spec.batch_size or 1)
            smaller = next(language.to_save_memory(trial.result, self._free), None)
            if batch > 1 and "batch_size" in self._free:
                smaller = {"batch_size": batch // 2}
            if not smaller:
                break
            again = self._try({**trial.changes, **smaller}, self._trials.remaining)
            if again.status == "refused":  # so the lack of memory is the cause to report
                break
            trial = again
        if trial.status in ("ok", "timeout") and self._trials.remaining < trial.seconds:
            took = f"{'over ' if trial.status == 'timeout' else ''}{trial.seconds:.0f} s"
            needed = math.ceil(self._trials.spent + 7 * trial.seconds)
            raise UsageError(f"--budget is too short: one trial takes {took}. Try {needed}.")
        if trial.status != "ok":
            raise RunError(f"The first trial did not succeed ({trial.status}): {trial.error}")
        return trial

    def _untried(self, setting: str) -> list[Changes]:
        best = self.best.result
        assert best
        moves = [language.change_of(setting, v, best) for v in alternatives(setting, best)]
        if setting == "batch_size":
            moves += language.to_fit_larger_batch(self.best, self.history, self._free)
        candidates = map(self._with, moves)
        tried = [trial.changes for trial in self.history]
        return [changes for changes in candidates if changes not in tried]

    def _with(self, move: Changes) -> Changes:
        """A setting that is back where it began needs no flag."""
        first = self.history[0].result
        assert first
        changes = {**self.best.changes, **move}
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
        gain = self._rate(changes) / self._rate(best.changes)
        if MIN_GAIN <= gain < CLEAR_GAIN:
            gain = self._gain_when_rerun(trial, best)
        if gain >= MIN_GAIN:
            self.best = trial
        return self.best is trial

    def _gain_when_rerun(self, trial: Trial, best: Trial) -> float:
        """A pair by turns decides alone: it is far less noisy than the trials before it."""
        each = _SLACK * max(trial.seconds, best.seconds)
        if (limit := self._allowance() / 2) >= each:
            self.history += (pair := self._trials.run_by_turns(trial.changes, best.changes, limit))
            if len(rates := [side.rate for side in pair if side.rate]) == 2:
                return rates[0] / rates[1]
        for again in (trial, best):
            if self._allowance() >= each:
                self._try(again.changes, self._allowance())
        return self._rate(trial.changes) / self._rate(best.changes)
