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
from trainmark.core.events import Event, Paused, Progress
from trainmark.core.result import Result
from trainmark.results.comparable import SIDE_LABEL
from trainmark.runner import check_before_launch, run_spec
from trainmark.runner.cloud import sharing_instances
from trainmark.spec.base import Spec
from trainmark.stats.estimates import ERROR_RATE
from trainmark.store import Store

# The verdict is tested only after these pairs, and at the end with the remaining alpha.
INTERIM_ANALYSES, MAX_PAIRS = (5, 8, 12, 20, 32, 50, 80, 128), 200
INTERIM_ALPHA = ERROR_RATE / 10
FINAL_ALPHA = ERROR_RATE - len(INTERIM_ANALYSES) * INTERIM_ALPHA

Measure = Callable[[str, int], Result]  # one process of side a or b, for the pair of this index


def compare_setups(
    a: Spec,
    b: Spec,
    question: Question,
    budget: float,
    store: Store,
    print_progress: Callable[[str], None],
) -> Comparison:
    """`budget` is in seconds, without pauses. No pair begins that would probably overrun it."""
    specs = {side: _trial(spec, side) for side, spec in (("a", a), ("b", b))}
    started, reported = time.monotonic(), set[str]()
    pair_ends = [0.0]  # in seconds since the start

    def listen(event: Event) -> None:
        nonlocal started
        if isinstance(event, Paused):
            started += event.seconds
        # Only while the first pair runs, which may wait for an instance, an image or a download.
        if isinstance(event, Progress) and len(pair_ends) == 1 and event.text not in reported:
            reported.add(event.text)
            print_progress(event.text)

    def measure(side: str, pair: int) -> Result:
        try:
            (result,) = run_spec(specs[side], store, listen)
            if result.status == "interrupted":
                raise KeyboardInterrupt
            metric = directed_metric(result, question.metric)
        except RunError as error:
            raise RunError(f"{side.upper()}: {error}") from None
        print_progress(f"Pair {pair + 1}, {side.upper()}: {metric.value:,.5g} {metric.unit}")
        return result

    def has_time(pairs: int) -> bool:
        pair_ends.append(time.monotonic() - started)
        return 2 * pair_ends[-1] - pair_ends[-2] <= budget

    with sharing_instances(listen):
        return run_pairs(measure, question, has_time, random.Random())


def _trial(spec: Spec, side: str) -> Spec:
    if spec.is_sweep or spec.repeats != 1:
        raise UsageError("Each side must be a single run, without --repeats or a sweep.")
    check_before_launch(spec)
    return dataclasses.replace(spec, label={**spec.label, SIDE_LABEL: side})


def run_pairs(
    measure: Measure, question: Question, may_continue: Callable[[int], bool], rng: random.Random
) -> Comparison:
    """`may_continue(pairs)` says whether another pair may follow those done."""
    runs: dict[str, list[Result]] = {"a": [], "b": []}
    a, b = runs.values()
    try:
        return _run_until_decided(runs, measure, question, may_continue, rng)
    except RunError as error:
        return without_figures(a, b, question, "error", str(error))


def _run_until_decided(
    runs: dict[str, list[Result]],
    measure: Measure,
    question: Question,
    may_continue: Callable[[int], bool],
    rng: random.Random,
) -> Comparison:
    a, b = runs.values()
    try:
        for pairs in range(1, MAX_PAIRS + 1):
            for side in rng.sample(list(runs), 2):
                runs[side].append(measure(side, pairs - 1))
            if pairs == 1 or pairs in INTERIM_ANALYSES:  # the first finds what cannot be compared
                found = compare_pairs(a, b, question, INTERIM_ALPHA)
                if found.verdict != "inconclusive":
                    return found
            if not may_continue(pairs):
                break
    except KeyboardInterrupt:
        if not (pairs := min(len(a), len(b))):
            raise
        # Whoever stops it has seen the figures, so this is no planned analysis.
        found = compare_pairs(a[:pairs], b[:pairs], question, FINAL_ALPHA)
        return dataclasses.replace(
            found,
            verdict="inconclusive",
            reason="The comparison was interrupted.",
            was_interrupted=True,
        )
    found = compare_pairs(a, b, question, FINAL_ALPHA)
    end = "The time budget ran out." if len(a) < MAX_PAIRS else f"{MAX_PAIRS} pairs is the limit."
    is_open = found.verdict == "inconclusive"
    return dataclasses.replace(found, reason=f"{found.reason} {end}") if is_open else found
