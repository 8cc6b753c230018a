import dataclasses
import itertools
import json
import statistics

import pytest

from trainmark.core.result import Metric, Result
from trainmark.gates.files import load_gates
from trainmark.gates.judge import judge
from trainmark.spec import make_spec
from trainmark.store import Store

MACHINE = {"hostname": "one", "cpu_model": "Xeon", "usable_cores": 8, "gpu": None}


@pytest.fixture
def make(store):
    """Store a training run whose processes had these values."""
    numbers = itertools.count()

    def make(*values, metric="throughput", version="2.4.0", machine=(), within=None, **options):
        fields = dict(options.pop("fields", {}))  # of the Result, even if an option has that name
        own = {field.name for field in dataclasses.fields(Result)} - {"model", "data"}
        fields |= {key: options.pop(key) for key in own & options.keys()}
        machine = dict(machine) | fields.pop("machine", {})
        asked = options.pop("asked", {})  # where that is not what it ran with
        spec = make_spec("train", {"model": "resnet50", "device": "cpu"} | options).to_record()
        figure = Metric(statistics.fmean(values), "s", "lower")
        if metric == "throughput":
            kind = "between_runs" if len(values) > 1 else within and "within_run"
            rate = statistics.harmonic_mean(values)
            figure = Metric(rate, "images/s", "higher", *(within or (None, None)), kind)
        name = f"20260101-000000-{next(numbers):09x}"
        result = Result(
            id=name,
            started="2026-01-01T00:00:00.000Z",
            invocation=name,
            benchmark="train",
            status="ok",
            spec=spec,
            requested=spec | asked,
            labels=spec["label"],
            metrics={metric: figure},
            repeats=[{metric: value} for value in values],
            machine=MACHINE | machine,
            software={"framework_version": version},
        )
        result = dataclasses.replace(result, **fields)
        (store / result.id).mkdir(parents=True)
        (store / result.id / "result.json").write_text(json.dumps(result.to_dict()))
        return result

    return make


@pytest.fixture
def gate_file(tmp_path):
    def gate_file(*gates):
        file = tmp_path / "gates.yaml"
        file.write_text("gates:\n" + "".join(f"  - {{{gate}}}\n" for gate in gates))
        return file

    return gate_file


@pytest.fixture
def check(gate_file):
    def check(results, *gates, again=None):
        runs = results if isinstance(results, list) else [results]
        return judge(runs, load_gates(gate_file(*gates)), Store(), pytest.fail, again)

    return check
