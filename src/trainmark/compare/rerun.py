"""`check --rerun`: more measurements for the gates that were inconclusive."""

import dataclasses
import json
import time
from collections.abc import Callable, Sequence

from trainmark.compare.comparison import Question
from trainmark.compare.pairs import compare_setups
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.core.secrets import HIDDEN
from trainmark.gates.commits import has_own_code
from trainmark.gates.judge import judge, record_verdicts
from trainmark.gates.model import Gate, Judgement, Outcome, Relative
from trainmark.results.comparable import conflicts, differences, listed, mismatches
from trainmark.runner import Runner
from trainmark.spec import make_spec, recorded_options
from trainmark.spec.base import Spec
from trainmark.spec.command_line import reproducing
from trainmark.stats.estimates import TOLERANCE
from trainmark.store import Store, read_result

# A store within the store, so that no history and no later `check` takes them for new runs.
RERUNS_FOLDER = ".reruns"


def rerun_inconclusive(
    outcome: Outcome,
    runs: Sequence[Result],
    gates: Sequence[Gate],
    budget: float,
    store: Store,
    warn: Callable[[str], None],
) -> Outcome:
    """Each inconclusive verdict gets an equal share of the seconds that are left."""
    by_id, judgements = {run.id: run for run in runs}, list(outcome.judgements)
    suspects = [at for at, each in enumerate(judgements) if each.verdict == "inconclusive"]
    deadline = time.monotonic() + budget
    for done, at in enumerate(suspects):
        first = judgements[at]
        pool = [by_id[name] for name in first.runs]
        # A run's judgements are in the order of its gates, whose names need not be unique.
        index = sum(each.runs[:1] == first.runs[:1] for each in judgements[:at])
        gate = [each for each in gates if not each.unmet(pool[0])][index]
        seconds = (deadline - time.monotonic()) / (len(suspects) - done)
        try:
            if seconds <= 0:
                raise RunError("The time budget ran out.")
            spec = _spec_of(pool[0])
            if good := _last_good_run(first, pool[0], store):
                found = _against_commit(first, gate, pool[0], spec, good, seconds, store, warn)
            else:
                shared = dataclasses.replace(gate, error_rate=gate.error_rate / len(suspects))
                found = _with_more_repeats(shared, pool, spec, seconds, store, warn)
        except (UsageError, RunError) as error:
            found = dataclasses.replace(first, reason=f"{first.reason} No rerun: {error}")
        judgements[at] = found
        record_verdicts(pool, [found], store, warn)
    return dataclasses.replace(outcome, judgements=judgements)


def _spec_of(run: Result) -> Spec:
    asked = run.requested
    if not reproducing(run):
        raise UsageError("No trainmark command made this run.")
    if HIDDEN in json.dumps(asked):
        raise UsageError("Some of its options are hidden, and were not stored.")
    if asked.get("ec2") or asked.get("checkpoint_dir"):
        raise UsageError("It would rent instances or write checkpoints.")
    if (asked.hosts_count or 1) > max(len(asked.host), 1):
        raise UsageError("Another launcher started its ranks.")
    keys = {each.key for each in recorded_options(run.benchmark)}
    keys -= {"repeats", "upload", "trace", "mlperf_log", "explain"}
    options = {key: value for key, value in asked.items() if key in keys}
    return make_spec(run.benchmark, options | {"commit": asked.get("commit") and run.source.commit})


def _last_good_run(judgement: Judgement, run: Result, store: Store) -> Result | None:
    """Only if the code is all that changed: both sides would have the same new framework."""
    name = judgement.reference_run
    if not (name and judgement.commit_range and has_own_code(run)) or run.spec.get("each_device"):
        return None
    good = read_result(store.path / name)
    if good.source.dirty is not False or run.source.dirty is not False:
        return None
    is_only_code = not any(each.section == "software" for each in differences(good, run))
    return good if is_only_code and good.spec.image == run.spec.image else None


def _against_commit(
    first: Judgement,
    gate: Gate,
    run: Result,
    spec: Spec,
    good: Result,
    seconds: float,
    store: Store,
    warn: Callable[[str], None],
) -> Judgement:
    assert isinstance(gate.rule, Relative)
    tolerance = TOLERANCE if gate.rule.tolerance is None else gate.rule.tolerance
    a, b = (dataclasses.replace(spec, commit=each.source.commit) for each in (good, run))
    reruns = Store(store.path / RERUNS_FOLDER)
    warn(f"Comparing the commit of run {run.id} (B) with {a.commit:.10} (A).")
    found = compare_setups(a, b, Question(gate.metric, tolerance), seconds, reruns, warn)
    if found.was_interrupted:
        raise KeyboardInterrupt
    ratio = found.ratio
    if found.verdict == "error" or not ratio.value:
        raise RunError(found.reason)
    # A script outside the repository, for one, is today's on both sides.
    old, new = (read_result(reruns.path / side.runs[0]) for side in (found.a, found.b))
    different = [each for each in conflicts(good, old) if each.section == "code"]
    if different := different or conflicts(run, new) or mismatches(run, new, gate.metric):
        raise RunError(f"The commits do not reproduce the stored runs: {listed(different)}.")
    # The comparison's ratios, as figures in the unit of the history's level.
    level, sign = first.reference or 1.0, 1 if first.better == "higher" else -1
    bounds = sorted(level * each**sign for each in (ratio.low, ratio.high) if each)
    return dataclasses.replace(
        first,
        verdict=found.verdict,
        reason=f"Rerun as B, in {found.pairs} pairs with {a.commit:.10} as A: {found.reason}",
        processes=found.b.processes,
        value=level * ratio.value**sign,
        low=bounds[0] if bounds else None,
        high=bounds[1] if bounds else None,
        limit=level * (1 - sign * tolerance),
    )


def _with_more_repeats(
    gate: Gate,
    pool: list[Result],
    spec: Spec,
    seconds: float,
    store: Store,
    warn: Callable[[str], None],
) -> Judgement:
    runner, deadline = Runner(spec, Store(store.path / RERUNS_FOLDER)), time.monotonic() + seconds
    seconds_each = pool[0].value("wall_time") or 1.0

    def again(run: Result, repeats: int) -> Result | None:
        nonlocal seconds_each
        started = time.monotonic()
        if (repeats := min(repeats, int((deadline - started) / seconds_each))) < 1:
            return None
        warn(f"Measuring run {run.id} again, with --repeats {repeats}.")
        more = runner.run_again(run, repeats)
        if more.status == "interrupted":
            raise KeyboardInterrupt
        seconds_each = (time.monotonic() - started) / repeats
        return more

    return judge(pool, [gate], store, warn, again).judgements[0]
