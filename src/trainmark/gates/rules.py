"""A run against a limit, a baseline or its history."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmark.core.result import Result
from trainmark.gates.cases import Case, Onset, SlowdownCase
from trainmark.gates.commits import with_commits
from trainmark.gates.history import History
from trainmark.gates.model import Gate, Judgement, Limit, Pool, Relative, in_range, version_that_ran
from trainmark.results.comparable import (
    CONTENTS,
    Difference,
    comparison_key,
    conflicts,
    contents_key,
    differences,
    length_key,
    listed,
    mismatches,
    other_setup,
    own_choices,
)
from trainmark.stats.change_points import (
    MIN_RUNS,
    SHIFT_SHARE,
    Prediction,
    date_slowdown,
    find_shift,
    predict,
    recurring_dips,
    would_have_failed,
)
from trainmark.stats.estimates import (
    MIN_PROCESSES,
    TOLERANCE,
    Estimate,
    Sample,
    Verdict,
    log_floor,
    log_ratio,
    mean_of,
    positive_sample,
    sample_of,
    sign_of,
    verdict_of,
)

# A baseline cannot show how days differ. Without a tolerance to cover that, each is given 1%.
_BETWEEN_DAYS = math.hypot(0.01, 0.01)

_Known = list[tuple[Result, Sample]]


def _final_case(draft: Judgement, verdict: Verdict, reason: str) -> Case:
    return Case(dataclasses.replace(draft, verdict=verdict, reason=reason), irreducible=None)


def blank_judgement(gate: str, metric: str | None, pool: Pool) -> Judgement:
    """An error, with its cause if the run did not end well."""
    bad = next((result for result in pool if result.status != "ok"), None)
    return Judgement(
        gate=gate,
        metric=metric,
        verdict="error",
        reason=f"The run's status is {bad.status}. {bad.error or ''}".strip() if bad else "",
        runs=tuple(result.id for result in pool),
        subject=_subject(pool[0]),
    )


def _subject(result: Result) -> str:
    spec = result.spec
    parts: list[object] = [spec.model or spec.name or result.benchmark]
    parts += [spec.framework, spec.device, spec.precision, spec.image]
    parts += [spec.batch_size and f"batch {spec.batch_size}", *spec.host]
    return ", ".join(map(str, filter(None, parts)))


def make_case(gate: Gate, pool: Pool, history: History) -> Case:
    draft = blank_judgement(gate.name, gate.metric, pool)
    if draft.reason:
        return _final_case(draft, "error", draft.reason)
    for more in pool[1:]:
        if different := mismatches(pool[0], more, gate.metric) or conflicts(pool[0], more):
            return _final_case(
                draft, "error", f"The rerun differs from the first run in {listed(different)}."
            )
    if not (sample := sample_of(pool, gate.metric)):
        has = ", ".join(name for name in pool[0].metrics if pool[0].value(name) is not None)
        return _final_case(
            draft, "error", f"The run has no {gate.metric}. It has: {has or 'nothing'}."
        )
    metric = pool[0].metrics[gate.metric]
    draft = dataclasses.replace(
        draft, value=sample.centre, unit=metric.unit, processes=sample.count
    )
    if isinstance(rule := gate.rule, Limit):
        return _against_limit(draft, rule, pool[0], sample, (metric.low, metric.high))
    draft = dataclasses.replace(draft, better=rule.better or metric.better)
    if not draft.better:
        return _final_case(draft, "error", "Give the gate `better: higher` or `better: lower`.")
    if min(sample.values) <= 0:
        return _final_case(draft, "error", "A tolerance needs values above 0. Use min or max.")
    if rule.runs is None:
        return _against_history(draft, gate, rule, pool, sample, history)
    return _against_baseline(draft, rule, gate.metric, pool[0], sample)


def _against_limit(
    draft: Judgement, rule: Limit, run: Result, sample: Sample, own: tuple[float | None, ...]
) -> Case:
    limit, name = rule.value, "the minimum" if rule.kind == "min" else "the maximum"
    if not isinstance(limit, int | float):
        if not (version := version_that_ran(run, rule.version_of)):
            what = rule.version_of or "framework version"
            return _final_case(draft, "error", f"The run does not record its {what}.")
        if (row := next((each for each in limit if in_range(version, each)), None)) is None:
            rows = "; ".join(map(str, limit))
            return _final_case(
                draft, "error", f"Version {version} is in none of the ranges: {rows}."
            )
        limit, name = limit[row], f"{name} for versions {row}"
    better = "higher" if rule.kind == "min" else "lower"
    draft, sign = dataclasses.replace(draft, limit=limit, better=better), sign_of(better)
    reasons: dict[Verdict, str] = {
        "pass": f"Meets {name}.",
        "fail": f"Below {name}." if rule.kind == "min" else f"Above {name}.",
        "inconclusive": f"Too close to tell: the confidence interval includes {name}.",
    }
    if sample.count == 1:
        ends = [sign * ((sample.centre if end is None else end) - limit) for end in own]
        verdict, (low, high) = verdict_of(*sorted(ends)), own
        return Case(
            dataclasses.replace(draft, verdict=verdict, reason=reasons[verdict], low=low, high=high)
        )
    if on_logs := min(limit, *sample.values) > 0:
        spread, gap = mean_of(list(map(math.log, sample.values))), math.log(sample.centre / limit)
    else:
        spread, gap = mean_of(sample.values), sample.centre - limit
    return Case(draft, dataclasses.replace(spread, value=sign * gap), on_logs, reasons=reasons)


def _relative(
    draft: Judgement,
    rule: Relative,
    change: Estimate,
    irreducible: Estimate,
    level: float,
    reference: str,
) -> Case:
    """`reference` names what had this `level`."""
    sign, draft = sign_of(draft.better), dataclasses.replace(draft, reference=level)
    up, down = ("faster", "slower") if (draft.unit or "").endswith("/s") else ("higher", "lower")
    share = math.expm1(change.value)
    finding = f"{abs(share):.1%} {up if share >= 0 else down} than {reference}"
    if rule.tolerance is None:
        gain = dataclasses.replace(change, value=sign * change.value)
        worse = down if sign > 0 else up
        return SlowdownCase(draft, gain, irreducible=irreducible, finding=finding, worse=worse)
    floor = log_floor(rule.tolerance, draft.better)
    draft = dataclasses.replace(draft, limit=level * math.exp(sign * floor))
    tolerance = f"the {rule.tolerance * 100:g}% tolerance"
    reasons: dict[Verdict, str] = {
        "pass": f"{finding}." if sign * share >= 0 else f"{finding}, within {tolerance}.",
        "fail": f"{finding}, beyond {tolerance}.",
        "inconclusive": f"{finding}, but too noisy to tell whether it is within {tolerance}.",
    }
    excess = dataclasses.replace(change, value=sign * change.value - floor)
    return Case(draft, excess, irreducible=irreducible, reasons=reasons)


def _changes(old: Result, new: Result) -> str:
    found = differences(old, new)
    return f" Changed: {listed(found)}." if found else ""


def _against_baseline(
    draft: Judgement, rule: Relative, metric: str, run: Result, sample: Sample
) -> Case:
    if not (comparable := rule.comparable_runs(run, metric)):
        gaps = [mismatches(each, run, metric, rule.may_differ) for each in rule.runs or ()]
        nearest = listed(min(gaps, key=len)) or "framework"
        reason = f"No baseline run is comparable. The nearest differs in {nearest}. See may_differ."
        return _final_case(draft, "error", reason)
    if mixed := other_setup(comparable, {"code"} & {*rule.may_differ}):
        reason = f"The baseline has several setups ({listed(mixed)}), and none is this run's."
        return _final_case(draft, "error", reason)
    if not (old := positive_sample(comparable, metric, draft.unit)):
        return _final_case(draft, "error", f"The baseline has no {metric} above 0 in {draft.unit}.")
    if old.count < MIN_PROCESSES:
        reason = f"The baseline has {old.count} repeat(s), too few to estimate run-to-run noise."
        return _final_case(draft, "inconclusive", f"{reason} Save one with --repeats 5 or more.")
    reference, details = f"the baseline ({old.count} repeats)", _changes(comparable[-1], run)
    if any(each.id == run.id for each in comparable):
        details += " This run is itself in the baseline."
    irreducible = Estimate(0, math.sqrt(old.log_variance / old.count), math.inf)
    change = log_ratio(sample, old)
    if rule.tolerance is None:
        change, irreducible = change.widened(_BETWEEN_DAYS), irreducible.widened(_BETWEEN_DAYS)
    case = _relative(draft, rule, change, irreducible, old.centre, reference)
    return dataclasses.replace(case, details=details)


def _against_history(
    draft: Judgement, gate: Gate, rule: Relative, pool: Pool, new: Sample, history: History
) -> Case:
    run, metric = pool[0], gate.metric
    chosen = {key: value for key, value in own_choices(run).items() if key not in rule.may_differ}
    # Also the runs that chose otherwise, or losing a GPU would just start a new history.
    free = (*rule.may_differ, *chosen, *CONTENTS)
    if "device" in chosen:
        free += ("gpu",)
    widened = dataclasses.replace(rule, may_differ=free)
    if count := history.lost_to_shallow_clone(gate, widened, run):
        reason = (
            f"This clone is shallow, so it is unknown whether {count} earlier runs on other "
            "branches are of its ancestors. Check out with `fetch-depth: 0`, "
            "or run `git fetch --unshallow`."
        )
        return _final_case(draft, "error", reason)
    pools, failed_pools = history.before(gate, widened, pool)
    if changed := _changed_choices(run, chosen, pools):
        reason = f"An automatic choice differs from earlier runs: {listed(changed)}."
        return _final_case(draft, "error", f"{reason} Set that option, or set `since`.")

    if changed := _changed_contents(run, pools, rule.may_differ):
        reason = f"The workload differs from earlier runs: {listed(changed)}."
        return _final_case(draft, "error", f"{reason} Set `may_differ` or `since`.")

    def key(result: Result) -> object:
        return comparison_key(result, rule.may_differ), length_key(result, metric, rule.may_differ)

    def comparable(pools: Sequence[Pool]) -> _Known:
        same = (each for each in pools if key(each[0]) == own)
        same = (each for each in same if not _work_conflicts(each[0], run, rule.may_differ))
        samples = ((each[0], positive_sample(each, metric, draft.unit)) for each in same)
        return [(old, sample) for old, sample in samples if sample]

    own, sign = key(run), sign_of(draft.better)
    floor = log_floor(TOLERANCE if rule.tolerance is None else rule.tolerance, draft.better)
    unfailed = comparable(pools)
    is_spike = would_have_failed([sample for _, sample in unfailed], sign, floor)
    known = [each for each, spike in zip(unfailed, is_spike, strict=True) if not spike]
    if len(known) < MIN_RUNS:
        reason = f"The history has {len(known)} comparable run(s), and needs {MIN_RUNS}."
        why, never_forms = history.left_out(gate, rule, run, {old.id for old, _ in known})
        verdict: Verdict = "error" if never_forms else "inconclusive"
        return _final_case(draft, verdict, reason + why)
    strict_floor = None if rule.tolerance is None else floor
    found = predict(new, [sample for _, sample in known], sign, strict_floor)
    best = [known[at][0] for at in found.reference]
    details = _changes(best[-1], run)
    if found.reference.stop < len(known):
        details = f" The reference is the best period, which ended with {best[-1].id}.{details}"
    # Slow runs set no level, but they show since when it has been slow.
    earlier = sorted([*unfailed, *comparable(failed_pools)], key=lambda each: each[0].id)
    series, usual = [*earlier, (run, new)], {old.id for old, _ in known}
    case = _history_case(draft, rule, found, series, best, details)
    gains = sign * np.log([sample.centre / found.level for _, sample in series])
    if dips := recurring_dips(gains, [old.id not in usual for old, _ in series], floor):
        note = f" {dips} earlier dips were about as deep or deeper, and recovered."
        return dataclasses.replace(case, may_fail=False, details=note + case.details)
    return case


def _history_case(
    draft: Judgement,
    rule: Relative,
    found: Prediction,
    series: _Known,
    best: list[Result],
    details: str,
) -> Case:
    """`series` ends with the run itself, and `best` are those of its runs that set the level."""
    sign, best_ids = sign_of(draft.better), {run.id for run in best}
    gains = sign * np.log([sample.centre / found.level for _, sample in series])
    reference = [at for at, (run, _) in enumerate(series) if run.id in best_ids]

    def case_of(found: Prediction) -> Case:
        own, more, onset, good = draft, details, None, best[-1]
        if found.averaged > 1:
            own = dataclasses.replace(draft, value=found.level * math.exp(found.change.value))
            more = f" The change is the average of the last {found.averaged} runs.{details}"
        if (gain := sign * found.change.value) < 0:
            start = date_slowdown(gains, reference[: len(found.reference)], gain)
            onset = Onset(series[start - 1][0].id, series[start][0].id)
            # From before a gradual slowdown too, or a rerun against that commit would clear it.
            good = min(good, series[start - 1][0], key=lambda run: run.id)
        own = with_commits(own, good, series[-1][0], rule.tolerance)
        name = f"{len(found.reference)} earlier runs"
        case = _relative(own, rule, found.change, found.irreducible, found.level, name)
        return dataclasses.replace(case, details=more, onset=onset)

    if not isinstance(case := case_of(found), SlowdownCase):
        return case
    together = None
    if shift := find_shift(gains, reference):
        change = dataclasses.replace(shift.gain, value=sign * shift.gain.value)
        level = found.level * math.exp(sign * gains[shift.reference].mean())
        runs = range(len(shift.reference))
        averaged = case_of(Prediction(change, runs, level, len(series) - shift.start, change))
        assert isinstance(averaged, SlowdownCase)
        together = dataclasses.replace(
            averaged, tests=shift.candidates / SHIFT_SHARE, may_fail=not shift.may_have_ended
        )
    return dataclasses.replace(case, tests=1 / (1 - SHIFT_SHARE), shift=together)


def _changed_choices(
    run: Result, chosen: dict[str, Any], pools: Sequence[Pool]
) -> list[Difference]:
    """Since the first run that was asked in the same way."""
    for first, *_ in pools:
        if all(first.requested.get(key) == run.requested[key] for key in chosen):
            changed = (key for key in chosen if first.spec.get(key, chosen[key]) != chosen[key])
            return [Difference("work", key, first.spec[key], chosen[key]) for key in changed]
    return []


def _changed_contents(
    run: Result, pools: Sequence[Pool], may_differ: tuple[str, ...]
) -> list[Difference]:
    """Since the first run with the same options, or a smaller model would start a new history."""
    free = (*may_differ, *CONTENTS)
    key, known = comparison_key(run, free), len(contents_key(run))
    same = [pool[0] for pool in pools if comparison_key(pool[0], free) == key]
    # The very first may be from a release that recorded less.
    firsts = same[:1] + [each for each in same if len(contents_key(each)) >= known][:1]
    changes = (mismatches(first, run, "", may_differ) for first in firsts)
    return next(filter(None, changes), [])


def _work_conflicts(old: Result, new: Result, may_differ: tuple[str, ...]) -> bool:
    return any(each.section == "work" for each in conflicts(old, new, may_differ))
