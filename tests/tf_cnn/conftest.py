import io
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from trainmark.data.records.codec import encode_example
from trainmark.tf_cnn import benchmark_cnn


@pytest.fixture(autouse=True)
def on_pytorch(monkeypatch):
    monkeypatch.setenv("TRAINMARK_FRAMEWORK", "torch")


@pytest.fixture
def run_here(monkeypatch):
    """Run through the Python API, and give the lines and what `run` returned."""

    def run_here(model=None, dataset=None, **flags):
        lines = []
        monkeypatch.setattr(benchmark_cnn, "log_fn", lines.append)
        named = {"model": model} if isinstance(model, str) else {}
        params = benchmark_cnn.setup(benchmark_cnn.make_params(**flags, **named))
        bench = benchmark_cnn.BenchmarkCNN(params, dataset, None if named else model)
        bench.print_info()
        return lines, bench.run()

    return run_here


@pytest.fixture
def run_cluster():
    """Start a command for each task, and give the lines of those that print steps."""

    def run_cluster(workers, servers, program=("-m", "trainmark.tf_cnn"), **flags):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            first = f"127.0.0.1:{listener.getsockname()[1]}"
        helper = "controller" if flags.get("variable_update") == "distributed_all_reduce" else "ps"
        flags["worker_hosts"] = ",".join([first] + ["127.0.0.1:1"] * (workers - 1))
        flags["ps_hosts" if helper == "ps" else "controller_host"] = ",".join(
            ["127.0.0.1:1"] * servers
        )
        command = [
            sys.executable,
            *program,
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        tasks = [
            (
                job,
                subprocess.Popen([*command, f"--job_name={job}", f"--task_index={index}"], **pipes),
            )
            for job, count in (("worker", workers), (helper, servers))
            for index in range(count)
        ]
        printed = [(job, *task.communicate(timeout=600), task.returncode) for job, task in tasks]
        assert [code for *_, code in printed] == [0] * len(tasks), printed
        speaker = "worker" if helper == "ps" else "controller"
        assert not any("images/sec" in out for job, out, *_ in printed if job != speaker)
        return [out.splitlines() for job, out, *_ in printed if job == speaker]

    return run_cluster


@pytest.fixture(scope="session")
def black_and_white(tmp_path_factory):
    """TFRecords in which black pictures have the label 0, and white ones 1."""
    folder, rng = tmp_path_factory.mktemp("black-and-white"), np.random.default_rng(0)
    for split, count in (("train", 64), ("validation", 16)):
        with (folder / f"{split}-00000-of-00001").open("wb") as shard:
            for index in range(count):
                jpeg, size = io.BytesIO(), rng.integers(30, 300, 2).tolist()
                Image.new("RGB", size, "white" if index % 2 else "black").save(jpeg, "JPEG")
                shard.write(encode_example(jpeg.getvalue(), index % 2))
    return folder
