"""Faults that other benchmarks have had, and that no test of one feature covers."""

import json
import os
import subprocess

import pytest
from PIL import Image
from support import COMMAND, TINY_FLAGS, cli, run_ok


@pytest.mark.slow
def test_threads_and_cpu_share_follow_the_allowed_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    one = {min(os.sched_getaffinity(0))}
    done = cli(
        "run", *TINY_FLAGS, "--steps", 5, "--json", preexec_fn=lambda: os.sched_setaffinity(0, one)
    )
    result = json.loads(done.stdout)
    machine, cpu = result["machine"], result["monitors"]["cpu"]["channels"]
    assert (result["spec"]["threads"], machine["cpu_affinity"], machine["usable_cores"]) == (
        1,
        1,
        1,
    )
    assert cpu["share_of_allowed"]["mean"] == pytest.approx(cpu["cores"]["mean"], rel=0.01)


@pytest.mark.slow
def test_ranks_get_their_own_shares_of_real_data(mnist):
    common = {"model": "lenet", "data": mnist, "steps": 3, "warmup": 0, "learning_rate": 0.01}
    one, two = (run_ok(**common, devices=count, batch_size=8 // count) for count in (1, 2))
    assert two.value("loss") == pytest.approx(one.value("loss"), abs=1e-5)


@pytest.mark.slow
def test_too_little_shared_memory_is_explained(image_folder):
    small = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=256k shm /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*small, "true"], check=False).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    flags = ["--data", image_folder, "--loader", "dataloader", "--loader-threads", "1"]
    command = [*small, *COMMAND, "run", "input", *flags, "--batch-size", "8", "--json"]
    done = subprocess.run([*command, "--stall-timeout", "40"], capture_output=True, check=False)
    assert done.returncode == 3
    assert "shared memory" in json.loads(done.stdout)["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "named"), [("dataloader", "L.JPEG"), ("tfdata", "names a bad file")]
)
def test_the_other_loaders_take_odd_images_and_name_a_bad_one(tmp_path, loader, named):
    (folder := tmp_path / "set" / "class").mkdir(parents=True)
    for mode, format in (("CMYK", "JPEG"), ("L", "JPEG"), ("RGBA", "PNG")):
        Image.new("L", (400, 300), 90).convert(mode).save(folder / f"{mode}.JPEG", format)
    flags = ["run", "input", "--data", folder.parent, "--loader", loader, "--batch-size", 3]
    flags += ["--steps", 2, "--warmup", 1, "--loader-threads", 1]
    done = cli(*flags)
    assert done.returncode == 0, done.stdout + done.stderr
    (folder / "L.JPEG").write_bytes((folder / "L.JPEG").read_bytes()[:900])
    done = cli(*flags)
    assert (done.returncode, named in done.stderr) == (2, True), done.stdout + done.stderr
