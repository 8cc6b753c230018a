import dataclasses
import itertools
from types import SimpleNamespace

import pytest

from trainmark.cli.main import app
from trainmark.core.result import Metric
from trainmark.runner.recorder import Recorder
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan
from trainmark.store import Store

CARD = {"application_memory_clock_mhz": 877, "application_graphics_clock_mhz": 1312}
CARDS = [CARD | {"name": "Tesla V100-SXM2", "uuid": u, "autoboost": False} for u in "ab"]
MACHINE = {
    "hostname": "box",
    "gpus": CARDS,
    "gpu": {"name": "Tesla V100-SXM2", "uuid": "a"},
    "gpu_driver": "570.10",
    "gpu_topology": [[None, {"peer_to_peer": False}], [{"peer_to_peer": True}, None]],
}
SOFTWARE = {"trainmark": "1.10", "commit": "abc", "framework_version": "2.10", "cuda": "12.8"}


@pytest.fixture
def stored():
    """Store a run with a real Spec, as if on two GPUs. Metrics are `name: (value, unit)`."""
    numbers = itertools.count()

    def stored(benchmark="train", options=(), metrics=(), **fields):
        spec = make_spec(benchmark, {"device": "gpu", "devices": 2} | dict(options))
        blank = Recorder(spec, Plan.for_spec(spec), None).finish()
        rate = {
            "throughput": (1234.5678901234567, "images/s", "higher", 1.2e3, 1.3e3, "within_run")
        }
        usual = {"status": "ok", "error": None, "machine": MACHINE, "software": SOFTWARE}
        usual["id"] = f"{blank.id[:16]}{next(numbers):09d}"
        usual["metrics"] = {name: Metric(*m) for name, m in (dict(metrics) or rate).items()}
        result = dataclasses.replace(blank, **usual | fields)
        (store := Store()).create()
        with store.staging() as staging:
            store.add(result, staging)
        return result

    return stored


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        command, bound, _ = app.parse_args(list(arguments), exit_on_error=False)
        status = command(*bound.args, **bound.kwargs)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
