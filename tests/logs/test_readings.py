"""The traps of single formats."""

import pytest

from trainmark import UsageError
from trainmark.core.events import Block, Done, of_type
from trainmark.interop.logs import MAX_RUNS, LogReader
from trainmark.interop.logs.windows import MAX_BLOCKS


def rates(results):
    return [pytest.approx(result.value("throughput")) for result in results]


@pytest.mark.parametrize(
    ("name", "old", "new", "status"),
    [
        ("tf_cnn_benchmarks", "7.500", "nan", "invalid"),
        ("tf_cnn_benchmarks", "100.25", "0.00", "invalid"),
        ("tf_cnn_benchmarks", "100.25", "100,25", "incomplete"),
        ("tf_cnn_benchmarks", "total images/sec: 100.25", "Done with training", "ok"),
        ("mxnet_speedometer", "accuracy=nan", "cross-entropy=nan", "invalid"),
        ("mxnet_speedometer", "100.00", "0.00", "invalid"),
        ("pytorch_imagenet", "Loss 7.1e+00", "Loss nan", "invalid"),
        ("time_history", "and 30", "and 30\n30/30 - loss: nan", "invalid"),
        ("time_history", "and 30", "and 30\n{'loss': NaN}", "invalid"),
        ("time_history", "and 30", "and 30\nbest_loss_scale: inf, loss info", "ok"),
        ("dlbs", '"ok"', '"failure"', "invalid"),
        ("mlperf", "success", "aborted", "incomplete"),
        ("bandwidth_test", "PASS", "FAIL", "invalid"),
        ("shoc_stencil2d", "0 validation", "10 validation", "invalid"),
        ("hpcg", " VALID with a GFLOP/s rating of=1.75", "=INVALID.", "invalid"),
        ("nccl_tests", "0 OK", "2 FAILED", "invalid"),
    ],
)
def test_status(logs, read, name, old, new, status):
    assert [result.status for result in read(logs[name].replace(old, new))] == [status]


@pytest.mark.parametrize(
    ("name", "old", "new", "second"),
    [
        ("tf_cnn_benchmarks", "100.25", "100.50", 100.5),
        ("mxnet_speedometer", "3e+02", "100", 100),
        ("horovod", "404.0", "405.0", 405),
        ("pytorch_imagenet", "batch_size=10", "batch_size=20", 20),
        ("time_history", "1.00 seconds, 300", "3.00 seconds, 100", 100),
        ("dlbs", "2.5e3", "7", 7),
        ("mlperf", '"value": 1000', '"value": 2000', 100),
        ("bandwidth_test", "MB/s", "GB/s", 1000),
        ("shoc_stencil2d", "40.5", "41.5", 41.5),
        ("hpcg", "1.75", "2.75", 2.75),
        ("nccl_tests", "3.5e-08", "2", 2),
    ],
)
def test_two_runs_are_not_blended(logs, read, name, old, new, second):
    (first,) = rates(read(logs[name]))
    both = read(logs[name], logs[name].replace(old, new))
    assert [result.value("throughput") for result in both] == [first, pytest.approx(second)]


def test_finish_gives_the_last_run_and_says_so(logs):
    reader = LogReader()
    reader.feed((logs["hpcg"] + logs["nccl_tests"]).encode())
    facts, *_, note, done = events = reader.finish()
    assert (facts.spec.format, type(done)) == ("nccl_tests", Done)
    assert "2 runs" in note.text
    stamps = {(bool(e.time), e.rank, e.repeat, e.phase) for e in events}
    assert stamps == {(True, 0, 0, "measure")}


@pytest.mark.parametrize("text", ["", "Model: x\nloss: nan\nResult = PASS\nNamespace(arch='a')\n"])
def test_nothing_recognised(text):
    reader = LogReader()
    reader.feed(text.encode())
    assert reader.finish() == []


def test_workers_that_disagree(logs, read):
    text = logs["tf_cnn_benchmarks"].replace("/gpu:0", "/job:worker/gpu:0")
    lagging = "1\timages/sec: 90.0 +/- 0.0 (jitter = 0.0)\t7.500\ntotal images/sec: 105\n"
    (result,) = read(text.replace("100.25", "100"), lagging)
    assert result.value("throughput") == pytest.approx(2 / (1 / 100 + 1 / 105))
    assert any("100.0, 105.0" in note for note in result.notes)
    (result,) = read(text, lagging.replace("105", "120"))
    assert (result.status, result.value("throughput")) == ("invalid", None)


def test_bare_totals_that_differ_are_separate_runs(read):
    assert rates(read("total images/sec: 100\ntotal images/sec: 300\n")) == [100, 300]


def test_forward_only(logs, read):
    (result,) = read(logs["tf_cnn_benchmarks"].replace("training", "forward only"))
    assert result.spec["forward_only"] is True
    assert "loss" not in result.metrics


def test_horovods_plain_mean_is_put_right(logs, read):
    assert rates(read(logs["horovod"].replace("102.0", "300.0").replace("404", "800"))) == [600]


def test_older_speedometer_has_a_rate_but_no_amounts(read):
    rows = [(20, 1), (40, 100), (60, 300)]
    (result,) = read(*(f"Epoch[0] Batch [{n}]\tSpeed: {rate} samples/sec\n" for n, rate in rows))
    assert rates([result]) == [150]
    assert {result.value(name) for name in ("samples", "seconds", "steps")} == {None}


def test_the_start_up_window_alone_gives_no_rate(logs, read):
    (result,) = read(logs["time_history"].splitlines()[0])
    assert (result.status, result.value("throughput")) == ("incomplete", None)


def test_pytorch_counting_from_zero_and_without_a_batch_size(logs, read):
    text = logs["pytorch_imagenet"].split("\n", 1)[1].replace("1/20", "0/20")
    (result,) = read(text)
    assert (rates([result]), result.metrics["throughput"].unit) == ([1], "steps/s")


def test_older_mlperf(read):
    (result,) = read(
        ':::MLL 100.5 run_start: {"value": null, "metadata": {}}\n'
        ':::MLL 160.75 run_stop: {"value": null, "metadata": {"status": "success"}}\n'
    )
    assert result.status == "ok"
    assert (result.value("time_to_train"), result.value("throughput")) == (60.25, None)


def test_a_wrapped_run_is_one_result_and_keeps_its_nan(logs, read):
    (result,) = read(logs["tf_cnn_benchmarks"].replace("7.500", "nan"), logs["dlbs"])
    assert (result.spec["format"], result.status) == ("dlbs", "invalid")


def test_bandwidth_csv_and_nvidia_hpcg(read):
    bandwidth, hpcg = read(
        "bandwidthTest-D2H-Paged, Bandwidth = 6.5 GB/s, Time = 0.00000 s, Size = 1000 bytes, "
        "NumDevsUsed = 1\nResult = PASS\n8x8x8 local domain\n"
        "total =  9.0 GF (1.0 GB/s Effective)\nfinal =  7.5 GF (1.0 GB/s Effective)\n"
    )
    assert (bandwidth.value("device_to_host"), bandwidth.spec["pinned"]) == (6.5, False)
    assert (hpcg.value("throughput"), hpcg.spec["local_grid"]) == (7.5, "8x8x8")


@pytest.mark.parametrize("pattern", [r"(\S+) it/s", r"^(step) \d+ (?P<rate>\S+)"])
def test_pattern(read, pattern):
    text = "step 1 2 it/s\nstep 2 100 it/s\nstep 3 3e2 it/s\ntotal images/sec: 9\n"
    assert rates(read(text, pattern=pattern)) == [150]
    assert rates(read("step 1 2 it/s\n", pattern=pattern)) == [2]


def test_pattern_names_what_is_not_a_number(read):
    (result,) = read("5 it/s\nfast it/s\n5 it/s\n", pattern=r"(\S+) it/s")
    assert result.status == "invalid"
    assert "'fast'" in result.error


@pytest.mark.parametrize(("pattern", "cause"), [("(", "not a regular"), ("x", "needs a group")])
def test_bad_pattern(pattern, cause):
    with pytest.raises(UsageError, match=cause):
        LogReader(pattern)


def test_many_windows_become_few_blocks_with_the_same_totals():
    reader = LogReader(r"(\d+)")
    reader.feed(b"1\n" + b"100\n300\n" * 50_000)
    blocks = of_type(Block, reader.finish())[1:]
    assert len(blocks) <= MAX_BLOCKS
    assert sum(block.work for block in blocks) == 100_000
    assert sum(block.seconds for block in blocks) == pytest.approx(100_000 / 150)


def test_too_many_runs_are_owned_up_to(read):
    results = read(*(f"# Avg bus bandwidth : {n + 1}\n" for n in range(MAX_RUNS + 1)))
    assert len(results) == MAX_RUNS
    assert any("Only the last" in note for note in results[0].notes)


def test_a_last_line_without_its_end_matters_only_within_a_figure(logs, read):
    assert read(logs["mxnet_speedometer"].rstrip())[0].status == "ok"
    assert read(logs["tf_cnn_benchmarks"].rstrip())[0].status == "ok"
    (cut,) = read("rate 9\nrate 500\nrate 500\nrate 50", pattern=r"rate (\S+)")
    assert (cut.status, cut.value("throughput")) == ("incomplete", None)
    assert "add a final newline" in cut.error


def test_a_log_pasted_from_a_page_reads_the_same(logs, read):
    (result,) = read(logs["mxnet_speedometer"].replace(" ", "\N{NO-BREAK SPACE}"))
    assert (result.value("throughput"), result.spec["model"]) == (pytest.approx(150), "alexnet")


def test_a_run_that_stops_before_it_starts_is_invalid(logs, read):
    (result,) = read(logs["mlperf"].replace("102000", "0"))
    assert (result.status, result.value("time_to_train")) == ("invalid", None)
