"""Rates that a log states, checked against the rest of that log."""

import json
import re

import pytest


def outcome(results):
    (result,) = results
    rate = result.value("throughput")
    return result.status, rate and pytest.approx(rate)


def speeds(*rates, line="speed: {rate}"):
    return "".join(line.format(n=n, rate=rate) + "\n" for n, rate in enumerate(rates))


def mlperf(entries, **settings):
    entries = [(0, key, value, {}) for key, value in settings.items()] + [
        (0, "run_start", None, {}),
        *entries,
        (99, "run_stop", None, {"status": "success"}),
    ]
    keys = ("time_ms", "key", "value", "metadata")
    lines = (dict(zip(keys, (time * 1000, *rest), strict=True)) for time, *rest in entries)
    return "".join(f":::MLLOG {json.dumps(line)}\n" for line in lines)


def spans(kind, marks, tracked):
    """Ten seconds each."""
    for n, (start, stop) in enumerate(marks):
        yield 10 * n, f"{kind}_start", None, start
        yield 10 * n + 10, f"{kind}_stop", None, stop
        if tracked:
            yield 10 * n + 10, "tracked_stats", {"throughput": tracked}, {}


@pytest.mark.parametrize(
    ("model", "tracked", "rate"),
    [
        ("retinanet", 3190, 3200),  # train_samples counts batches
        ("retinanet", 801, 3200),  # and the log tracks one of four devices
        ("retinanet", None, None),
        ("bert", None, 50),
        ("bert", 49, 50),
        ("bert", 12.4, 50),
        ("bert", 130, None),
    ],
)
def test_mlperfs_epochs_are_checked_against_its_tracked_rate(read, model, tracked, rate):
    epochs = spans("epoch", [({"epoch_num": n},) * 2 for n in range(4)], tracked)
    sizes = {"train_samples": 500, "global_batch_size": 64, "local_batch_size": 16}
    (result,) = results = read(mlperf(epochs, submission_benchmark=model, **sizes))
    assert outcome(results) == ("ok", rate)
    assert result.value("time_to_train") == 99
    assert any("no rate is reported" in note for note in result.notes) == (rate is None)


@pytest.mark.parametrize("counts", [[(0, 80), (80, 160), (160, 240)], [(80, 80)] * 3])
@pytest.mark.parametrize(("tracked", "rate"), [(8.1, 8), (2, None), (None, None)])
def test_mlperfs_blocks_give_a_rate_only_if_it_is_confirmed(read, counts, tracked, rate):
    marks = [[{"samples_count": count} for count in pair] for pair in counts]
    assert outcome(read(mlperf(spans("block", marks, tracked)))) == ("ok", rate)


def test_mlperf_is_never_slower_than_the_lines_inside_it(logs, read):
    assert outcome(read(logs["mlperf"], logs["mxnet_speedometer"])) == ("ok", None)


NCCL_ROWS = "".join(
    f"{size} 2 float sum -1 10.0 4.00 {bus}.00 0 10.0 4.00 {bus}.00 0\n"
    for size, bus in [(8, 2), (1024, 4)]
)
BANDWIDTH = (
    "bandwidthTest-H2D-Pinned, Bandwidth = {} GB/s, Time = 0.00400 s, Size = 32000000 bytes, "
    "NumDevsUsed = 1\nResult = PASS\n"
)
HPCG = "2x2x1 process grid\nfinal = {} GF (9.0 GB/s Effective) 5.0 GF_per (1.0 GB/s Effective)\n"


@pytest.mark.parametrize(
    ("name", "old", "new", "right", "wrong"),
    [
        ("tf_cnn_benchmarks", "100.25", "{}", 99, 400),
        ("horovod", "404.0", "{}", 404, 101),
        ("dlbs", "2.5e3", "{}\n__exp.effective_batch__=32\n__results.time__=16.0", 2000, 1000),
        ("nccl_tests", "# Out", NCCL_ROWS + "# Avg bus bandwidth : {}\n# Out", 3, 4),
        (None, "", BANDWIDTH, 8, 16),
        (None, "", HPCG, 20, 5),
    ],
)
def test_a_total_is_checked_against_its_parts(logs, read, name, old, new, right, wrong):
    text = logs.get(name, "").replace("# Avg bus bandwidth    : 3.5e-08\n", "")
    assert outcome(read(text.replace(old, new.format(right)))) == ("ok", right)
    (result,) = results = read(text.replace(old, new.format(wrong)))
    assert outcome(results) == ("invalid", None)
    assert "contradicts itself" in result.error
    assert result.value("bus_bandwidth") is result.value("host_to_device") is None


def test_time_historys_windows_must_share_a_batch_size(logs, read):
    assert outcome(read(logs["time_history"].replace("300.00", "150.00"))) == ("invalid", None)


def test_a_wrapper_is_checked_against_what_it_wraps(logs, read):
    assert outcome(read(logs["tf_cnn_benchmarks"], logs["dlbs"])) == ("invalid", None)
    agreeing = logs["dlbs"].replace("2.5e3", "100")
    assert outcome(read(logs["tf_cnn_benchmarks"], agreeing)) == ("ok", 100)


@pytest.mark.parametrize(
    ("line", "pattern", "rate"),
    [
        ("speed: 1,234.5", r"speed: ([\d.]+)", 1234.5),
        ("speed: 1,234.5", r"speed: (\S+)", 1234.5),
        ("speed: 1.01e+03", r"speed: ([\d.]+)", 1010),
        ("speed: 12.5k", r"speed: ([\d.]+)", 12500),
        ("speed: 12.5.", r"speed: (\S+)", 12.5),
        ("speed: 12.5, loss: 3", r"speed: (\S+)", 12.5),
        ("speed: 0.75", r"speed: (\d+)", 0.75),
        ("1,234.5 img/s", r"([\d.]+) img/s", 1234.5),
        ("1.01e+03 img/s", r"([\d.]+) img/s", 1010),
        ("at 345.6 img/s", r".*(\d+) img/s", 345.6),
        ("loss: 3.2 tps: 7,282", r"tps: (\d+)", 7282),
        ("tps: 7,282", r"tps: ([\d,]+)", 7282),
        ("10,123.5,0.25", r"^\d+,([^,]+)", 123.5),
        ("10,123.5", r"^\d+,(\S+)", 123.5),
        ("tps: 7,282", r"tps: (\S+)", None),
        ("speed: 264,26", r"speed: ([\d.]+)", None),
        ("speed: 1.234,5", r"speed: ([\d.]+)", None),
        ("1.234,5 img/s", r"([\d.]+) img/s", None),
        ("speed: 1,23,456.7", r"speed: ([\d.]+)", None),
        ("speed: 1 234.5", r"speed: ([\d.]+)", None),
        ("512,100.5", r"^([\d.]+),", None),
        ("-5.0 img/s", r"([\d.]+) img/s", None),
        ("time 20114.44ms", r"time ([\d.]+)", None),
        ("6.39s/it", r"([\d.]+)(?:it/s|s/it)", None),
    ],
)
def test_a_capture_is_read_as_the_whole_number_or_refused(read, line, pattern, rate):
    assert outcome(read(f"{line}\n" * 3, pattern=pattern)) == ("ok" if rate else "invalid", rate)


@pytest.mark.parametrize(
    ("line", "unit"),
    [
        ("{}it/s", "steps"),
        ("  train_steps_per_second = {}", "steps"),
        ("'train_samples_per_second': {}", "samples"),
        ("step=4, CurrTokensPerSec={}", "tokens"),
        ("throughput (tokens/s): {}", "tokens"),
        ("speed: {} tok/s", "tokens"),
        ("speed: {} tokens/s: 9000", "samples"),
        ("Time: 0.2s, {}/s", "samples"),
        ("took 3 seconds speed {}", "samples"),
        ("5 it/s {} img/s", "samples"),
        ("time per iteration (ms): {}", None),
        ("step: 5, seconds: {}, loss: 2", None),
        ("Time  {} ( 3.1)", None),
        ("Time  3.1 ( {})", None),
        ("step_time={}", None),
        ("sec/step: {}", None),
        ("TFLOP/s: {}", None),
        ("{} MB/s", None),
        ("{} samples/min", None),
        ("Tokens/s/device: {}", None),
        ("{} img/sec per GPU", None),
        ("{} img/s (per GPU)", None),
        ("per-GPU throughput: {}", None),
    ],
)
def test_the_unit_is_read_on_either_side_of_the_number(read, line, unit):
    pattern = r"([\d.]+)".join(map(re.escape, line.split("{}")))
    (result,) = results = read(f"{line.format(12.5)}\n" * 3, pattern=pattern)
    assert outcome(results) == (("ok", 12.5) if unit else ("invalid", None))
    assert not unit or result.metrics["throughput"].unit == f"{unit}/s"


def test_a_rate_per_device_counts_once_its_group_is_named(read):
    text = "tokens/s/gpu: 50\n" * 4
    assert outcome(read(text, pattern=r": (?P<rank_rate>\S+)", launched=2)) == ("ok", 100)
    assert outcome(read(text, pattern=r": (?P<job_rate>\S+)")) == ("ok", 50)


def test_tqdms_slow_lines_count(read):
    text = speeds("1.00it/s", *["2.00it/s", "1.50s/it"] * 2, line="{n}/9 [00:01<00:09, {rate}]")
    assert outcome(read(text, pattern=r"([\d.]+)it/s")) == ("ok", 1)
    assert outcome(read(text, pattern=r"([\d.]+)s/it")) == ("invalid", None)


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("epoch 0 val step {n} speed: {rate}", 100),
        ("INFO:train:Test: [{n}/2] loss 0.3 speed: {rate}", 100),
        ("loss 0.3 eval_speed: {rate}", 100),
        ("speed: {rate} (validation)", 100),
        ("loss 0.2 val_loss 0.3 speed: {rate}", 120),
        ("test.py:7 interval speed: {rate}", 120),
        ("total speed: {rate}", None),
        ("speed: {rate} it/s", None),
    ],
)
def test_other_kinds_of_line_are_not_averaged_in(read, line, rate):
    text = speeds(10, *[100] * 4) + speeds(200, 200, line=line)
    assert outcome(read(text, pattern=r"speed: (\S+)")) == ("ok" if rate else "invalid", rate)
    assert outcome(read(speeds(200, 200, line=line), pattern=r"speed: (\S+)")) == ("ok", 200)


EPOCH = [10, 100, 100, 100]


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        (speeds(10, 1800, 100, 100, 100), 100),
        (speeds(10, 20, 100, 100, 100), 100),
        (speeds(*[100] * 3000, 1800, *[100] * 3000), 100),
        (speeds(10, 1800, 100), None),
        (speeds(*[100, 100, 900, 900, 900] * 4), None),  # two kinds of line
        (speeds(*EPOCH, line="[{n}/4] speed: {rate}") * 3, 100),
        (speeds(*EPOCH, line="step {n} speed: {rate}") * 2, 100),
        ("".join(speeds(*EPOCH, line=f"Epoch {n} speed: {{rate}}") for n in range(3)), 100),
        (speeds(*EPOCH * 3), None),  # start-up or stalls
        (speeds(*EPOCH * 3, line="step {n} speed: {rate}"), 11 / 0.29),  # stalls
        (speeds(10, 100, 100, 10, 100, line="epoch {n} speed: {rate}"), 4 / 0.13),
    ],
    ids=range(11),
)
def test_fast_windows_and_start_ups_are_left_out_but_stalls_count(read, text, rate):
    assert outcome(read(text, pattern=r"speed: (\S+)")) == ("ok" if rate else "invalid", rate)


def test_a_step_of_any_name_shows_where_epochs_begin(read):
    text = speeds(*EPOCH, line="u={n} speed: {rate}") * 3
    assert outcome(read(text, pattern=r"u=(?P<step>\d+) speed: (\S+)")) == ("ok", 100)


def test_built_in_formats_leave_out_a_fast_window(read):
    line = "Epoch[0] Batch [{n}1]\tSpeed: {rate} samples/sec"
    assert outcome(read(speeds(10, 100, 1800, 100, line=line))) == ("ok", 100)
    text = speeds(100, 900, 100, 100, line="Iter #{n}: {rate} img/sec per GPU")
    assert outcome(read(text, "Total img/sec on 2 GPU(s): 600.0 +-1\n")) == ("ok", 200)


def test_step_times_that_are_mostly_rounding_give_no_rate(read):
    rows = (f"Epoch: [0][{step}/900]\tTime 0.002 (0.002)\n" for step in (1, 801))
    assert outcome(read(*rows)) == ("invalid", None)
