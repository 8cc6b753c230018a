import json
import os
import shutil
import socket
import subprocess
import sys
import uuid

import psutil
import pytest
from support import COMMAND, TINY_FLAGS, cli, events_of, is_alive, module_with, run_ok, wait_until

from trainmark import UsageError
from trainmark.launchers.external import launcher_options

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_hosts(flags, prefixes=((), ()), address="127.0.0.1", second=()):
    meeting = ["--hosts-count", 2, "--rendezvous", f"{address}:{free_port()}", "--json"]
    commands = [
        [*prefix, *COMMAND, "run", *flags, *meeting, "--host-rank", rank, *second[: rank * 99]]
        for rank, prefix in enumerate(prefixes)
    ]
    return [subprocess.Popen(list(map(str, command)), **PIPES) for command in commands]


def finish(hosts):
    return [(*host.communicate(timeout=120), host.returncode) for host in hosts]


def wait_for_steps(store):
    wait_until(lambda: any(event["event"] == "block" for event in events_of(store)))


@pytest.fixture
def namespaces():
    """Two hosts of our own, joined by one link: the prefix that runs a command on each."""
    names = [f"trainmark-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    script = [
        f"netns add {names[1]}",
        f"link add wire netns {names[0]} type veth peer wire netns {names[1]}",
    ]
    for number, name in enumerate(names, 1):
        steps = [f"addr add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up"]
        script += [f"-n {name} {step}" for step in steps]
    try:
        for line in script:
            subprocess.run(["ip", *line.split()], check=True)
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize(
    "strategy", ["allreduce", pytest.param("replicated_server", marks=pytest.mark.slow)]
)
def test_two_hosts_give_one_result(namespaces, store, strategy):
    common = ["--model", "trivial", "--dataset", "cifar10", "--steps", 5, "--warmup", 0]
    flags = [*common, "--devices", 2, "--batch-size", 3, "--strategy", strategy]
    first, second = finish(start_hosts(flags, namespaces, "192.0.2.1"))
    assert (first[2], second[2], second[0]) == (0, 0, ""), first[1] + second[1]
    result = json.loads(first[0])
    assert [folder.name for folder in store.glob("[0-9]*")] == [result["id"]]
    assert (len(result["ranks"]), result["metrics"]["samples"]["value"]) == (4, 60)
    alone = run_ok(model="trivial", dataset="cifar10", steps=5, warmup=0, batch_size=12)
    assert result["metrics"]["loss"]["value"] == pytest.approx(alone.value("loss"), abs=1e-5)


@pytest.mark.slow
def test_a_cut_link_ends_in_a_time_out_on_both_hosts(namespaces, store):
    hosts = start_hosts(
        [*TINY_FLAGS, "--steps", 10**9, "--peer-timeout", 15], namespaces, "192.0.2.1"
    )
    wait_for_steps(store)
    subprocess.run([*namespaces[1], "ip", "link", "set", "wire", "down"], check=True)
    for (_, errors, code), other in zip(finish(hosts), (1, 0), strict=True):
        assert (code, f"timeout: Host {other} went silent" in errors) == (3, True), errors


@pytest.mark.parametrize("rank", [0, 1])
def test_a_host_that_never_joins_is_named(rank):
    meeting = ["--hosts-count", 2, "--host-rank", rank, "--rendezvous", f"127.0.0.1:{free_port()}"]
    done = cli("run", *TINY_FLAGS, *meeting, "--peer-timeout", 2, "--json")
    assert (done.returncode, f"timeout: Host {1 - rank} did not join" in done.stderr) == (3, True)


def test_hosts_with_different_specs_refuse_to_start():
    for _, errors, code in finish(start_hosts(TINY_FLAGS, second=("--seed", 7))):
        assert (code, "--seed is 0 on host 0, but 7 on host 1" in errors) == (2, True), errors


def test_an_error_on_one_host_is_shown_on_the_other(model_file):
    failing = "self.steps == 3 and torch.distributed.get_rank() == 1 and {}['my fault']"
    for _, errors, code in finish(start_hosts(["--model", model_file(module_with(failing))])):
        assert (code, "Rank 1: KeyError: 'my fault'" in errors) == (3, True), errors


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_ends_the_job(store, victim):
    hosts = start_hosts([*TINY_FLAGS, "--steps", 10**9])
    wait_for_steps(store)
    tree = [each for host in hosts for each in psutil.Process(host.pid).children(recursive=True)]
    hosts[victim].kill()
    wait_until(lambda: not any(map(is_alive, tree)), seconds=10)
    _, errors, code = finish(hosts)[1 - victim]
    assert (code, f"Lost host {victim}" in errors) == (3, True), errors


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_under_another_launcher(launcher):
    if launcher == "torchrun":
        where = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        prefix = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            "2",
            *where,
            "--no-python",
        ]
    elif shutil.which("ompi_info"):
        as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
        prefix = ["mpirun", *as_root, "--oversubscribe", "--host", "localhost:2", "-n", "2"]
    else:
        pytest.skip("needs Open MPI")
    flags = [*TINY_FLAGS, "--steps", "3", "--repeats", "2", "--json"]
    done = subprocess.run([*prefix, *COMMAND, "run", *flags], **PIPES)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"]["samples"]["value"] == 2 * 3 * 2 * 4


def test_sruns_variables():
    script = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    assert launcher_options(script, None) == {}
    step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_STEP_ID": "0"}
    task = script | step | {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    assert launcher_options(task, "node:1") == {
        "hosts_count": 8,
        "host_rank": 5,
        "local_size": 4,
        "local_rank": 1,
        "rendezvous": "node:1",
    }
    with pytest.raises(UsageError, match="--rendezvous"):
        launcher_options(task, None)
