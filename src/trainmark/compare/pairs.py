"""Two setups as fresh processes in randomised pairs, until the verdict is clear."""

import dataclasses
import random
import time
from collections.abc import Callable

from trainmark.compare.comparison import (
    Comparison,
    Question,
    compare_pairs,
    directed_metric,
    without_figures,
)
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Event
from trainmark.core.result import Result
from trainmark.results.comparable import SIDE_LABEL
from trainmark.runner import check_before_launch, run_spec
from trainmark.runner.cloud import sharing_instances
from trainmark.spec.base import Spec
from trainmark.stats.estimates import ERROR_RATE
from trainmark.store import Store

# The verdict is looked at only after these pairs, and at the end, which has what rate is left.
INTERIM_ANALYSES, MOST_PAIRS = (5, 8, 12, 20, 32, 50, 80, 128), 200
LOOK_RATE = ERROR_RATE / 10
LAST_RATE = ERROR_RATE - len(INTERIM_ANALYSES) * LOOK_RATE
INTERRUPTED = "It was interrupted."

Measure = Callable[[str, int], Result]  # one process of side a or b, for the pair of this index


def compare_setups(
    a: Spec,
    b: Spec,
    question: Question,
    budget: float,
    store: Store,
    tell: Callable[[str], None],
) -> Comparison:
    """`budget` is in seconds. A pair that would probably overrun it is not begun."""
    specs = {side: _trial(spec, side) for side, spec in (("a", a), ("b", b))}
    times, told = [time.monotonic()], set[str]()

    def show(event: Event) -> None:
        # Only while the first pair runs, which may wait for an instance, an image or a download.
        if event["event"] == "progress" and len(times) == 1 and event["text"] not in told:
            told.add(event["text"])
            tell(event["text"])

    def measure(side: str, pair: int) -> Result:
        try:
            (result,) = run_spec(specs[side], store, show)
            if result.status == "interrupted":
                raise KeyboardInterrupt
            metric = directed_metric(result, question.metric)
        except RunError as error:
            raise RunError(f"{side.upper()}: {error}") from None
        tell(f"Pair {pair + 1}, {side.upper()}: {metric.value:,.5g} {metric.unit}")
        return result

    def has_time(pairs: int) -> bool:
        times.append(time.monotonic())
        return 2 * times[-1] - times[-2] - times[0] <= budget

    with sharing_instances(show):
        return run_pairs(measure, question, has_time, random.Random())


def _trial(spec: Spec, side: str) -> Spec:
    if spec.is_sweep or spec.repeats != 1:
        raise UsageError("Each side must be one process of one run: no --repeats, and no sweep.")
    check_before_launch(spec)
    return dataclasses.replace(spec, label={**spec.label, SIDE_LABEL: side})


def run_pairs(
    measure: Measure, question: Question, goes_on: Callable[[int], bool], chance: random.Random
) -> Comparison:
    """`goes_on(pairs)` says whether another pair may follow those done."""
    runs: dict[str, list[Result]] = {"a": [], "b": []}
    a, b = runs.values()
    try:
        return _look(runs, measure, question, goes_on, chance)
    except RunError as error:
        return without_figures(a, b, question, "error", str(error))


def _look(
    runs: dict[str, list[Result]],
    measure: Measure,
    question: Question,
    goes_on: Callable[[int], bool],
    chance: random.Random,
) -> Comparison:
    a, b = runs.values()
    try:
        for pairs in range(1, MOST_PAIRS + 1):
            for side in chance.sample(list(runs), 2):
                runs[side].append(measure(side, pairs - 1))
            if pairs == 1 or pairs in INTERIM_ANALYSES:  # the first finds what cannot be compared
                found = compare_pairs(a, b, question, LOOK_RATE)
                if found.verdict != "inconclusive":
                    return found
            if not goes_on(pairs):
                break
    except KeyboardInterrupt:
        if not (pairs := min(len(a), len(b))):
            raise
        # Whoever stops it has seen the figures, so this is no planned look.
        found = compare_pairs(a[:pairs], b[:pairs], question, LAST_RATE)
        return dataclasses.replace(found, verdict="inconclusive", reason=INTERRUPTED)
    found = compare_pairs(a, b, question, LAST_RATE)
    end = "The budget is spent." if len(a) < MOST_PAIRS else f"{MOST_PAIRS} pairs are the most."
    is_open = found.verdict == "inconclusive"
    return dataclasses.replace(found, reason=f"{found.reason} {end}") if is_open else found
