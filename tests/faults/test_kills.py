"""`kill -9` at random moments."""

import contextlib
import json
import random
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest
from support import TINY_FLAGS, cli, is_alive, start, wait_until

from trainmark.core.events import ResourceUsage, of_type
from trainmark.store import Store, read_events


@pytest.fixture
def ours(monkeypatch):
    """The processes that this test has started, found by a variable, so orphans too."""
    monkeypatch.setenv("KILL_TEST", mark := uuid.uuid4().hex)

    def ours():
        every = psutil.process_iter(["environ"])
        return [
            p for p in every if (p.info["environ"] or {}).get("KILL_TEST") == mark and is_alive(p)
        ]

    return ours


def kill_at_random(ours, command, has_begun, seconds, times):
    """The command, or any one process below it."""
    rng = random.Random(0)
    for turn in range(times):
        with start(*command) as run:
            wait_until(lambda turn=turn: has_begun(turn))
            time.sleep(rng.random() * seconds)
            with contextlib.suppress(psutil.NoSuchProcess):
                top = psutil.Process(run.pid)
                below = top.children(recursive=True) if turn % 2 else []
                rng.choice(below or [top]).kill()
            _, errors = run.communicate(timeout=60)
        assert "Traceback" not in errors
        wait_until(lambda: not ours(), seconds=10)


def test_a_killed_watch_leaves_a_readable_store_and_no_half_result(ours, store):
    script = "echo total images/sec: 100; sleep 0.1"
    command = ["watch", "--repeats", 2, "--", "sh", "-c", script]
    kill_at_random(ours, command, lambda turn: len(Store().ids()) > turn, 0.6, times=4)
    results = list(Store().results(pytest.fail))
    assert {result.status for result in results} - {"ok"}
    for result in (result for result in results if result.status == "ok"):
        ends = [e.status for e in of_type(ResourceUsage, read_events(store / result.id))]
        assert (ends, result.value("throughput")) == ([0, 0], pytest.approx(100))
    assert cli("report", "--format", "markdown").stderr == ""


@pytest.mark.slow
def test_a_killed_job_leaves_nothing_running_and_resumes(ours, tmp_path):
    saved = tmp_path / "saved"
    flags = ["run", *TINY_FLAGS, "--devices", 2, "--checkpoint-dir", saved, "--checkpoint-keep", 1]
    command = [*flags, "--steps", 10**9, "--checkpoint-every", 1]

    def has_begun(turn):
        """The first two are killed while they start, and the others while they save."""
        runs = Store().ids()
        events = Store().path / runs[-1] / "events.jsonl" if len(runs) > turn else None
        return events and events.exists() and (turn < 2 or '"block"' in events.read_text())

    kill_at_random(ours, command, has_begun, 1.5, times=4)
    assert {result.status for result in Store().results(pytest.fail)} <= {"incomplete", "failed"}
    done = cli(*flags, "--steps", 2, "--warmup", 2, "--json")
    assert any("Resumed from step" in note for note in json.loads(done.stdout)["notes"])
    assert "Warming up: step" in done.stderr
    assert [file.name[:5] for file in sorted(saved.iterdir())] == [".lock", "step-"]


WRITERS = {
    "checkpoint": """
from trainmark.training.checkpoints import CheckpointFolder, Header, np
header = Header(model="m", fingerprint="f", optimizer="sgd", seed=0, batch_size=1)
folder = CheckpointFolder(sys.argv[1], header)
folder.claim()
folder.save(header, {"w": np.ones(2**16)}, keep=1)
""",
    "cache": """
from trainmark.data import Pipeline, PipelineOptions, open_dataset
options = PipelineOptions(batch_size=2, image_size=32, training=True, cache=sys.argv[1])
Pipeline(open_dataset(sys.argv[2]), options)
""",
    "store": """
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan
from trainmark.store import Store
from trainmark.runner.recorder import Recorder
Recorder(make_spec("train", {}), Plan(), Store(sys.argv[1]))
""",
}
# The kernel then kills the writer in the middle of its file.
LIMIT = """
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""


@pytest.mark.parametrize("writer", WRITERS)
def test_a_kill_within_a_write_leaves_nothing_in_the_way(tmp_path, image_folder, writer):
    for limit, status in ((LIMIT, -signal.SIGXFSZ), ("", 0)):
        script = f"import resource, signal, sys{limit}{WRITERS[writer]}"
        command = [sys.executable, "-B", "-c", script, tmp_path, image_folder]
        assert subprocess.run(command, check=False).returncode == status
    if writer == "store":
        assert len(list(Store(tmp_path).results(pytest.fail))) == 1
    else:
        assert sum(not file.name.endswith(".lock") for file in tmp_path.rglob("*")) == 1
