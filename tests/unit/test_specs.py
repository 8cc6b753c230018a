import json
import re
from pathlib import Path

import numpy as np
import pytest

from trainmark import UsageError
from trainmark.report.reference import options_page
from trainmark.spec import LISTED_BENCHMARKS, make_spec
from trainmark.spec.plan import Plan
from trainmark.spec.tf_cnn import TfCnnSpec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sise": 3}, "Did you mean batch_size"),
        ({"batch_size": 0}, "--batch-size must be at least 1"),
        ({"batch_size": 2.5}, "--batch-size takes a whole number"),
        ({"batch_size": True}, "--batch-size takes a whole number"),
        ({"forward_only": "no"}, "--forward-only takes true or false"),
        ({"max_time": float("nan")}, "--max-time cannot be nan"),
        ({"data": ""}, "--data cannot be ''"),
        ({"precision": "bf17"}, "Did you mean bf16"),
        ({"env": ["A"]}, "--env: expected KEY=VALUE"),
        ({"min_time": 9, "max_time": 2}, "exceeds --max-time"),
        ({"steps": 5, "epochs": 1}, "--epochs and --steps cannot be used together"),
        ({"cache": True}, "--cache needs --data"),
        ({"optimizer": "adam", "momentum": 0.5}, "--momentum needs --optimizer momentum"),
        ({"forward_only": True, "learning_rate": 1}, "--learning-rate needs training"),
        ({"loss_scale": 8}, "--loss-scale needs training with --precision fp16"),
        ({"schedule": "cosine"}, "needs --steps, --epochs or --lr-period"),
        ({"lr_warmup": "5 weeks"}, "--lr-warmup: expected steps"),
        ({"checkpoint_dir": "x", "repeats": 2}, "every process would write to x"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make_spec("train", options)


def test_values_take_their_declared_types():
    spec = make_spec(
        "train",
        {
            "batch_size": np.int64(4),
            "data": Path("x"),
            "device": "CPU",
            "with_": "a",
            "label": {"n": 1},
        },
    )
    assert (spec.batch_size, spec.data, spec.device) == (4, "x", "cpu")
    assert (spec.with_, spec.label) == (("a",), {"n": "1"})


@pytest.mark.parametrize("benchmark", LISTED_BENCHMARKS)
def test_a_spec_survives_json(benchmark):
    spec = make_spec(
        benchmark,
        ({"data": "a b"} if benchmark == "input" else {}) | {"env": ["A=b=c"], "with": ["x>=1"]},
    )
    assert make_spec(benchmark, json.loads(json.dumps(spec.to_options()))) == spec


def test_a_record_holds_no_secret():
    options = {
        "env": ["TOKEN=hunter2", "OMP_NUM_THREADS=3"],
        "with": "x @ https://u:hunter2@h/x?k=hunter2",
    }
    record = make_spec("train", options).to_record()
    assert "hunter2" not in json.dumps(record)
    assert record["env"] == {"TOKEN": "<hidden>", "OMP_NUM_THREADS": "3"}


def test_the_options_page_is_current():
    page = Path(__file__).parents[2] / "docs/reference/options.md"
    assert page.read_text() == options_page(), "run `make docs`"


def test_tf_cnn_options_travel_as_training_and_are_recorded_by_every_run():
    plain, theirs = make_spec("train", {}), TfCnnSpec(report_every=5)
    assert "report_every" not in plain.to_options()
    assert make_spec(theirs.benchmark, theirs.to_options()) == theirs
    records = [Plan.for_spec(spec).record(spec) for spec in (plain, theirs)]
    assert records[0] | {"report_every": 5} == records[1]
