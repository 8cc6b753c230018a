"""Runs are alike by what they hold, not by what they are called."""

import itertools
import os
import subprocess
import sys

import pytest
from support import run_ok

from trainmark.compare.comparison import Question, compare_stored
from trainmark.core.errors import UsageError
from trainmark.core.result import Metric
from trainmark.core.source import code_digest, git_facts, scripts_in
from trainmark.gates.baselines import save_baseline
from trainmark.results.comparable import differences

HISTORY = "baseline: history"
STEADY = (1000, 1001, 999, 1000, 1001, 999)


def host(gpu, cpu="Xeon"):
    return {"cpu_model": cpu, "usable_cores": 8, "gpus": [{"uuid": gpu, "name": gpu[:-1]}]}


def job(*hosts):
    ranks = [{"gpu": each["gpus"][0]["uuid"]} for each in hosts]
    return {"machine": {"gpu": hosts[0]["gpus"][0], "hosts": list(hosts)}, "ranks": ranks}


def with_parameters(count, rate=1000):
    rate = Metric(rate, "images/s", "higher")
    return {"metrics": {"throughput": rate, "parameters": Metric(count, "parameters")}}


OTHER_WORK = {
    "data_examples": ({"data": {"examples": 80}}, {"data": {"examples": 20}}),
    "data_bytes": ({"data": {"bytes": 8_000_000}}, {"data": {"bytes": 9_000}}),
    "parameters": (with_parameters(800), with_parameters(100)),
    "input_shapes": tuple({"model": {"input_shapes": {"x": [8, n]}}} for n in (512, 16)),
    "hidden_arguments": tuple({"source": {"hidden_arguments": text}} for text in "ab"),
    "gpu": (job(host("A100a"), host("A100b")), job(host("A100a"), host("T4b"))),
    "cpu_model": (job(host("T4a"), host("T4b")), job(host("T4a"), host("T4b", "EPYC"))),
    "instance_type": tuple({"machine": {"cpu_model": None, "instance_type": n}} for n in "ab"),
}


@pytest.mark.parametrize("name", OTHER_WORK)
def test_other_work_or_hardware_is_refused_unless_it_may_differ(make, check, tmp_path, name):
    before, after = OTHER_WORK[name]
    old, new = [make(rate, fields=before) for rate in STEADY], make(1000, fields=after)
    save_baseline(tmp_path / "base.json", old)
    (found,) = check(new, "baseline: base.json").judgements
    assert (found.verdict, name in found.reason) == ("error", True)
    assert check(new, f"baseline: base.json, may_differ: {name}").verdict == "pass"
    is_hardware = "machine" in before  # other machines may share a store, with their own history
    assert check(new, HISTORY).verdict == ("inconclusive" if is_hardware else "error")
    assert check(new, f"{HISTORY}, may_differ: {name}").verdict == "pass"
    with pytest.raises(UsageError, match=f"--may-differ {name}"):
        compare_stored(old, [new], Question())


def test_an_option_that_may_differ_frees_what_follows_from_it(make):
    a = make(1000, fields=with_parameters(800), model="vgg11")
    b = make(1000, fields=with_parameters(100))
    assert compare_stored([a], [b], Question(may_differ=("model",))).ratio.value == 1


def test_results_that_lack_the_newer_facts_stay_usable(make, check, tmp_path):
    options = {"env": {"RATE": "1"}}
    old = [make(rate, **options) for rate in STEADY]
    save_baseline(tmp_path / "base.json", old)
    source = {"commit": "a" * 40, "env": {"RATE": "1f"}, "model_file": "2f"}
    facts = {"source": source, "data": {"bytes": 5}, "model": {"input_shapes": {"x": [1]}}}
    for rate, verdict in ((1000, "pass"), (500, "fail")):
        outcome = check(make(rate, fields=facts, **options), HISTORY, "baseline: base.json")
        assert [each.verdict for each in outcome.judgements] == [verdict] * 2


@pytest.mark.parametrize(
    ("name", "source"),
    [("env.RATE", lambda v: {"env": {"RATE": v}}), ("code.packages", lambda v: {"packages": v})],
)
def test_other_settings_or_code_are_listed_and_never_pooled(make, check, tmp_path, name, source):
    def run(rate, digest):
        return make(rate, fields={"source": source(digest)})

    runs = [each for rate in STEADY for each in (run(rate, "a"), run(rate / 2, "b"))]
    save_baseline(tmp_path / "base.json", runs)
    new = [run(930, digest) for digest in "ab"]
    for gate in ("baseline: base.json", HISTORY):
        assert [check(each, gate).verdict for each in new] == ["fail", "pass"]
    assert check(run(930, "c"), "baseline: base.json").verdict == "error"
    assert [each.name for each in differences(*runs[:2])] == [name]
    with pytest.raises(UsageError, match=f"several setups .{name}"):
        compare_stored(runs, runs[:1], Question())


def test_hidden_values_tell_runs_apart_but_secrets_do_not():
    def run(rate, key, token):
        command = ["true", "--sort-key", key, "--api-key", token]
        return run_ok(
            "watch", command=command, env={"RATE": rate, "TOKEN": token}, no_monitors=True
        )

    first, rotated = run(1, "length", "hunter2"), run(1, "length", "hunter3")
    assert (first.source, differences(first, rotated)) == (rotated.source, [])
    names = [each.name for each in differences(first, run(2, "random", "hunter2"))]
    assert names == ["hidden_arguments", "env.RATE"]


def test_a_script_s_digest_covers_what_it_imports_and_its_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"train.py": "import net", "net.py": "", "a.yaml": "", "other.py": "", "out.log": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = ["sh", "-c", "python train.py --config=a.yaml > out.log"]
    changed = []
    for name, text in files.items():
        before = code_digest(scripts_in(command))
        (tmp_path / name).write_text(f"{text}\n# edited")
        changed += [name] * (code_digest(scripts_in(command)) != before)
    assert changed == ["train.py", "net.py", "a.yaml"]


@pytest.fixture
def git(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "CI_"))]:
        monkeypatch.delenv(name)

    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        subprocess.run(["git", "-C", tmp_path / "repo", *identity, *arguments], check=True)

    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/net.py").write_text("")
    for step in ("init -qb main", "add net.py", "commit -qm first", "checkout -qb faster"):
        git(*step.split())
    git("commit", "-qm", "faster", "--allow-empty")
    return git


def test_a_history_holds_only_ancestors(make, check, git, tmp_path, monkeypatch):
    def runs(rates, folder="repo"):
        source = git_facts(tmp_path / folder)
        return [make(rate, fields={"source": source}) for rate in rates][-1]

    git("checkout", "-q", "main")
    runs(STEADY)
    (tmp_path / "repo/net.py").write_text("# an experiment")
    assert runs([3 * rate for rate in STEADY]).source["dirty"]
    git("checkout", "-qf", "faster")
    assert check(runs([2 * rate for rate in STEADY] + [1000]), HISTORY).verdict == "fail"
    git("checkout", "-q", "main")
    git("commit", "-qm", "second", "--allow-empty")
    assert check(runs([1000]), HISTORY).verdict == "pass"

    git("commit", "-qm", "third", "--allow-empty")
    git("clone", "-q", "--depth=1", f"file://{tmp_path}/repo", "../shallow")
    assert check(runs([1000], "shallow"), HISTORY).verdict == "pass"
    git("-C", "../shallow", "checkout", "-q", "--detach")
    monkeypatch.setenv("GITHUB_HEAD_REF", "pull-request")
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    assert check(runs([900], "shallow"), HISTORY).verdict == "fail"


@pytest.fixture
def ci_job(make, git, tmp_path, monkeypatch):
    """Store the runs of a CI job, on a new commit in a shallow clone. Gives the last."""
    git("clone", "-q", "--depth=1", f"file://{tmp_path}/repo", "../shallow")

    def ci_job(rates, **variables):
        git("-C", "../shallow", "checkout", "-q", "--orphan", name := f"b{next(numbers)}")
        git("-C", "../shallow", "commit", "-qm", name)
        git("-C", "../shallow", "checkout", "-q", "--detach")
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            source = git_facts(tmp_path / "shallow")
        return [make(rate, fields={"source": source}) for rate in rates][-1]

    numbers = itertools.count()
    return ci_job


def test_a_new_branch_in_a_shallow_clone_starts_no_new_history(ci_job, check, tmp_path):
    ci_job(STEADY, GITHUB_REF_NAME="trunk")
    for rates in ([600], [600] * 6):
        (found,) = check(ci_job(rates, GITHUB_REF_NAME="v2"), HISTORY).judgements
        assert (found.verdict, "fetch-depth: 0" in found.reason) == ("error", True)
    assert check(ci_job([1000], GITHUB_REF_NAME="trunk"), HISTORY).verdict == "pass"
    (event := tmp_path / "event.json").write_text('{"repository": {"default_branch": "trunk"}}')
    for known in ({"GITHUB_EVENT_PATH": str(event)}, {"CI_DEFAULT_BRANCH": "trunk"}):
        runs = [ci_job([rate], GITHUB_REF_NAME="v3", **known) for rate in (600, 1000)]
        assert [check(run, HISTORY).verdict for run in runs] == ["fail", "pass"]


@pytest.mark.parametrize(
    ("branch", "target", "number"),
    [
        ("GITHUB_HEAD_REF", "GITHUB_BASE_REF", "GITHUB_REF_NAME"),
        ("CI_COMMIT_REF_NAME", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME", "CI_MERGE_REQUEST_IID"),
    ],
)
def test_a_fork_s_main_sets_the_level_only_for_itself(ci_job, check, branch, target, number):
    main, fork = {branch: "main"}, {branch: "main", target: "main", number: "4"}
    ci_job(STEADY, **main)
    ci_job([2 * rate for rate in STEADY], **fork)
    runs = [ci_job([1000], **each) for each in (main, fork | {number: "5"}, fork)]
    assert [check(run, HISTORY).verdict for run in runs] == ["pass", "pass", "fail"]


def test_a_setting_that_changes_with_every_job_is_named(make, check):
    def run(rate, value):
        return make(rate, env={"LOGS": value}, fields={"source": {"env": {"LOGS": value}}})

    runs = [run(rate, f"job{number}") for number, rate in enumerate(STEADY)]
    found = [check(each, HISTORY).judgements[0] for each in runs]
    assert [each.verdict for each in found] == ["inconclusive"] * 5 + ["error"]
    for count in (2, 5):
        assert f"{count} run(s) that differ in env.LOGS." in found[count].reason
        assert "`may_differ: [env]`" in found[count].reason
    assert check(run(1000, "job6"), f"{HISTORY}, may_differ: [env]").verdict == "pass"
    # Values that come back are a sweep, whose histories do form.
    assert [check(run(1000, v), HISTORY).verdict for v in ("job0", "new")] == ["inconclusive"] * 2


def test_a_run_records_its_commit_and_git_ignores_its_store(git, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "repo")
    source = run_ok("watch", command=[sys.executable, "net.py"], results="store").source
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert (source["commit"], source["branch"], source["dirty"]) == (head, "faster", False)
    assert source["script"] == code_digest([tmp_path / "repo/net.py"])
    assert not subprocess.check_output(["git", "status", "--porcelain"])
