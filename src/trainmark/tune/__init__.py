"""`trainmark tune`: search, then measure the winner again against the starting point."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Listener
from trainmark.core.result import Result
from trainmark.launchers.external import launcher_options
from trainmark.runner.cloud import sharing_instances
from trainmark.spec.command_line import command_for
from trainmark.spec.options import options_of
from trainmark.spec.train import TrainSpec
from trainmark.store import Store
from trainmark.tune.search import Search, Speedup, free_settings, speedup
from trainmark.tune.trials import Changes, Trial, Trials, title_of

_WEEK = 7 * 24 * 3600
_TRIAL_SHARE, _SHORTEST_TRIAL, _LONGEST_TRIAL = 0.01, 1.0, 10.0
_MAX_FINAL_PROCESSES = 4


@dataclass(frozen=True, kw_only=True)
class Tuned:
    command: str  # for the winner, or for the starting point if that is faster after all
    changes: Changes  # that the command makes to the starting point
    changes_work: list[str]
    speedup: Speedup | None  # of the search's winner, measured again
    is_complete: bool
    seconds: float
    notes: list[str]
    trials: list[Trial]
    result: Result

    def to_dict(self) -> dict[str, Any]:
        keys = ("changes", "status", "rate", "seconds", "error")
        trials = [{key: getattr(trial, key) for key in keys} for trial in self.trials]
        return vars(self) | {"trials": trials, "result": self.result.to_dict()}


def tune(options: Mapping[str, Any], budget: float, store: Store, listener: Listener) -> Tuned:
    """Whatever `options` gives stays fixed."""
    asked = TrainSpec.from_options(options)
    free = free_settings(asked, [key for key, value in options.items() if value is not None])
    _check(asked, budget, free)
    with sharing_instances(listener):
        trials = Trials(_with_time_limit(asked, budget), budget, listener)
        search = Search(trials, free)
        search.run()
        result, ratio = _measure_again(search, trials, store, options.get("repeats"))
        seconds = trials.spent
    is_faster = ratio is None or ratio["value"] > 1
    changes = (search.best if is_faster else search.start).changes
    work = [o.key for o in options_of(TrainSpec) if o.kind == "work" and o.key in changes]
    return Tuned(
        command=command_for("train", asked.to_record() | dict(changes)),
        changes=changes,
        changes_work=work,
        speedup=ratio,
        is_complete=search.is_complete,
        seconds=seconds,
        notes=list(_notes(search, trials, ratio, work)),
        trials=search.history,
        result=result,
    )


def _check(asked: TrainSpec, budget: float, free: list[str]) -> None:
    if not 0 < budget <= _WEEK:
        raise UsageError(f"--budget must be above 0 seconds and at most a week, not {budget:g}.")
    if not free:
        raise UsageError("Every setting that tune searches is already set. Use `trainmark run`.")
    if not asked.host and launcher_options(os.environ, "any:1"):
        raise UsageError("Each task would search by itself. Start tune once, with --devices.")


def _with_time_limit(asked: TrainSpec, budget: float) -> TrainSpec:
    if asked.steps or asked.max_time or asked.min_time is not None:
        return asked
    seconds = min(max(_TRIAL_SHARE * budget, _SHORTEST_TRIAL), _LONGEST_TRIAL)
    return dataclasses.replace(asked, max_time=seconds)


def _measure_again(
    search: Search, trials: Trials, store: Store, repeats: int | None
) -> tuple[Result, Speedup | None]:
    """The search favoured lucky processes, so none of them counts here."""
    start, best = search.start, search.best
    each = best.seconds if best is start else best.seconds + start.seconds
    count = repeats or max(1, min(int(trials.remaining / each), _MAX_FINAL_PROCESSES))
    if best is start:
        return trials.run_and_store(best.changes, count, store), None
    # The winner runs in the middle, so that a drift of the machine's speed cancels.
    starts = [trials.run(start.changes, None) for _ in range(count // 2)]
    result = trials.run_and_store(best.changes, count, store)
    if result.status != "ok":
        raise RunError(f"The winner, {title_of(best.changes)}, failed when rerun: {result.error}")
    starts += [trials.run(start.changes, None) for _ in range(count - count // 2)]
    if failed := next((trial for trial in starts if not trial.rate), None):
        raise RunError(f"The starting point failed when rerun: {failed.error}")
    rates = [process.throughput or 0 for process in result.repeats]
    return result, speedup([trial.rate or 0 for trial in starts], rates)


def _notes(search: Search, trials: Trials, ratio: Speedup | None, work: list[str]) -> Iterator[str]:
    if search.start.changes:
        yield f"The defaults did not fit, so it began at {title_of(search.start.changes)}."
    if ratio is None:
        yield "No trial was faster than the starting point."
    elif ratio["value"] <= 1:
        yield "The best trial was no faster when measured again, so the command is unchanged."
    elif ratio["low"] is None:
        yield "One run of each cannot show the run-to-run noise, so the speedup is unproven."
    elif ratio["low"] <= 1:
        yield "The speedup is within the run-to-run noise, so it is unproven."
    if work:
        names = " and the ".join(name.replace("_", " ") for name in work)
        yield f"This changes the {names}, so check that your model still converges."
    if trials.whole_because:
        yield f"Close calls ran as whole processes, since {trials.whole_because}."
    if not search.is_complete:
        yield "The time budget ran out before the search ended. A larger --budget tries more."
