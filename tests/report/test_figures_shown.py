"""What a summary and a table show of a Result: its main figure, its units and its workload."""

import dataclasses
import io
import json
from pathlib import Path

import pytest
from rich.console import Console

from trainmark.cli.results import list_runs, show
from trainmark.core.events import PeakUsed
from trainmark.core.result import Metric, Peak, Result
from trainmark.diagnosis import diagnose
from trainmark.interop.tables import flat_row
from trainmark.report.entries import entries_of, markdown
from trainmark.report.figures import metric_rows
from trainmark.report.suite import _figure
from trainmark.report.summary import print_summary
from trainmark.report.tables import print_sweep
from trainmark.results.process import Process
from trainmark.spec import make_spec

RATE = Metric(200.0, "images/s", "higher", 196.0, 204.0, "within_run")
USAGE = {
    "throughput": Metric(None, "samples/s", "higher"),
    "wall_time": Metric(2.5, "s", "lower"),
    "peak_memory": Metric(2**30, "bytes", "lower"),
}


def result_of(metrics=None, **fields):
    spec = make_spec("train", {"model": "lenet", "batch_size": 8}).to_record()
    usual = {"benchmark": "train", "status": "ok", "spec": spec, "requested": spec}
    identity = {"id": "20260101-000000-000abcdef", "started": "2026-01-01T00:00:00Z"}
    return Result(**identity | usual | fields, metrics=metrics or {"throughput": RATE})


def with_diagnosis(result, events):
    return dataclasses.replace(result, diagnosis=diagnose(result, [Process(events)]))


def printed(what, show=print_summary):
    out = Console(file=io.StringIO(), width=300, markup=False)
    show(out, what, Path("store"))
    return " ".join(out.file.getvalue().split())


def put(store, result):
    (store / result.id).mkdir(parents=True)
    (store / result.id / "result.json").write_text(json.dumps(result.to_dict()))


@pytest.mark.parametrize(
    ("own", "text"),
    [
        ({}, "wall time 2.50 s"),
        ({"bleu": Metric(0.0, ""), "size": Metric(3, "")}, "bleu 0"),
        (
            {"eval_accuracy": Metric(3.3, "score"), "time_to_train": Metric(5400.0, "s", "lower")},
            "time to train 5,400 s",
        ),
    ],
)
def test_a_result_without_a_rate_shows_its_main_figure_everywhere(store, capsys, own, text):
    result = result_of(USAGE | own, benchmark="watch", spec={"command": ["./x"]})
    put(store, result)
    list_runs()
    tables = [
        capsys.readouterr().out,
        markdown(entries_of([(result, None)], pytest.fail), []),
        printed([result], print_sweep),
    ]
    assert all(text in each and "Result" in each and "Throughput" not in each for each in tables)
    assert f"{text} no interval" in printed(result)
    assert _figure(result) == text
    assert "no interval" not in printed(dataclasses.replace(result, status="failed"))


@pytest.mark.parametrize(
    ("figures", "unit", "value", "interval"),
    [
        ((0.495, 0.479, 0.511), "fraction", "49.5%", "47.9% to 51.1%"),
        ((0.0205, 0.02, 0.021), "s", "20.5 ms", "20.0 to 21.0 ms"),
        ((0.99, 0.9, 1.1), "s", "990 ms", "900 to 1,100 ms"),
        ((2**30, 2**29, 2**31), "bytes", "1.00 GiB", "0.500 to 2.00 GiB"),
        ((200.0, 196.0, 204.0), "images/s", "200 images/s", "196 to 204 images/s"),
    ],
)
def test_an_interval_is_in_the_unit_of_its_value(figures, unit, value, interval):
    metric = Metric(figures[0], unit, None, *figures[1:], "within_run")
    rows = metric_rows(result_of({"any": metric}))
    assert rows == [("any", value, f"{interval}, within the run")]


def test_the_summary_says_what_an_interval_covers():
    counts = {"steps": Metric(60, "steps"), "seconds": Metric(3.02, "s")}
    assert "covers only the 60 steps and 3.02 s" in printed(
        result_of({"throughput": RATE} | counts)
    )
    assert "covers only" not in printed(result_of({"throughput": Metric(1.0, "x/s")} | counts))


@pytest.mark.parametrize("share", [0.5, 1.19])
def test_a_share_shows_its_peak_and_is_doubted_over_it(share):
    peak = {"value": 80.0, "unit": "GFLOP/s", "measured": "2026-03-04T05:06:07Z"}
    released = result_of({"throughput": RATE, "mfu": Metric(share, "fraction")})
    result = with_diagnosis(released, [PeakUsed(Peak.of(peak))])
    behind = "80.0 GFLOP/s, the peak of `run matmul` on 2026-03-04 05:06 UTC"
    assert f"MFU {share:.1%} of {behind}" in printed(result)
    assert f"MFU {share:.1%} of a peak that this run did not record" in printed(released)
    stencil = with_diagnosis(result_of({"bandwidth_share_fp32": Metric(share, "fraction")}), [])
    for each in (result, stencil):
        assert [doubt.kind for doubt in each.diagnosis.doubts] == (
            ["over_peak"] if share > 1 else []
        )


def test_the_model_the_classes_and_the_commit_are_shown(store, capsys):
    shapes = {f"images[{index}]": [3, 30, 40] for index in range(10)}
    result = result_of(
        {"throughput": RATE, "loss": Metric(2.25, "nats")},
        model={"input_shapes": shapes, "loss": "cross-entropy"},
        data={"classes": 30, "class_names": list("abcdefghijklmnopqrst")},
        source={"commit": "0123abcd", "dirty": False},
    )
    result.spec["optimizer"] = "momentum"  # as the worker resolves it
    put(store, result)
    show()
    text = " ".join(capsys.readouterr().out.split())
    for expected in (
        "Shapes images[0] 3×30×40, images[1]",
        "images[7] 3×30×40 and 2 more",
        "Classes 30: a, b, c, d, e, f, g, h and 22 more",
        "Optimizer SGD with momentum",
        "Loss 2.25 (cross-entropy)",
        "Source commit 0123abcd dirty False",
        "images[9] 3, 30, 40",
    ):
        assert expected in text
    row = flat_row(result)
    assert (row["source.commit"], row["model.loss"]) == ("0123abcd", "cross-entropy")
    assert "Optimizer" not in printed(result_of(spec=result.spec | {"forward_only": True}))
