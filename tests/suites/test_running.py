import json
import signal
import subprocess
import sys

import pytest
import sshd
from support import cli, start, wait_until

from trainmark.cli.suite import command
from trainmark.core.errors import RunError
from trainmark.runner.target_probe import TargetInfo
from trainmark.spec import make_spec
from trainmark.store import Store
from trainmark.suites import conditions
from trainmark.suites.conditions import Conditions


def stored(store):
    return list(Store(store).results(pytest.fail))


def test_a_failure_stops_nothing_and_resuming_repeats_only_that(suite_file, store, tmp_path):
    flag = tmp_path / "mended"
    file = suite_file(f"""
        defaults: {{no_monitors: true}}
        runs:
          - command: [test, -e, {flag}]
          - command: {flag}
          - {{benchmark: train, real_data: imagenet}}
          - command: [sh, -c, 'echo "rate 5 $WORD"']
            pattern: rate (\\d+)
            env: {{WORD: "it's $(id) here"}}
        gates:
          - {{where: {{pattern: 'rate (\\d+)'}}, metric: throughput, min: 4}}
    """)
    first = cli("suite", file, "--json")
    results = json.loads(first.stdout)
    assert first.returncode == 3
    assert [result["status"] for result in results] == ["failed", "failed", "ok"]
    assert "Cannot run" in results[1]["error"]
    assert "It needs real data: --data imagenet=DIR" in first.stderr
    assert (store / results[2]["id"] / "worker-0.log").read_text() == "rate 5 <hidden>\n"

    flag.write_text("#!/bin/sh\n")
    flag.chmod(0o755)
    second = cli("suite", file, "--resume", "--json")
    assert second.returncode == 0, second.stderr
    assert json.loads(second.stdout)[2] == results[2]
    assert len(stored(store)) == 5
    assert cli("check", "--gates", file).returncode == 0

    # A command that is refused leaves no run, and the earlier ones must not pass for it.
    assert cli("suite", file, "--repeats", "many").returncode == 2
    assert cli("check", "--gates", file).returncode == 3


def test_resuming_reruns_only_entries_whose_code_changed(suite_file, store, tmp_path, monkeypatch):
    def resume():
        done = cli("suite", file, "--resume")
        lines = [line for line in done.stderr.splitlines() if "runs again" in line]
        return done.returncode, len(stored(store)), " ".join(lines)

    def commit():
        for step in ("init -q", "add one.sh two.sh nightly.yaml", "commit -qm next"):
            identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
            subprocess.run(["git", *identity, *step.split()], check=True)

    monkeypatch.chdir(tmp_path)
    file = suite_file("""
        defaults: {no_monitors: true, pattern: 'rate (\\d+)'}
        runs: [{name: one, command: sh one.sh --sort-key up}, {name: two, command: sh two.sh}]
        gates: [{min: 40}]
    """)
    for name in ("one.sh", "two.sh"):
        (tmp_path / name).write_text("echo rate 50")
    commit()
    assert resume() == (0, 2, "")
    (tmp_path / "two.sh").write_text("echo rate 30")
    file.write_text(file.read_text() + "# edited")
    status, count, why = resume()
    assert (status, count, "two runs again: its script has changed" in why) == (1, 3, True)
    file.write_text(file.read_text().replace("key up", "key down"))
    status, count, why = resume()
    assert (count, "one runs again: its command has changed" in why) == (4, True)
    commit()
    status, count, why = resume()
    assert (status, count, why.count("its commit has changed")) == (1, 6, 2)


def test_a_mistake_in_the_last_run_is_found_before_the_first(suite_file, store):
    done = cli("suite", suite_file("runs:\n- command: 'true'\n- {benchmark: train, modl: x}"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "line 3: Unknown key 'modl'. Did you mean model" in done.stderr
    assert not list(store.glob("[0-9]*"))


@pytest.mark.slow
def test_runs_that_a_target_does_not_suit_are_skipped_with_the_reason(suite_file, store):
    file = suite_file("""
        runs:
          - {benchmark: train, only: {device: gpu}}
          - {benchmark: train, only: {framework_version: "<2.4"}}
          - {benchmark: train, devices: 256, only: {enough_devices: true}}
          - {command: 'true', only: {device: cpu, framework: torch, framework_version: ">=2.4"}}
    """)
    done = cli("suite", file)
    assert done.returncode == 0, done.stderr
    for reason in ("It is for GPUs", "It is for torch <2.4, and this target has 2.", "256 cores"):
        assert reason in done.stdout
    assert [result.benchmark for result in stored(store)] == ["watch"]


def test_a_suite_that_runs_nothing_does_not_succeed(suite_file):
    with pytest.raises(RunError, match="Every run of the suite was skipped"):
        command(str(suite_file("runs: [{benchmark: train, real_data: imagenet}]")))


def test_only_suitable_hosts_are_admitted_and_one_that_was_down_is_probed_again(monkeypatch):
    cards, probed = {"big": [{"uuid": "GPU-a"}], "small": []}, []

    def probe_target(options, *_):
        probed.extend(options["host"])
        gpus = cards.get(options["host"][0])
        machine, error = {"gpus": gpus or [], "usable_cores": 2}, "down" if gpus is None else None
        return TargetInfo.of({"error": error, "machine": machine, "software": {}})

    def admit(**options):
        spec = make_spec("train", {"host": ["big", "small", "late"], **options})
        return target_probe.admit(spec, Conditions(device="gpu"), lambda event: None)

    monkeypatch.setattr(conditions, "probe_target", probe_target)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    target_probe, why = (
        conditions.TargetProbe(),
        "small: It is for GPUs, and this target uses none.",
    )
    assert admit(each=True) == (("big", "late"), [why])  # whose run will say what is wrong
    cards["late"] = []
    assert (admit(each=True).hosts, admit().hosts) == (("big",), None)
    assert sorted(probed) == ["big", "late", "late", "small"]


def test_ctrl_c_ends_the_whole_suite(suite_file, store):
    file = suite_file("runs: [{command: [sh, -c, 'echo go; sleep 60']}, {command: 'true'}]")
    with start("suite", file, "--json") as process:
        wait_until(lambda: any(store.glob("*/worker-0.log")))
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate()
    assert process.returncode == 130
    assert [result["status"] for result in json.loads(printed)] == ["interrupted"]


@pytest.mark.slow
def test_two_hosts_killed_half_way_resumed_and_exported(suite_file, store, tmp_path):
    file = suite_file(f"""
        defaults: {{model: trivial, dataset: cifar10, batch_size: 4, steps: 3, warmup: 1}}
        targets:
          fleet: {{host: [host0, host1], each: true, python: {sys.executable}}}
          cluster: {{host: [host0, host1]}}
        runs:
          - {{benchmark: train, targets: fleet, matrix: {{framework: [torch, jax]}}}}
          - {{benchmark: train, targets: cluster}}
    """)
    with sshd.serving(tmp_path / "ssh", count=2) as hosts:
        with start("suite", file) as process:
            wait_until(lambda: len(list(store.glob("*/events.jsonl"))) == 4)
            process.kill()
        before = [result.id for result in stored(store) if result.status == "ok"]
        done = cli("suite", file, "--resume", "--json")
        assert done.returncode == 0, done.stderr
        wait_until(lambda: not any("boot" in str(p.cmdline()) for p in hosts.servers[0].sessions()))
    results = json.loads(done.stdout)
    assert sorted(result["id"] for result in results[:2]) == before
    assert [(r["software"]["framework"], r["spec"]["host"]) for r in results] == [
        *((framework, [host]) for framework in ("torch", "jax") for host in ("host0", "host1")),
        ("torch", ["host0", "host1"]),
    ]
    assert len(results[-1]["ranks"]) == 2
    assert cli("results", "export", "--output", tmp_path / "all.json").returncode == 0
    cli("import", tmp_path / "all.json", "--results", tmp_path / "copy")
    assert stored(tmp_path / "copy") == stored(store)
