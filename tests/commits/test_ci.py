"""The pull-request check, its GitHub Action, and gates that know their commits."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from pages import ROOT, Page
from support import cli

import trainmark
from trainmark.core.result import Metric
from trainmark.store import Store, read_verdicts

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
CI_PAGE = Page(ROOT / "docs/gates.md")
PATTERN = r"speed: (\S+) img/s"
BENCH = ["--pattern", PATTERN, "--no-monitors", "--", "sh", "bench.sh"]
NET = """import time, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep({})
        return super().forward(x)

def build():
    return Net(4, 3), torch.randn(8, 4)
"""


@pytest.mark.slow
def test_the_ci_page_s_first_command(repo):
    old = repo.commit({"net.py": NET.format(0.001)})
    repo.git("switch", "-c", "topic")
    new = repo.commit({"net.py": NET.format(0.1)})
    _, *words = CI_PAGE.commands()[0]
    # One pair, since PyTorch is slow to start. The action's test goes on to a verdict.
    done = cli(*words, "--steps", 2, "--warmup", 1, "--forward-only", "--budget", 0.1, "--json")
    found = json.loads(done.stdout)
    assert found["ratio"]["value"] < 1, done.stderr
    assert {"section": "code", "name": "commit", "a": old, "b": new} in found["differences"]


def run_action(folder, scratch, inputs, variables):
    """Its steps as a runner runs them, until one fails. No event has a payload here."""
    values = {
        f"inputs.{key}": inputs.get(key, v.get("default")) for key, v in ACTION["inputs"].items()
    }

    def filled(text):
        return re.sub(r"\$\{\{ (.*?) }}", lambda found: values.get(found[1], ""), text)

    (output := scratch / "output").touch()
    runner = {"GITHUB_OUTPUT": output, "GITHUB_STEP_SUMMARY": scratch / "summary.md"}
    runner |= {
        "RUNNER_TEMP": scratch,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    for step in ACTION["runs"]["steps"]:
        assert "${{" not in step["run"]  # an input would become code
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=folder / filled(step.get("working-directory", ".")),
            env=os.environ
            | runner
            | variables
            | {k: filled(v) for k, v in step.get("env", {}).items()},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            break
        for key, value in re.findall(r"(\w+)=(.*)", output.read_text()):
            values[f"steps.{step.get('id')}.outputs.{key}"] = value
    return done


@pytest.fixture
def pull_request(repo, tmp_path):
    """Runs the action in a clone of depth 1, of a slower branch merged into its target."""
    repo.at_rate(100)
    repo.git("switch", "-c", "topic")
    repo.at_rate(90)
    repo.git("switch", "--detach", "main")
    repo.git("merge", "--no-ff", "topic")
    repo.git("clone", "--depth=1", repo.root.as_uri(), tmp_path / "clone")
    variables = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_SHA": repo.git("rev-parse", "HEAD")}

    def run(inputs, **more):
        inputs = {"options": shlex.join(BENCH)} | inputs
        return run_action(tmp_path / "clone", tmp_path, inputs, variables | more)

    return run


def test_the_action_fails_a_slow_pull_request(pull_request, tmp_path):
    done = pull_request({"junit": "out/speed.xml"})
    assert done.returncode == 1, done.stderr
    assert (
        "| fail | B against A in throughput | - | 0.9000 " in (tmp_path / "summary.md").read_text()
    )
    assert "| ≥ 0.9700 |" in (tmp_path / "summary.md").read_text()
    failure = ElementTree.parse(tmp_path / "clone/out/speed.xml").find(".//failure")
    assert "B is worse than A by more than 3%" in failure.get("message")


def test_the_action_s_other_ends(pull_request):
    done = pull_request({"base": "main", "budget": "0.01", "allow-inconclusive": "true"})
    assert (done.returncode, "::warning::" in done.stdout) == (0, True), done.stderr
    done = pull_request({}, GITHUB_EVENT_NAME="schedule")
    assert (done.returncode, "no base commit" in done.stdout) == (2, True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_action_and_the_page_s_workflows(repo):
    """It reads an action's steps only as those of a workflow."""
    inputs = {key: {"type": "string"} for key in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    workflows = [{"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}]
    for block in CI_PAGE.blocks("yaml"):
        jobs = yaml.safe_load(re.sub(r"\S+/trainmark@\S+", "./", block)).get("jobs")
        workflows += [{"on": "pull_request", "jobs": jobs}] if jobs else []
    repo.write({f".github/workflows/{n}.yml": yaml.dump(w) for n, w in enumerate(workflows)})
    shutil.copy(ROOT / "action.yml", repo.root)
    done = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "uses: ./" in yaml.dump(workflows)


def test_compare_s_files_never_keep_an_earlier_verdict(repo):
    repo.at_rate(100)
    repo.write({"out.md": "pass"})
    done = cli("compare", "--a", "--commit gone", "--b", "", "--markdown", "out.md", *BENCH)
    assert done.returncode == 2
    assert "| error |" in (repo.root / "out.md").read_text()


def test_a_commit_that_cannot_run_shows_the_end_of_its_output(repo):
    repo.commit({"bench.sh": 'seq 1000; echo "SyntaxError: $API_TOKEN" >&2; exit 1'})
    flags = ["--env", "API_TOKEN=abcdefgh", "--markdown", "out.md"]
    cli("compare", "--a", "--commit HEAD", "--b", "--commit HEAD", *flags, *BENCH)
    row = (repo.root / "out.md").read_text().splitlines()[-1]
    assert re.match(r"\| error .* failed\. .*status 1.*SyntaxError", row)
    assert "abcdefgh" not in row


@pytest.fixture
def history(repo):
    """Stores runs of a commit whose real rate is 100, as if they had measured these rates."""

    def history(*rates, **changes):
        repo.write({"gates.yaml": "gates: [{baseline: history, tolerance: 3%}]"})
        good, store = repo.at_rate(100), Store()
        run = trainmark.run(
            "watch", command=BENCH[-2:], pattern=PATTERN, no_monitors=True, results="first"
        )
        store.create()
        for number, rate in enumerate(rates):
            metrics = {"throughput": Metric(rate, run.metrics["throughput"].unit, "higher")}
            name = f"20260101-000000-{number:09}"
            with store.staging() as staging:
                copy = dataclasses.replace(
                    run, id=name, invocation=name, metrics=metrics, **changes
                )
                store.add(copy, staging)
        return good

    return history


@pytest.mark.slow
def test_a_failed_history_gate_prints_a_bisect_command_that_works(repo, history):
    good = history(100, 100.1, 99.9, 100, 100.1, 99.9)
    bad = repo.at_rate(80)
    done = cli("watch", "--gates", "gates.yaml", "--markdown", "out.md", *BENCH)
    assert (done.returncode, f"Commits: {good[:12]}..{bad[:12]}." in done.stderr) == (1, True)
    (command,) = re.findall(r"^trainmark bisect .*", done.stderr, re.M)
    assert f"\n    {command}\n" in (repo.root / "out.md").read_text()
    done = cli(*shlex.split(command)[1:])
    assert (done.returncode, f"First slow commit  {bad}" in done.stdout) == (0, True)


NOISY = (100, 106, 94, 103, 97, 100)


def check(*flags):
    done = cli("check", "--gates", "gates.yaml", "--json", *flags)
    return json.loads(done.stdout)["gates"][0]


def test_a_rerun_against_the_last_good_commit_decides(repo, history, store):
    good = history(*NOISY)
    repo.at_rate(95)
    cli("watch", *BENCH)
    found = check("--rerun", "5m")
    assert f"with {good[:10]} as A" in found["reason"]
    assert found["verdict"] == "fail"
    assert found["value"] / found["reference"] == pytest.approx(0.95)
    assert [each.verdict for each in read_verdicts(store / found["runs"][0])] == ["fail"]
    assert check()["runs"] == found["runs"]  # reruns are no command's last runs


def test_commits_do_not_vouch_for_a_run_whose_software_changed(repo, history):
    history(*NOISY, software={"framework_version": "1.0"})
    repo.at_rate(100)
    cli("watch", *BENCH)
    found = check("--rerun", "0.2")
    assert found["commit_range"]
    assert "Rerun as B" not in found["reason"]


def test_commits_do_not_vouch_for_code_that_they_do_not_hold(repo, history):
    history(*NOISY, source={"commit": repo.at_rate(100), "dirty": False, "script": "another"})
    repo.at_rate(100)
    cli("watch", *BENCH)
    found = check("--rerun", "0.2")
    assert (found["verdict"], "do not reproduce" in found["reason"]) == ("inconclusive", True)


def test_a_rerun_without_a_commit_adds_repeats(repo):
    repo.write({"gates.yaml": "gates: [{min: 100}]", "count": 0})
    script = "n=$(cat count); echo $((n + 1)) > count; echo speed: $((n ? 200 : 120)) img/s"
    cli("watch", "--repeats", 2, *BENCH[:-1], "-c", script)
    assert check("--rerun", "0.000001")["verdict"] == "inconclusive"
    found = check("--rerun", "5m")
    assert (found["verdict"], found["processes"] > 2) == ("pass", True)


def test_a_run_with_hidden_options_is_not_rerun(repo):
    repo.write({"gates.yaml": "gates: [{min: 100}]"})
    script = "[ -e seen ] && echo speed: 200 img/s || echo speed: 120 img/s; touch seen"
    cli("watch", "--repeats", 2, "--env", "API_TOKEN=abcdefgh", *BENCH[:-1], "-c", script)
    found = check("--rerun", "5m")
    assert (found["verdict"], "hidden" in found["reason"]) == ("inconclusive", True)
