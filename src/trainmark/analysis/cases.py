"""The evidence that one gate has about one run, before other gates are allowed for."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.analysis.comparable import (
    comparison_key,
    differences,
    environment_key,
    listed,
    mismatches,
)
from trainmark.analysis.evidence import (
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
from trainmark.analysis.gates import Gate, Judgement, Limit, Relative
from trainmark.analysis.prediction import FEWEST_RUNS, predict
from trainmark.analysis.versions import in_range, version_that_ran
from trainmark.core.result import Result

Pool = Sequence[Result]  # a run, and the further repeats that it earned
Earlier = Callable[[Gate, Relative, Pool], Sequence[Pool]]


@dataclass(frozen=True)
class Case:
    """Without an estimate, the judgement is final."""

    judgement: Judgement
    estimate: Estimate | None = None  # of how far it is on the good side of the limit
    on_logs: bool = True
    repeats_help: bool = True

    @property
    def chance_that_it_holds(self) -> float:
        return self.estimate.chance_of_at_least(0) if self.estimate else 1.0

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
        return _concluded(dataclasses.replace(self.judgement, low=low, high=high), least, most)


def _concluded(draft: Judgement, least: float, most: float) -> Judgement:
    verdict = verdict_of(least, most)
    good, bad = ("Not below", "Below") if draft.better == "higher" else ("Not above", "Above")
    start = {"pass": good, "fail": bad, "inconclusive": "The interval straddles"}[verdict]
    return dataclasses.replace(draft, verdict=verdict, reason=f"{start} {draft.reason}")


def _closed(draft: Judgement, verdict: Verdict, reason: str) -> Case:
    return Case(dataclasses.replace(draft, verdict=verdict, reason=reason), repeats_help=False)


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
        return _closed(draft, "error", draft.reason)
    if not (sample := sample_of(pool, gate.metric)):
        has = ", ".join(name for name in pool[0].metrics if pool[0].value(name) is not None)
        return _closed(draft, "error", f"The run has no {gate.metric}. It has: {has or 'nothing'}.")
    metric = pool[0].metrics[gate.metric]
    draft = dataclasses.replace(
        draft, value=sample.centre, unit=metric.unit, processes=sample.count
    )
    if isinstance(rule := gate.rule, Limit):
        return _against_limit(draft, rule, pool[0], sample, (metric.low, metric.high))
    draft = dataclasses.replace(draft, better=rule.better or metric.better)
    if not draft.better:
        return _closed(draft, "error", "Give the gate `better: higher` or `better: lower`.")
    if min(sample.values) <= 0:
        return _closed(draft, "error", "A tolerance needs values above 0. Use min or max.")
    if rule.runs is None:
        return _against_history(
            draft, rule, gate.metric, pool[0], sample, earlier(gate, rule, pool)
        )
    return _against_baseline(draft, rule, gate.metric, pool[0], sample)


def _against_limit(
    draft: Judgement, rule: Limit, run: Result, sample: Sample, own: tuple[float | None, ...]
) -> Case:
    limit, reason = rule.value, f"the {rule.kind}imum."
    if not isinstance(limit, int | float):
        if not (version := version_that_ran(run, rule.version_of)):
            what = rule.version_of or "framework version"
            return _closed(draft, "error", f"The run does not record its {what}.")
        if (row := next((each for each in limit if in_range(version, each)), None)) is None:
            rows = "; ".join(map(str, limit))
            return _closed(draft, "error", f"Version {version} is in none of the ranges: {rows}.")
        limit, reason = limit[row], f"the {rule.kind}imum for {row}."
    better = "higher" if rule.kind == "min" else "lower"
    draft, sign = (
        dataclasses.replace(draft, limit=limit, better=better, reason=reason),
        sign_of(better),
    )
    if sample.count == 1:
        ends = [sign * ((sample.centre if end is None else end) - limit) for end in own]
        return Case(_concluded(dataclasses.replace(draft, low=own[0], high=own[1]), *sorted(ends)))
    if on_logs := min(limit, *sample.values) > 0:
        spread, gap = mean_of(list(map(math.log, sample.values))), math.log(sample.centre / limit)
    else:
        spread, gap = mean_of(sample.values), sample.centre - limit
    return Case(draft, dataclasses.replace(spread, value=sign * gap), on_logs)


def _relative(draft: Judgement, rule: Relative, change: Estimate, level: float, what: str) -> Case:
    sign, floor = sign_of(draft.better), log_floor(rule.tolerance, draft.better)
    limit = level * math.exp(sign * floor)
    reason = f"the {rule.tolerance * 100:g}% tolerance: {math.expm1(change.value):+.1%} on {what}"
    draft = dataclasses.replace(draft, limit=limit, reference=level, reason=reason)
    return Case(draft, dataclasses.replace(change, value=sign * change.value - floor))


def _changes(old: Result, new: Result) -> str:
    found = differences(old, new)
    return f" Changed: {listed(found)}." if found else ""


def _against_baseline(
    draft: Judgement, rule: Relative, metric: str, run: Result, sample: Sample
) -> Case:
    if not (like := rule.runs_like(run)):
        gaps = [mismatches(each, run, rule.may_differ) for each in rule.runs or ()]
        nearest = listed(min(gaps, key=len)) or "framework"
        reason = f"No baseline run is like it. The nearest differs in {nearest}. See may_differ."
        return _closed(draft, "error", reason)
    if len({(comparison_key(each), environment_key(each)) for each in like}) > 1:
        return _closed(draft, "error", "The baseline has several setups, and none is this run's.")
    if not (old := positive_sample(like, metric, draft.unit)):
        return _closed(draft, "error", f"The baseline has no {metric} above 0 in {draft.unit}.")
    if old.count < FEWEST_PROCESSES:
        reason = f"The baseline's {old.count} process(es) cannot show the spread between processes."
        return _closed(draft, "inconclusive", f"{reason} Save one from --repeats 5 or more.")
    what = f"the baseline's {old.count} processes.{_changes(like[-1], run)}"
    if any(each.id == run.id for each in like):
        what += " This run is itself in the baseline."
    return _relative(draft, rule, log_ratio(sample, old), old.centre, what)


def _against_history(
    draft: Judgement, rule: Relative, metric: str, run: Result, new: Sample, pools: Sequence[Pool]
) -> Case:
    known = [(pool[0], old) for pool in pools if (old := positive_sample(pool, metric, draft.unit))]
    if len(known) < FEWEST_RUNS:
        reason = f"The history has {len(known)} earlier like run(s), and needs {FEWEST_RUNS}."
        return _closed(draft, "inconclusive", reason)
    sign = sign_of(draft.better)
    floor = log_floor(rule.tolerance, draft.better)
    found = predict(new, [sample for _, sample in known], sign, floor)
    last = known[found.reference[-1]][0]
    what = f"{len(found.reference)} earlier runs"
    if found.reference.stop < len(known):
        what += f", its best level, which ended with {last.id}"
    if found.shifted_at is not None:
        what += f", for all runs since {known[found.shifted_at][0].id}"
        draft = dataclasses.replace(draft, value=found.level * math.exp(found.change.value))
    return _relative(draft, rule, found.change, found.level, f"{what}.{_changes(last, run)}")
