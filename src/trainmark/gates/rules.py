"""A run against a limit, a baseline or its history."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.core.result import Result
from trainmark.gates.model import Gate, Judgement, Limit, Relative, in_range, version_that_ran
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
from trainmark.stats.estimates import (
    FEWEST_PROCESSES,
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
from trainmark.stats.prediction import FEWEST_RUNS, predict, would_have_failed

Pool = Sequence[Result]  # a run, and the further repeats that it earned

NO_ERROR = Estimate(0, 0, math.inf)
_FUTILE = "Further repeats cannot settle it: its reference is too noisy for this tolerance."

Earlier = Callable[[Gate, Relative, Pool], Sequence[Pool]]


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
    parts: list[Any] = [spec.get("model") or spec.get("name") or result.benchmark]
    parts += [spec.get(key) for key in ("framework", "device", "precision", "image")]
    parts += [spec.get("batch_size") and f"batch {spec['batch_size']}", *(spec.get("host") or [])]
    return ", ".join(map(str, filter(None, parts)))


def make_case(gate: Gate, pool: Pool, earlier: Earlier) -> Case:
    draft = blank_judgement(gate.name, gate.metric, pool)
    if draft.reason:
        return closed(draft, "error", draft.reason)
    for more in pool[1:]:
        if unlike := mismatches(pool[0], more, gate.metric) or conflicts(pool[0], more):
            return closed(draft, "error", f"Its further repeats differ in {listed(unlike)}.")
    if not (sample := sample_of(pool, gate.metric)):
        has = ", ".join(name for name in pool[0].metrics if pool[0].value(name) is not None)
        return closed(draft, "error", f"The run has no {gate.metric}. It has: {has or 'nothing'}.")
    metric = pool[0].metrics[gate.metric]
    draft = dataclasses.replace(
        draft, value=sample.centre, unit=metric.unit, processes=sample.count
    )
    if isinstance(rule := gate.rule, Limit):
        return _against_limit(draft, rule, pool[0], sample, (metric.low, metric.high))
    draft = dataclasses.replace(draft, better=rule.better or metric.better)
    if not draft.better:
        return closed(draft, "error", "Give the gate `better: higher` or `better: lower`.")
    if min(sample.values) <= 0:
        return closed(draft, "error", "A tolerance needs values above 0. Use min or max.")
    if rule.runs is None:
        return _against_history(draft, gate, rule, pool, sample, earlier)
    return _against_baseline(draft, rule, gate.metric, pool[0], sample)


def _against_limit(
    draft: Judgement, rule: Limit, run: Result, sample: Sample, own: tuple[float | None, ...]
) -> Case:
    limit, reason = rule.value, f"the {rule.kind}imum."
    if not isinstance(limit, int | float):
        if not (version := version_that_ran(run, rule.version_of)):
            what = rule.version_of or "framework version"
            return closed(draft, "error", f"The run does not record its {what}.")
        if (row := next((each for each in limit if in_range(version, each)), None)) is None:
            rows = "; ".join(map(str, limit))
            return closed(draft, "error", f"Version {version} is in none of the ranges: {rows}.")
        limit, reason = limit[row], f"the {rule.kind}imum for {row}."
    better = "higher" if rule.kind == "min" else "lower"
    draft, sign = (
        dataclasses.replace(draft, limit=limit, better=better, reason=reason),
        sign_of(better),
    )
    if sample.count == 1:
        ends = [sign * ((sample.centre if end is None else end) - limit) for end in own]
        return Case(concluded(dataclasses.replace(draft, low=own[0], high=own[1]), *sorted(ends)))
    if on_logs := min(limit, *sample.values) > 0:
        spread, gap = mean_of(list(map(math.log, sample.values))), math.log(sample.centre / limit)
    else:
        spread, gap = mean_of(sample.values), sample.centre - limit
    return Case(draft, dataclasses.replace(spread, value=sign * gap), on_logs)


def _relative(
    draft: Judgement, rule: Relative, change: Estimate, firm: Estimate, level: float, what: str
) -> Case:
    sign, floor = sign_of(draft.better), log_floor(rule.tolerance, draft.better)
    limit = level * math.exp(sign * floor)
    reason = f"the {rule.tolerance * 100:g}% tolerance: {math.expm1(change.value):+.1%} on {what}"
    draft = dataclasses.replace(draft, limit=limit, reference=level, reason=reason)
    return Case(draft, dataclasses.replace(change, value=sign * change.value - floor), firm=firm)


def _changes(old: Result, new: Result) -> str:
    found = differences(old, new)
    return f" Changed: {listed(found)}." if found else ""


def _against_baseline(
    draft: Judgement, rule: Relative, metric: str, run: Result, sample: Sample
) -> Case:
    if not (like := rule.runs_like(run, metric)):
        gaps = [mismatches(each, run, metric, rule.may_differ) for each in rule.runs or ()]
        nearest = listed(min(gaps, key=len)) or "framework"
        reason = f"No baseline run is like it. The nearest differs in {nearest}. See may_differ."
        return closed(draft, "error", reason)
    if mixed := other_setup(like, {"code"} & {*rule.may_differ}):
        reason = f"The baseline has several setups ({listed(mixed)}), and none is this run's."
        return closed(draft, "error", reason)
    if not (old := positive_sample(like, metric, draft.unit)):
        return closed(draft, "error", f"The baseline has no {metric} above 0 in {draft.unit}.")
    if old.count < FEWEST_PROCESSES:
        reason = f"The baseline's {old.count} process(es) cannot show the spread between processes."
        return closed(draft, "inconclusive", f"{reason} Save one from --repeats 5 or more.")
    what = f"the baseline's {old.count} processes.{_changes(like[-1], run)}"
    if any(each.id == run.id for each in like):
        what += " This run is itself in the baseline."
    firm = Estimate(0, math.sqrt(old.log_variance / old.count), math.inf)
    return _relative(draft, rule, log_ratio(sample, old), firm, old.centre, what)


def _against_history(
    draft: Judgement, gate: Gate, rule: Relative, pool: Pool, new: Sample, earlier: Earlier
) -> Case:
    run, metric = pool[0], gate.metric
    chosen = {key: value for key, value in own_choices(run).items() if key not in rule.may_differ}
    # Also the runs that chose otherwise, or losing a GPU would just start a new history.
    free = (*rule.may_differ, *chosen, *CONTENTS, *["gpu"] * ("device" in chosen))
    pools = earlier(gate, dataclasses.replace(rule, may_differ=free), pool)
    if changed := _changed_choices(run, chosen, pools):
        reason = f"Unlike its history, it chose {listed(changed)}. Ask for one, or set `since`."
        return closed(draft, "error", reason)

    if changed := _changed_contents(run, pools, rule.may_differ):
        reason = f"Its work is not its history's: {listed(changed)}. Set `may_differ` or `since`."
        return closed(draft, "error", reason)

    def key(result: Result) -> object:
        return comparison_key(result, rule.may_differ), length_key(result, metric, rule.may_differ)

    sign, floor, own = sign_of(draft.better), log_floor(rule.tolerance, draft.better), key(run)
    like = (each for each in pools if key(each[0]) == own)
    like = (each for each in like if not _work_conflicts(each[0], run, rule.may_differ))
    known = [(each[0], old) for each in like if (old := positive_sample(each, metric, draft.unit))]
    failed = would_have_failed([sample for _, sample in known], sign, floor)
    known = [each for each, has_failed in zip(known, failed, strict=True) if not has_failed]
    if len(known) < FEWEST_RUNS:
        reason = f"The history has {len(known)} earlier like run(s), and needs {FEWEST_RUNS}."
        return closed(draft, "inconclusive", reason)
    found = predict(new, [sample for _, sample in known], sign, floor)
    last = known[found.reference[-1]][0]
    what = f"{len(found.reference)} earlier runs"
    if found.reference.stop < len(known):
        what += f", its best level, which ended with {last.id}"
    if found.shifted_at is not None:
        what += f", for all runs since {known[found.shifted_at][0].id}"
        draft = dataclasses.replace(draft, value=found.level * math.exp(found.change.value))
    what += f".{_changes(last, run)}"
    return _relative(draft, rule, found.change, found.firm, found.level, what)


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
