"""What `--mlperf-log` says that a run was."""

import json

import pytest

from trainmark.core.events import ProcessStarted, Work
from trainmark.interop.mlperf import write_mlperf_log


@pytest.mark.parametrize(
    ("model", "dataset", "benchmark"),
    [
        ("resnet50", "imagenet", "resnet"),
        ("resnet50", "cifar10", None),
        ("resnet50_v2", "imagenet", None),
        ("my_resnet.py:tiny", "imagenet", None),
    ],
)
def test_only_mlperfs_own_resnet_gets_its_name(stored, tmp_path, model, dataset, benchmark):
    pytest.importorskip("mlperf_logging")
    options = {"model": model, "dataset": dataset, "batch_size": 2}
    result = stored(options=options, data={"examples": 8, "eval_examples": 4})
    events = [ProcessStarted(time=1), Work("images", time=2, epoch=0)]
    write_mlperf_log(log := tmp_path / "log", result, events)
    lines = (json.loads(line.removeprefix(":::MLLOG ")) for line in log.read_text().splitlines())
    logged = {line["key"]: line["value"] for line in lines}
    assert (logged["submission_benchmark"], logged["model_name"]) == (benchmark, model)
