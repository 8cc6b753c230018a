import json
import math
import random
from collections import Counter

import pytest
from support import cli

from trainmark import UsageError
from trainmark.compare.bisect import Search
from trainmark.compare.comparison import Question
from trainmark.compare.pairs import run_pairs
from trainmark.core.errors import RunError
from trainmark.core.git import Repository
from trainmark.core.result import Metric, Result

BENCH = ["--pattern", r"speed: (\S+) img/s", "--no-monitors", "--", "sh", "bench.sh"]


class Line:
    """A history without merges, whose commits are numbers."""

    def path(self, old, new):
        return [str(each) for each in range(int(old), int(new) + 1)]

    def between(self, old, new):
        return self.path(old, new)[1:]

    def parents(self, commit):
        return []

    def subject(self, commit):
        return ""


def search(rates, good=None, bad=None, noise=0.0, seed=0, pairs=2000, repository=None, stop=None):
    """Simulated processes go through the real comparison. A pair takes a second."""
    rates = rates if repository else {str(at): rate for at, rate in enumerate(rates)}
    rng, used = random.Random(seed), Counter()

    def compare(old, new, seconds):
        def measure(side, pair):
            commit = old if side == "a" else new
            used[new] += side == "b"
            if used.total() == stop:
                raise KeyboardInterrupt
            if not rates[commit]:
                raise RunError("It crashed.")
            rate = rates[commit] * math.exp(rng.gauss(0, noise / math.sqrt(2)))
            metrics = {"throughput": Metric(rate, "images/s", "higher")}
            return Result(
                id="0",
                started="",
                benchmark="watch",
                status="ok",
                metrics=metrics,
                spec={},
                requested={},
            )

        return run_pairs(measure, Question(), lambda done: done < (seconds or 0), rng)

    found = Search(repository or Line(), compare, Question(), lambda: pairs - used.total())
    return found.run(good or "0", bad or str(len(rates) - 1)), used


@pytest.mark.parametrize(("noise", "most_pairs"), [(0.0, 15), (0.024, 30), (0.06, 120)])
def test_a_slowdown_is_found_and_noise_costs_only_pairs(noise, most_pairs):
    total = 0
    for seed in range(25):
        slow = random.Random(seed).randint(1, 31)
        found, used = search([100] * slow + [90] * (32 - slow), noise=noise, seed=seed)
        assert (found.verdict, found.first_bad_commit) == ("found", str(slow))
        assert found.comparison.verdict == "fail"
        total += used.total()
    assert total / 25 <= most_pairs


def test_no_history_and_no_budget_gives_a_wrong_commit():
    verdicts = Counter()
    for seed in range(60):
        rng, rates = random.Random(seed), [100.0]
        for _ in range(rng.randint(1, 20)):
            rates.append(rates[-1] * rng.choice([1] * 8 + [0.99, 0.9, 0.7, 1.1]))
        running = [rate if rng.random() > 0.1 else None for rate in rates]
        found, _ = search(
            running, noise=rng.choice([0.01, 0.05]), seed=seed, pairs=rng.choice([12, 80])
        )
        verdicts[found.verdict] += 1
        assert all(running[int(each.commit)] is None for each in found.skipped)
        if found.first_bad_commit:
            at = int(found.first_bad_commit)
            assert running[at] / running[at - 1] < 0.97
    assert verdicts.keys() == {"found", "no_slowdown", "inconclusive", "error"}


@pytest.mark.parametrize(
    ("rates", "verdict", "commit", "candidates"),
    [
        ([100] * 8, "no_slowdown", None, []),
        ([100, 90], "found", "1", []),
        ([100, 100, 94, 94, 94, 94, 50, 50], "found", "2", []),
        ([100, 98, 96, 96, 96, 80, 80], "found", "5", []),
        ([100, 98, 96, 94, 92], "inconclusive", None, []),
        ([100, 98, 96, 94, 92, 90, 88, 88, 80], "found", "8", []),
        ([100, 100, None, None, 100, 90, 90], "found", "5", []),
        ([100, 100, None, None, 90, 90], "inconclusive", None, ["2", "3", "4"]),
        ([None, 100, 90], "error", None, []),
    ],
)
def test_kinds_of_history(rates, verdict, commit, candidates):
    found, _ = search(rates)
    assert (found.verdict, found.first_bad_commit, found.candidates) == (
        verdict,
        commit,
        candidates,
    )


def test_a_comparison_that_used_its_share_does_not_blame_the_whole_budget():
    found, used = search([100, 90], pairs=4)
    assert (used.total(), "half of the time that is left" in found.reason) == (2, True)


def test_an_interruption_keeps_the_candidates():
    found, _ = search([100] * 3 + [90] * 6, stop=7)
    assert (found.was_interrupted, found.candidates) == (True, ["1", "2", "3", "4"])


@pytest.mark.parametrize("slow", ["main", "branch", "merge"])
def test_merges(repo, slow):
    commits = {"good": repo.commit()}
    repo.git("switch", "-c", "topic")
    commits |= {name: repo.commit(message=name) for name in ("first", "branch", "tip")}
    repo.git("switch", "main")
    commits["main"] = repo.commit()
    repo.git("merge", "--no-ff", "topic")
    commits |= {"merge": repo.git("rev-parse", "HEAD"), "bad": repo.commit()}
    later = repo.git("rev-list", "--ancestry-path", f"{commits[slow]}..HEAD").split()
    rates = {each: 90 if each in (commits[slow], *later) else 100 for each in commits.values()}
    repository = Repository(repo.root)
    for good in ("good", "first"):  # the latter is not on the line of first parents
        found, _ = search(rates, commits[good], commits["bad"], repository=repository)
        assert found.first_bad_commit == commits[slow]
    for stop in (1, 6, 7):
        found, _ = search(rates, commits["good"], commits["bad"], repository=repository, stop=stop)
        assert commits[slow] in found.candidates
    with pytest.raises(UsageError, match="not an ancestor"):
        search(rates, commits["bad"], commits["good"], repository=repository)


@pytest.mark.slow
def test_the_command_skips_a_broken_commit_and_names_the_slow_one(repo, checkouts):
    good, _ = repo.at_rate(100), repo.at_rate(100)
    broken = repo.commit({"bench.sh": "exit 1"})
    repo.at_rate(100)
    slow = repo.at_rate(90, "Use a slower kernel")
    before = repo.snapshot()
    done = cli("bisect", good, "HEAD", "--json", *BENCH)
    found = json.loads(done.stdout)
    assert (done.returncode, found["first_bad_commit"]) == (0, slow)
    assert found["subject"] == "Use a slower kernel"
    assert [each["commit"] for each in found["skipped"]] == [broken]
    assert (repo.snapshot(), checkouts()) == (before, [])


def test_bad_ranges_are_refused(repo):
    repo.at_rate(100)
    done = cli("bisect", "main", "HEAD", *BENCH)
    assert (done.returncode, "the same commit" in done.stderr) == (2, True)
