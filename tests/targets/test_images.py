"""Runs in images, through a stand-in engine, and through a real one where there is one."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from support import TINY, TINY_FLAGS, cli, events_of, is_alive, run_ok, start, wait_until

import trainmark
from trainmark.agent.containers import Engine, Mount
from trainmark.agent.image_tags import tag_hint
from trainmark.runner.target_probe import probe_target

ECR = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
PUB = "public.ecr.aws/deep-learning-containers"
QUICK = {"steps": 2, "warmup": 1, "compile": False}


@pytest.mark.parametrize(
    ("image", "framework", "version"),
    [
        (f"{ECR}/tensorflow-training:1.15.5-gpu-py36-cu100-ubuntu18.04", "tensorflow", "1.15.5"),
        (f"{ECR}/mxnet-training:1.6.0-gpu-py27-cu101-ubuntu16.04", "mxnet", "1.6.0"),
        (f"{ECR}/pytorch-training:1.7.1-cpu-py36-ubuntu18.04", "torch", "1.7.1"),
        (
            f"{ECR}/huggingface-tensorflow-training:2.4.1-transformers4.6.1-gpu-py37-cu110",
            "tensorflow",
            "2.4.1",
        ),
        (f"{ECR}/tensorflow-training:2.9.1-gpu-py39-cu112-ubuntu20.04", "tensorflow", "2.9.1"),
        (f"{ECR}/tensorflow-training:2.21-gpu-py312-cu129-amzn2023", "tensorflow", "2.21"),
        (f"{PUB}/pytorch:2.13-cu133-amzn2023-sagemaker", "torch", "2.13"),
        (f"{PUB}/vllm:server-sagemaker-cuda", None, None),
        ("pytorch/pytorch:latest-ubuntu22.04", "torch", None),
        ("nvcr.io/nvidia/pytorch:24.01-py3", "torch", None),
        ("10.0.0.1:5000/tensorflow", "tensorflow", None),
        ("tensorflow/tensorflow:2.16.0rc1@sha256:" + "1" * 64, "tensorflow", "2.16.0"),
        ("python:3.12", None, None),
    ],
)
def test_a_tag_gives_a_hint(image, framework, version):
    assert tag_hint(image) == (framework, version)


def test_each_engine_gets_gpus_in_its_own_way():
    mounts = [Mount('/my, "data"', writable=False)]
    docker = Engine("docker", is_podman=False, is_rootless=False).run_flags(True, 2**34, mounts, {})
    podman = Engine("podman", is_podman=True, is_rootless=True).run_flags(True, 2**34, [], {})
    assert {"--gpus=all", "--shm-size=17179869184", f"--user={os.getuid()}:{os.getgid()}"} < {
        *docker
    }
    assert '--mount=type=bind,"source=/my, ""data""","target=/my, ""data""",readonly' in docker
    assert {"--device=nvidia.com/gpu=all", "--user=0:0"} < {*podman}
    assert not any("ulimit" in flag for flag in podman)  # only root may raise one
    assert not any("gpu" in f for f in Engine("docker", False, False).run_flags(False, 1, [], {}))


@pytest.fixture
def old_image(engine, bare_python, tmp_path, monkeypatch):
    """Its Python is too old for an agent."""
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "tensorflow.py").write_text("print('hello'); __version__ = '1.15.4'")
    (bare_python / "python3").rename(bare_python / "real")
    (bare_python / "python").write_text(
        f'#!/bin/sh\n[ "$1" = -IS ] && exit 1\nexec {bare_python}/real "$@"\n'
    )
    (bare_python / "python").chmod(0o755)
    name = "example.org/tensorflow-training:1.15.5-py36"
    engine.publish(name, PATH=str(bare_python), PYTHONPATH=str(tmp_path / "site"))
    return name


@pytest.mark.slow
def test_a_benchmark_runs_in_an_image_on_a_host(engine, hosts, cifar10, store):
    home = hosts.servers[0].home
    (home / ".profile").write_text(f"export PATH={engine.folder}/bin:$PATH\n")
    (home / "my data").symlink_to(cifar10)
    identity = engine.publish(image := "pytorch/pytorch:1.7.1", MKL_NUM_THREADS="1", NPROC="77")
    options = {"data": "~/my data", "checkpoint_dir": "saved", "engine": "podman"}
    result = run_ok(host="host0", image=image, **options, **TINY, **QUICK)
    assert result.software["environment"]["NPROC"] == "77"
    assert result.software["engine"] == "podman"
    assert result.software["image_id"] == f"sha256:{identity}"
    assert result.software["image_digest"] == f"sha256:{identity[::-1]}"
    assert any("suggests torch 1.7.1, but 2." in note for note in result.notes)
    assert result.spec["data"] == "~/my data"
    (call,) = engine.calls("run")
    assert f"--mount=type=bind,source={cifar10},target={home}/my data,readonly" in call
    assert f"--mount=type=bind,source={home}/saved,target={home}/saved" in call
    assert list((home / "saved").iterdir())
    assert not engine.containers


def test_watch_monitors_the_container_and_asks_it_for_its_framework(engine, old_image, tmp_path):
    value = "a 'b' $(c) \\n %s\nd"
    (tmp_path / "train.py").write_text(
        "import json, os, sys, time\n"
        "held = b'x' * 200_000_000; time.sleep(0.4)\n"
        "print(json.dumps([sys.argv[1], os.environ['TOKEN'], sys.stdin.read()]), flush=True)\n"
        "sys.exit(7)"
    )
    flags = ["--image", old_image, "--env", f"TOKEN={value}", "--json"]
    done = cli("watch", *flags, "--", "python", "train.py", value, cwd=tmp_path, input="typed")
    result = json.loads(done.stdout)
    assert (done.returncode, result["exit_status"]) == (3, 7), done.stderr
    assert json.dumps([value, value, "typed"]) in done.stderr
    assert f"trainmark: Pulling {old_image}\n" in done.stderr
    software = result["software"]
    assert (software["framework"], software["framework_version"]) == ("tensorflow", "1.15.4")
    assert 200e6 < result["metrics"]["peak_memory"]["value"] < 300e6
    assert "TOKEN" not in json.dumps(engine.calls("run"))

    (engine.folder / "in-a-vm").touch()
    hidden = run_ok("watch", command=["python", "-V"], image=old_image)
    assert hidden.value("peak_memory") is hidden.value("cpu_time") is None
    assert hidden.software["framework_version"] == "1.15.4"
    assert [len(engine.calls(verb)) for verb in ("pull", "run")] == [1, 3]  # it was asked once
    assert not engine.containers


def test_an_old_image_is_refused_for_a_benchmark_and_still_probed(old_image):
    found = probe_target({"image": old_image})
    assert (found["device"], found["error"]) == ("cpu", None)
    assert found["software"]["framework_version"] == "1.15.4"
    assert any("no Python 3.10" in line and "watch" in line for line in found["missing"])


def test_the_engines_failures_are_named(engine, old_image, tmp_path, monkeypatch):
    absent = trainmark.run(image="absent:1", quiet=True, **TINY)
    assert absent.status == "failed"
    assert "pull access denied for absent:1" in absent.error
    wrong = trainmark.run(image=old_image, engine_option="--bad-token=hunter2", quiet=True, **TINY)
    assert "status 125. unknown flag: --bad-token=<hidden>" in wrong.error
    assert "hunter2" not in json.dumps(wrong.to_dict())
    with pytest.raises(trainmark.UsageError, match=r"Cannot mount .*nowhere"):
        run_ok(image=old_image, data=tmp_path / "nowhere", **TINY)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(trainmark.UsageError, match="--image needs docker or podman"):
        run_ok(image=old_image, **TINY)


def test_the_container_is_removed_on_every_way_out(engine, old_image):
    program = (
        "import signal, time; signal.signal(2, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    )
    command = "watch", "--image", old_image, "--", "python", "-c", program
    engine.pull(old_image)
    with start(*command) as interrupted, start(*command) as bereft:
        assert interrupted.stdout.readline() == bereft.stdout.readline() == "\n"
        inside = [psutil.Process(int(record.read_text())) for record in engine.containers]
        (agent,) = psutil.Process(bereft.pid).children()
        for number, stopped in ((signal.SIGSTOP, 1), (signal.SIGCONT, 0)):
            interrupted.send_signal(number)
            wait_until(lambda n=stopped: sum(each.status() == "stopped" for each in inside) == n)
        interrupted.send_signal(signal.SIGINT)
        next(line for line in interrupted.stderr if "Ctrl-C again" in line)
        interrupted.send_signal(signal.SIGINT)
        agent.kill()
        interrupted.communicate()
        bereft.communicate()
    assert (interrupted.returncode, bereft.returncode, len(inside)) == (130, 3, 2)
    wait_until(lambda: not any(map(is_alive, inside)) and not engine.containers, 20)


def test_a_container_outlives_its_program_while_there_is_work_in_it(engine, old_image, tmp_path):
    """The shell dies of the signal at once, while its child has yet to save."""
    program = (
        "import os, signal, time; got = []; signal.signal(15, lambda *_: got.append(1))\n"
        "print(flush=True)\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "print('signals:', len(got))"
    )
    flags = ["watch", "--image", old_image, "--", "sh", "-c"]
    engine.pull(old_image)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        left, ended = (start(*flags, f'python -c "$0" {end}', program) for end in ("&", "; :"))
    assert left.stdout.readline() == ended.stdout.readline() == "\n"
    ended.terminate()
    for run, text in ((left, "The program left"), (ended, "Waiting for the program")):
        next(line for line in run.stderr if text in line)
    (tmp_path / "go").touch()
    assert [run.communicate()[0] for run in (left, ended)] == ["signals: 0\n", "signals: 1\n"]
    assert (left.returncode, ended.returncode, engine.containers) == (0, 130, [])


@pytest.mark.slow
def test_ctrl_c_keeps_the_steps_of_a_benchmark_in_an_image(engine, store):
    engine.publish("torch:latest")
    flags = [
        *TINY_FLAGS,
        "--no-compile",
        "--steps",
        10**8,
        "--checkpoint-dir",
        store / "c",
        "--json",
    ]
    with start("run", "--image", "torch:latest", *flags) as launcher:
        wait_until(lambda: any(event["event"] == "block" for event in events_of(store)))
        inside = psutil.Process(int(engine.containers[0].read_text()))
        everything = [inside, *inside.children(recursive=True)]
        launcher.send_signal(signal.SIGSTOP)
        wait_until(lambda: everything[-1].status() == psutil.STATUS_STOPPED)
        launcher.send_signal(signal.SIGCONT)
        launcher.send_signal(signal.SIGINT)
        result = json.loads(launcher.communicate()[0])
    assert result["status"] == "interrupted"
    assert result["metrics"]["loss"]["value"]
    assert len(list(store.glob("c/step-*"))) == 1
    wait_until(lambda: not any(map(is_alive, everything)) and not engine.containers, 20)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["docker", "podman"])
def test_a_real_engine(program):
    image = os.environ.get("TRAINMARK_TEST_IMAGE", "docker.io/pytorch/pytorch:latest")
    inspect = [program, "image", "inspect", image]
    if not shutil.which(program) or subprocess.run(inspect, capture_output=True).returncode:
        pytest.skip(f"needs {program}, with {image} pulled")
    result = run_ok(image=image, engine=program, **TINY, **QUICK)
    watched = run_ok("watch", command=["sleep", "1"], image=image, engine=program)
    for key in ("image_id", "framework_version"):
        assert watched.software[key] == result.software[key]
    listing = [program, "ps", "--all", "--quiet", "--filter=name=trainmark-"]
    assert not subprocess.run(listing, capture_output=True, check=True).stdout


def test_a_commit_is_watched_in_an_image(engine, tmp_path, monkeypatch):
    engine.publish("bench:1")
    (folder := tmp_path / "repo").mkdir()
    monkeypatch.chdir(folder)
    (folder / "bench.sh").write_text("echo old")
    git = "git init && git add . && git -c user.name=A -c user.email=a@example.com commit -m Old"
    subprocess.run(git, shell=True, check=True)
    (folder / "bench.sh").write_text("echo new")
    done = cli("watch", "--commit", "HEAD", "--image", "bench:1", "--", "sh", "bench.sh")
    assert (done.returncode, done.stdout) == (0, "old\n"), done.stderr
    assert not any(str(folder) in word for call in engine.calls("run") for word in call)
