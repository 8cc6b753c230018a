import pytest
from support import TINY, cli, module_with, run_ok

import trainmark
from trainmark.benchmarks.hardware.hpcg.rating import flops_per_set
from trainmark.benchmarks.peaks import Peaks
from trainmark.core.errors import UsageError
from trainmark.report.summary import hardware_lines
from trainmark.report.titles import work
from trainmark.spec import make_spec
from trainmark.timing.communicator import SINGLE_PROCESS

RANKS = [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]


def stored_peak(what, rate=50.0):
    """A real run leaves none while other tests keep the machine busy."""
    Peaks(make_spec("train", {}), SINGLE_PROCESS, gpu=None, devices=1, threads=1).save_peak(
        what, [rate]
    )
    return rate


@pytest.mark.parametrize("ranks", RANKS)
def test_stencil2d(ranks):
    result = run_ok("stencil2d", size=40, sweeps=7, iterations=3, devices=ranks)
    value = result.value
    assert value("samples") == pytest.approx(11 * 40**2 * 7 * 3 * ranks / 1e9)
    assert value("throughput") == pytest.approx(value("throughput_fp64"))
    assert 0 < value("throughput_fp32_min") <= value("throughput_fp32")
    assert value("bandwidth") == pytest.approx(value("throughput") * 16 / 11)
    assert result.metrics["bandwidth_share"].value is None
    assert work(result) == "Stencil2D, fp64, 40×40 per rank, 7 sweeps per pass"
    assert "framework" not in result.software


@pytest.mark.parametrize("ranks", RANKS)
def test_hpcg(ranks):
    result = run_ok("hpcg", size=16, runtime=0, devices=ranks, threads=2 if ranks == 1 else 1)
    value, whole = result.value, {1: [16, 16, 16], 2: [32, 16, 16], 4: [32, 32, 16]}[ranks]
    flops, seconds = flops_per_set(whole, value("iterations")) / 1e9, value("seconds")
    charged = seconds + (value("setup_time") + value("optimization_time")) / 10
    assert value("steps") == 1
    assert value("raw_throughput") == pytest.approx(flops / seconds)
    assert value("throughput") == pytest.approx(flops * 50 / value("iterations") / charged)
    assert value("scaled_residual") < 1e-15
    assert sum("to be official" in note for note in result.notes) == 2
    assert "Raw" in dict(hardware_lines(result))


def test_a_sweep_of_small_arrays_leaves_no_peak(peak_cache):
    done = cli("run", "bandwidth", "--size", "8k,16k", "--iterations", 2)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if "GB/s" in line]
    assert [row[:2] for row in rows] == [["8,192", "ok"], ["16,384", "ok"]]
    assert not peak_cache.exists()


@pytest.mark.slow
def test_the_share_of_the_measured_bandwidth():
    short = run_ok("bandwidth", iterations=2)
    assert short.value("throughput") == pytest.approx(short.value("triad"))
    assert any("No peak was kept" in note for note in short.notes)
    peak = stored_peak("copy")
    result = run_ok("stencil2d", size=8, sweeps=1, iterations=1, precision="fp32")
    value = result.value
    assert value("bandwidth_share") == pytest.approx(value("bandwidth") / peak)
    assert "of 50.0 GB/s, the peak of `run bandwidth` on" in dict(hardware_lines(result))["Traffic"]
    assert value("throughput_fp64") is None


@pytest.mark.slow
def test_a_short_matmul_leaves_no_peak(peak_cache):
    result = run_ok("matmul", precision="fp32", steps=2)
    assert any("No peak was kept" in note for note in result.notes)
    assert not peak_cache.exists()


@pytest.mark.slow
def test_mfu_is_against_the_measured_peak_of_that_precision(model_file):
    peak = stored_peak("matmul-fp32")
    result = run_ok(**TINY, steps=2, accumulate=2)
    achieved = result.value("training_flops_per_sample") * result.value("throughput") / 1e9
    assert result.value("mfu") == pytest.approx(achieved / peak)
    assert "MFU" in dict(hardware_lines(result))
    assert run_ok(**TINY, steps=2, precision="bf16").metrics["mfu"].value is None

    value = run_ok(model=model_file(module_with("pass")), batch_size=5, steps=2).value
    assert value("flops_per_sample") == 2 * 4 * 3
    assert value("mfu") == pytest.approx(2 * 24 * value("throughput") / 1e9 / peak)
    unpriced = run_ok(model=model_file(module_with("x @ x[0]")), steps=2)
    assert unpriced.value("mfu") is None
    assert any("no formula" in note for note in unpriced.notes)


@pytest.mark.parametrize(
    ("benchmark", "size"), [("hpcg", 1024), ("stencil2d", "8,400000"), ("bandwidth", "1T")]
)
def test_what_will_not_fit_is_refused_before_any_work(store, benchmark, size):
    with pytest.raises(UsageError, match="GiB of host memory"):
        trainmark.run(benchmark, size=size, quiet=True)
    assert not list(store.glob("*/result.json"))
