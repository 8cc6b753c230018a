from pathlib import Path

import jsonschema
import pytest
import yaml

from trainmark.core.result import Metric, Result
from trainmark.gates.files import GATES_SCHEMA, load_gates
from trainmark.gates.judge import judge
from trainmark.store import Store

FILE = Path(__file__).parents[2] / "examples/aws-gates.yaml"
GATES = load_gates(FILE)

TF_MODELS = ("inception3", "rcnn_resnet101_kitti", "resnet50_v2", "mnist", "ssd_resnet50_coco")
TF_LATENCIES = {
    ("cpu", "1.15.5"): (0.06, 0.65, 0.35, 0.00045, 0.4),
    ("cpu", "2.3.1"): (0.06, 0.65, 0.35, 0.00045, 0.4),
    ("cpu", "2.4.0"): (0.11, 2.1, 0.35, 0.001, 1.2),
    ("cpu", "2.10.0"): (0.11, 2.1, 0.35, 0.001, 1.2),
    ("gpu", "2.10.0"): (0.04, 0.06, 0.014, 0.0024, 0.1),
}
TORCH_MILLISECONDS = {
    "resnet18": (80, 7.5),
    "mobilenet_v2": (60, 13),
    "googlenet": (120, 18),
    "densenet121": (200, 40),
    "inception3": (250, 30),
    "bert_128": (300, 20),
}


def rows():
    """The framework, its version, the device, the run's other facts, the metric and its limit."""
    for data in (None, "/imagenet"):
        facts = {"model": "resnet50", "data": data}
        for version, limit in (("1.15.5", 5000), ("2.0.0", 7000), ("2.12.1", 7000)):
            yield "tensorflow", version, "cpu", facts, {"throughput": 50}
            yield "tensorflow", version, "gpu", facts, {"throughput": limit}
    cifar = {"model": "resnet18_v2", "dataset": "cifar10"}
    yield "mxnet", "1.6.0", "cpu", cifar, {"throughput": 1000}
    yield "mxnet", "1.6.0", "gpu", {"model": "resnet50_v2"}, {"throughput": 4500}
    yield "torch", "1.7.1+cu110", "gpu", {"model": "resnet50"}, {"throughput": 2400}
    script = {"benchmark": "watch", "dataset": "imagenet"}
    yield "torch", "1.7.1", "gpu", script, {"epoch_time": 660}
    yield "mxnet", "1.6.0", "gpu", script, {"epoch_time": 120, "accuracy": 0.9}
    for device, nodes, limit in (
        ("cpu", 1, 30),
        ("cpu", 4, 20),
        ("gpu", 1, 2500),
        ("gpu", 4, 2500),
    ):
        facts = {"benchmark": "watch", "platform": "sagemaker", "nodes": nodes}
        yield "tensorflow", "2.9.1", device, facts, {"throughput": limit}
    for device, limit in (("cpu", 100), ("gpu", 4500)):
        yield "mxnet", "1.6.0", device, {"forward_only": True}, {"throughput": limit}
    for (device, version), limits in TF_LATENCIES.items():
        for model, limit in zip(TF_MODELS, limits, strict=True):
            facts = {"forward_only": True, "model": model}
            yield "tensorflow", version, device, facts, {"step_time_p99": limit}
    for model, limits in TORCH_MILLISECONDS.items():
        for device, limit in zip(("cpu", "gpu"), limits, strict=True):
            facts = {"forward_only": True, "model": model}
            yield "torch", "1.7.1", device, facts, {"step_time_p99": limit / 1000}


def outcome(framework, version, device, facts, limits, margin):
    spec = {"framework": framework, "device": device, "forward_only": False} | facts
    run = Result(
        id="run",
        started="",
        benchmark=spec.pop("benchmark", "train"),
        status="ok",
        spec=spec,
        requested=spec,
        software={"framework_version": version},
        metrics={
            name: Metric(limit * (1 - margin if "time" in name else 1 + margin), "")
            for name, limit in limits.items()
        },
    )
    return judge([run], GATES, Store(), pytest.fail)


@pytest.mark.parametrize(("margin", "verdict"), [(0.001, "pass"), (-0.001, "fail")])
def test_each_side_of_every_limit(margin, verdict):
    used = set()
    for row in rows():
        found = outcome(*row, margin).judgements
        assert [each.verdict for each in found] == [verdict] * len(row[-1]), row
        used |= {each.gate for each in found}
    assert len(used) == len(GATES)


def test_a_version_or_a_workload_without_a_row_is_an_error():
    for version, model in (("0.4.1", "resnet50"), ("1.7.1", "vgg16")):
        found = outcome("torch", version, "gpu", {"model": model}, {"throughput": 9000}, 0)
        assert found.verdict == "error"


def test_the_schema_accepts_it():
    jsonschema.validate(yaml.safe_load(FILE.read_text())["gates"], GATES_SCHEMA)
