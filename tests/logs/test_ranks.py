"""Several ranks' lines never pass for the job's."""

import json
import shlex

import pytest
from support import cli

from trainmark.interop.logs.ranks import TORCHRUN_BANNER, launched_ranks

PLAIN, RANK, JOB = (rf"speed: ({name}\S+)" for name in ("", "?P<rank_rate>", "?P<job_rate>"))
PREFIXES = ["[rank{}]:", "[1,{}]<stdout>:", "{}: ", "[default{}]:", "INFO rank={} ", "vm-0{}: "]


def printed(prefix="", ranks=((10, 100, 100, 100), (10, 102, 102, 102)), line="speed: {rate}"):
    return "".join(
        prefix.format(rank) + line.format(n=n, rate=rate) + "\n"
        for n, rates in enumerate(zip(*ranks, strict=True))
        for rank, rate in enumerate(rates)
    )


def rate(results):
    (result,) = results
    assert (result.status == "ok") == (result.value("throughput") is not None), result.error
    return result.value("throughput")


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("python train.py -n 4", 0),
        ("torchrun train.py --nnodes 4", 1),
        ("/env/bin/torchrun --standalone --nproc-per-node 2 train.py", 2),
        ("python -m torch.distributed.run --nnodes=2 --nproc_per_node=8 -m train", 16),
        ("torchrun --nproc-per-node gpu train.py", None),
        ("sh -c 'cd x && mpirun -np 4 python train.py -n 1'", 4),
        ("mpirun python train.py -n 1", None),
        ("mpirun -n 1 python a.py : -n 3 python b.py", None),
        ("srun -n8 ./train", 8),
        ("srun --ntasks=2 torchrun --nnodes 2 --nproc-per-node 4 train.py", 8),
        ("accelerate launch --num_processes 1 train.py", 1),
        ("deepspeed train.py", None),
    ],
)
def test_a_launchers_arguments_give_the_number_of_ranks(command, count):
    assert launched_ranks(shlex.split(command)) == count


@pytest.mark.parametrize("prefix", PREFIXES)
def test_labelled_ranks(read, prefix):
    text = printed(prefix)
    for order in (text, "".join(sorted(text.splitlines(keepends=True)))):
        (refused,) = read(order, pattern=PLAIN)
        assert (rate([refused]), "rank_rate" in refused.error) == (None, True)
    assert rate(read(text, pattern=RANK)) == pytest.approx(202)
    assert rate(read(text, pattern=JOB)) == pytest.approx(100)


def test_ranks_that_disagree_do_not_print_the_jobs_rate(read):
    text = printed("[rank{}]", [(10, 100, 100), (10, 300, 300)])
    assert rate(read(text, pattern=JOB)) is None
    assert rate(read(text, pattern=RANK)) == pytest.approx(400)


def test_picking_one_ranks_lines_does_not_make_them_the_jobs(read):
    text = printed("[rank{}] ")
    assert rate(read(text, pattern=rf"rank0\] {PLAIN}")) is None
    assert rate(read(text, pattern=rf"rank0\] {RANK}")) == pytest.approx(200)


def test_unlabelled_ranks(read):
    text = printed(ranks=[(10, 100, 100, 100)] * 2)
    assert rate(read(text, pattern=PLAIN, launched=2)) is None
    assert rate(read(text, pattern=PLAIN, launched=None)) is None
    assert rate(read(f"{TORCHRUN_BANNER}\n", text, pattern=PLAIN)) is None
    assert rate(read(printed(line="step {n} speed: {rate}"), pattern=PLAIN)) is None
    assert rate(read(printed(line="{n}\tspeed: {rate}"), pattern=PLAIN)) is None
    in_step = "".join(f"{n}\tspeed: {100 + n} loss {r}\n" for n in range(4) for r in (7, 8))
    assert rate(read(in_step, pattern=PLAIN)) is None
    assert rate(read("100 a/s\n101 a/s\n", pattern=r"(\d+) a/s", launched=2)) is None
    assert rate(read("speed: 5speed: 5\n\n", pattern=r"speed: (\d+)", launched=2)) is None
    assert rate(read("speed: 5\n", pattern=PLAIN, launched=2)) == 5
    assert rate(read(text, pattern=RANK)) is None
    assert rate(read(text, pattern=RANK, launched=1)) == pytest.approx(100)
    assert rate(read(text, pattern=RANK, launched=None)) is None
    assert rate(read(text, pattern=RANK, launched=2)) == pytest.approx(200)
    assert rate(read(text, pattern=JOB, launched=2)) == pytest.approx(100)


@pytest.mark.parametrize("line", ["step {n} speed: {rate}", "[rank0] speed: {rate}"])
def test_a_job_in_which_one_rank_prints(read, line):
    text = printed(ranks=[(10, 100, 100)], line=line)
    assert rate(read(text, pattern=PLAIN, launched=8)) == pytest.approx(100)


@pytest.mark.parametrize(
    "line",
    [
        "{n}0: speed: {rate}",
        "gpu: {n}% speed: {rate}",
        "TFLOP/s/device: {n} per rank: {n} speed: {rate}",
        "epoch 1 batch 32 speed: {rate}",
        "step {n} speed: {rate}\nINFO:root:step {n} speed: {rate}",
    ],
)
def test_one_process_is_not_taken_for_several(read, line):
    text = printed(ranks=[(10, 100, 100, 100)], line=line)
    assert rate(read(text, pattern=PLAIN)) == pytest.approx(100)


def twice(text, prefix, old="", new=""):
    """As two ranks print it. The second has `new` for `old`."""
    lines = text.splitlines(keepends=True)
    return "".join(prefix.format(0) + x + prefix.format(1) + x.replace(old, new) for x in lines)


@pytest.mark.parametrize("name", ["mxnet_speedometer", "time_history"])
def test_windows_that_may_be_one_ranks_give_no_rate(logs, read, name):
    text = logs[name]
    assert rate(read(twice(text, "[1,{}]<stdout>:"))) is None
    assert rate(read(twice(text, "", ".00 ", ".01 "))) is None
    assert rate(read(text, launched=2)) is None
    in_turn = [f"[rank{n}]:{line}" for n in (0, 1) for line in text.splitlines(keepends=True)]
    assert {result.value("throughput") for result in read(*in_turn)} == {None}


def test_one_workers_speedometer_is_not_the_jobs(logs, read):
    text = logs["mxnet_speedometer"].replace("network=", "kv_store='dist_sync', network=")
    assert rate(read(text)) is None


@pytest.mark.parametrize(
    ("arguments", "launched", "figure"),
    [
        ("multiprocessing_distributed=True, world_size=2", 1, (20, "images/s")),
        ("multiprocessing_distributed=False, world_size=2", 1, (1, "steps/s")),
        ("world_size=-1", 4, (1, "steps/s")),
    ],
)
def test_pytorchs_batch_counts_only_if_it_is_the_jobs(logs, read, arguments, launched, figure):
    text = logs["pytorch_imagenet"].replace("=10)", f"=10, {arguments})")
    (result,) = read(text, launched=launched)
    assert (rate([result]), result.metrics["throughput"].unit) == figure


def test_tf_cnn_workers_and_copies(logs, read):
    text = logs["tf_cnn_benchmarks"]
    assert rate(read(twice(text, "", ".0 +/-", ".5 +/-"))) is None
    job = text.replace("/gpu", "horovod/gpu").replace("total images", "Done with training")
    assert rate(read(job)) == 202


def watch(pattern, *command):
    return json.loads(
        cli("watch", "--json", "--no-monitors", "--pattern", pattern, *command).stdout
    )


def test_watch_knows_its_launcher(tmp_path):
    launcher = tmp_path / "mpirun"
    launcher.write_text("#!/bin/sh\necho speed: 100; echo speed: 100\n")
    launcher.chmod(0o755)
    plain, summed = (watch(pattern, "--", launcher, "-np", "2") for pattern in (PLAIN, RANK))
    assert (plain["status"], plain["metrics"]["throughput"]["value"]) == ("invalid", None)
    assert (summed["status"], summed["metrics"]["throughput"]["value"]) == ("ok", 200)


def test_a_killed_programs_last_half_line_is_not_read():
    result = watch(PLAIN, "--", "sh", "-c", r"printf 'speed: 900\nspeed: 900\nspeed: 9'; kill $$")
    assert result["metrics"]["throughput"]["value"] == pytest.approx(900)
