"""Two setups as fresh processes in randomised pairs, until the verdict is clear."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainmark.compare.comparison import (
    Comparison,
    Question,
    compare_pairs,
    directed_metric,
    without_figures,
)
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Event, Listener, Paused, Progress
from trainmark.core.result import Result
from trainmark.results.comparable import SIDE_LABEL
from trainmark.runner import check_before_launch, run_spec
from trainmark.runner.cloud import sharing_instances
from trainmark.runner.turns import NoTurnsError, paired_rate, run_pair
from trainmark.spec.base import Spec
from trainmark.stats.estimates import ERROR_RATE
from trainmark.store import Store

# The verdict is tested only after these pairs, and at the end with the remaining alpha.
INTERIM_ANALYSES, MAX_PAIRS = (5, 8, 12, 20, 32, 50, 80, 128), 200
INTERIM_ALPHA = ERROR_RATE / 10
FINAL_ALPHA = ERROR_RATE - len(INTERIM_ANALYSES) * INTERIM_ALPHA
OUT_OF_TIME = "The time budget ran out."

# Any other covers a whole process, or depends on how many steps it took.
_METRICS_BY_TURNS = ("throughput", "step_time_", "mfu", "algorithm_bandwidth", "bus_bandwidth")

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

    pairs = _Pairs(specs, question.metric, store, listen, print_progress)

    def has_time(_: int) -> bool:
        pair_ends.append(time.monotonic() - started)
        return 2 * pair_ends[-1] - pair_ends[-2] <= budget

    with sharing_instances(listen):
        found = run_pairs(pairs.measure, question, has_time, random.Random())
    return dataclasses.replace(
        found, pairs_by_turns=pairs.by_turns, whole_processes_because=pairs.whole_because
    )


@dataclass
class _Pairs:
    """Runs both sides by turns when the first is asked for, until that proves impossible."""

    specs: dict[str, Spec]
    metric: str
    store: Store
    listener: Listener
    print_progress: Callable[[str], None]
    by_turns: int = 0
    whole_because: str | None = None
    _ready: dict[str, Result] = field(default_factory=dict)

    def measure(self, side: str, pair: int) -> Result:
        if not (self._ready or self.whole_because):
            try:
                self._take_turns(side, pair)
            except NoTurnsError as error:
                self.whole_because = str(error)
                self.print_progress(f"Running whole processes, since {error}.")
        if not self._ready:
            with _naming(side):
                (result,) = run_spec(self.specs[side], self.store, self.listener)
            self._accept(side, pair, result)
        return self._ready.pop(side)

    def _take_turns(self, first: str, pair: int) -> None:
        if not self.metric.startswith(_METRICS_BY_TURNS):
            raise NoTurnsError(f"turns would change {self.metric}")
        (second,) = self.specs.keys() - {first}
        results = run_pair(self.specs[first], self.specs[second], self.store, self.listener)
        for side, result in zip((first, second), results, strict=True):
            if result:
                self._accept(side, pair, result)
        self.by_turns += 1

    def _accept(self, side: str, pair: int, result: Result) -> None:
        if result.status == "interrupted":
            raise KeyboardInterrupt
        with _naming(side):
            if result.status != "ok" and (output := self.store.end_of_output(result.id)):
                raise RunError(f"{result.failure_text} Its output ended with:\n{output}")
            metric = directed_metric(result, self.metric)
        which = ""
        if self.metric == "throughput" and paired_rate(result) is not metric:
            metric, which = paired_rate(result), " in its undisturbed turns"
            result = dataclasses.replace(result, metrics=result.metrics | {self.metric: metric})
        figure = f"{metric.value:,.5g} {metric.unit}{which}"
        self.print_progress(f"Pair {pair + 1}, {side.upper()}: {figure}")
        self._ready[side] = result


@contextlib.contextmanager
def _naming(side: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise RunError(f"{side.upper()}: {error}") from None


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
    end = OUT_OF_TIME if len(a) < MAX_PAIRS else f"{MAX_PAIRS} pairs is the limit."
    is_open = found.verdict == "inconclusive"
    return dataclasses.replace(found, reason=f"{found.reason} {end}") if is_open else found
