"""Judge runs against gates, with the store's history, rerunning those that are inconclusive."""

from collections.abc import Callable, Sequence

from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.gates.cases import Alphas, Case, SlowdownCase, suspect_alpha
from trainmark.gates.history import History
from trainmark.gates.model import Gate, Judgement, Outcome, Pool, Relative
from trainmark.gates.rules import blank_judgement, make_case
from trainmark.results.comparable import pooled
from trainmark.stats.estimates import holm
from trainmark.store import Store, read_verdicts, write_verdicts
from trainmark.store.selection import facts_named

Rerun = Callable[[Result, int], Result | None]  # None once it has no time left
Warn = Callable[[str], None]

# Each analysis has an equal share of the error rate, and doubles the processes.
INTERIM_ANALYSES, PROCESSES_AFTER_FIRST_RERUN = 4, 5
MAX_HISTORY_JUDGEMENTS = 2000


def judge(
    results: Sequence[Result],
    gates: Sequence[Gate],
    store: Store,
    warn: Warn,
    again: Rerun | None = None,
    stored: Sequence[Result] | None = None,
) -> Outcome:
    """Each run's verdicts are written into its folder.

    `again(result, repeats)` runs the same Spec with that many repeats, for inconclusive gates.
    `stored` stands in for the store's runs, where the caller holds them already.
    """
    pools = pooled(results)
    matched = [[gate for gate in gates if not gate.unmet(pool[0])] for pool in pools]
    if sum(map(_uses_history, (g for own in matched for g in own))) > MAX_HISTORY_JUDGEMENTS:
        raise UsageError(
            f"At most {MAX_HISTORY_JUDGEMENTS:,} runs can be checked against their history at once."
        )
    history = History(store, stored, results, warn)

    def cases_of(index: int) -> list[Case]:
        return [make_case(gate, pools[index], history) for gate in matched[index]]

    # A suite's runs may have been rerun, whoever judges them now.
    alphas = [
        [_alpha(gate, may_be_rerun=bool(again or pool[0].suite)) for gate in own]
        for pool, own in zip(pools, matched, strict=True)
    ]
    cases = list(map(cases_of, range(len(pools))))
    history.save_index()
    while True:
        judged = _decide(cases, alphas)
        undecided = [
            i for i, pool in enumerate(pools) if _needs_rerun(pool, cases[i], alphas[i], judged[i])
        ]
        if not (again and undecided) or any(pool[-1].status == "interrupted" for pool in pools):
            break
        for index in undecided:
            pool = pools[index]
            done = sum(max(len(result.repeats), 1) for result in pool)
            if not (more := again(pool[0], max(done, PROCESSES_AFTER_FIRST_RERUN - done))):
                again = None
                break
            pool.append(more)
            cases[index] = cases_of(index)
            if pool[-1].status == "interrupted":
                break
    for pool, own in zip(pools, judged, strict=True):
        # What a failed run would have matched is unknown, so it is always an error.
        if not own and (failure := blank_judgement("every run ends well", None, pool)).reason:
            own.append(failure)
        record_verdicts(pool, own, store, warn)
    used = {gate for own in matched for gate in own}
    idle = [gate for gate in gates if gate not in used and not (gate.optional and used)]
    return Outcome(
        [each for own in judged for each in own] + [_checked_nothing(g, results) for g in idle],
        [pool[0].id for pool, own in zip(pools, judged, strict=True) if not own],
    )


def _uses_history(gate: Gate) -> bool:
    return isinstance(gate.rule, Relative) and gate.rule.runs is None


def _alpha(gate: Gate, may_be_rerun: bool) -> float:
    if may_be_rerun:
        return gate.error_rate / INTERIM_ANALYSES
    # A history's best level can be a lucky one, and without a tolerance nothing else covers that.
    is_open = isinstance(gate.rule, Relative) and gate.rule.tolerance is None
    return gate.error_rate / (2 if is_open and _uses_history(gate) else 1)


def _decide(cases: list[list[Case]], alphas: list[list[float]]) -> list[list[Judgement]]:
    """Any failure fails the whole, so only failing needs Holm's correction."""
    paired = [list(zip(*each, strict=True)) for each in zip(cases, alphas, strict=True)]
    tested = [(case, alpha) for own in paired for case, alpha in own if case.estimate]
    allowed = iter(holm([case.p_value for case, _ in tested], [r for _, r in tested]))
    suspect = suspect_alpha(sum(isinstance(case, SlowdownCase) for case, _ in tested))
    return [
        [
            case.decide(Alphas(alpha, next(allowed) if case.estimate else alpha, suspect))
            for case, alpha in own
        ]
        for own in paired
    ]


def _needs_rerun(
    pool: Pool, cases: list[Case], alphas: list[float], judged: list[Judgement]
) -> bool:
    return len(pool) < INTERIM_ANALYSES and any(
        judgement.verdict == "inconclusive" and case.repeats_help(alpha)
        for case, alpha, judgement in zip(cases, alphas, judged, strict=True)
    )


def _checked_nothing(gate: Gate, results: Sequence[Result]) -> Judgement:
    reason = "The gate matches no run."
    if nearest := min(results, key=lambda result: len(gate.unmet(result)), default=None):
        facts = {key: facts_named(nearest, key) or ["none"] for key in gate.unmet(nearest)}
        reason += f" The nearest has {', '.join(f'{k}={v[0]}' for k, v in facts.items())}."
    return Judgement(gate=gate.name, metric=gate.metric, verdict="error", reason=reason)


def record_verdicts(pool: Pool, judged: list[Judgement], store: Store, warn: Warn) -> None:
    """Other gates' verdicts stay, or a second gate file would let a failure into the history."""
    names = {each.gate for each in judged}
    for folder in (store.path / run.id for run in pool if judged and store.has(run.id)):
        try:
            others = [each for each in read_verdicts(folder) if each.gate not in names]
            write_verdicts(folder, [*others, *map(vars, judged)])
        except OSError as error:
            warn(f"Cannot record the verdicts in {folder}: {error.strerror}.")
        except UsageError as error:
            warn(str(error))
