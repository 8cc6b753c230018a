import json
import shutil

import pytest
from support import SLOW_BUT_TORCH, cli, run_ok

FORMATS = {
    "mnist": (28, 10),
    "cifar10": (32, 10),
    "image_folder": (28, 3),
    "image_records": (28, 3),
}


@pytest.mark.parametrize("framework", SLOW_BUT_TORCH)
@pytest.mark.parametrize("source", FORMATS)
def test_each_framework_trains_from_each_format(request, framework, source):
    data = request.getfixturevalue(source)
    result = run_ok(model="lenet", framework=framework, data=data, batch_size=8, steps=5, warmup=1)
    assert (result.spec["image_size"], result.spec["classes"]) == FORMATS[source]
    assert result.value("data_passes") == pytest.approx(48 / result.data["examples"])
    assert 0 < result.value("input_wait") < 1
    assert 0 < result.value("loss") < 5


def test_a_cached_run_records_its_resolution(image_folder, tmp_path):
    options = {"data": image_folder, "cache": True, "env": {"TRAINMARK_CACHE": tmp_path}}
    for _ in range(2):  # the first may also read PyTorch's kernels from the disk
        result = run_ok(model="trivial", image_size=32, batch_size=32, steps=300, **options)
    assert result.data["cache_resolution"] > 32
    assert any("page cache" in note for note in result.notes)


def test_a_truncated_image_is_named_or_skipped(image_folder, tmp_path):
    data = shutil.copytree(image_folder, tmp_path / "data")
    broken = next(file for file in sorted((data / "train").rglob("*")) if file.is_file())
    broken.write_bytes(broken.read_bytes()[:20_000])
    flags = ["run", "input", "--data", data, "--batch-size", 8, "--steps", 6, "--json"]
    done = cli(*flags)
    assert done.returncode == 2
    assert broken.name in done.stderr
    assert json.loads(cli(*flags, "--skip-bad").stdout)["metrics"]["skipped_examples"]["value"] == 1


@pytest.mark.parametrize(
    ("loader", "source"),
    [
        ("trainmark", "image_records"),
        ("dataloader", "image_folder"),
        ("tfdata", "image_records"),
        ("slicing", "mnist"),
        ("generator", "cifar10"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("dataloader", "mnist"), ("tfdata", "image_folder"), ("tfdata", "cifar10")]
        ),
    ],
)
def test_each_loader_restarts_and_switches(request, loader, source):
    options = {"restart": True, "switch_every": 2, "batch_size": 8, "steps": 14, "warmup": 1}
    result = run_ok("input", loader=loader, data=request.getfixturevalue(source), **options)
    assert (result.benchmark, result.value("samples")) == ("input", 112)


def test_a_loader_feeds_a_model(mnist):
    options = {"copy_back": True, "switch_every": 3, "steps": 12, "warmup": 1}
    result = run_ok("input", data=mnist, model="trivial", loader="generator", **options)
    assert result.value("loss") > 0
    assert result.value("input_wait") > 0


def test_data_make_and_the_summary_of_an_input_run(tmp_path):
    made = cli(
        "data", "make", tmp_path / "set", "--images", 8, "--validation-images", 2, "--classes", 2
    )
    assert made.returncode == 0, made.stderr
    done = cli("run", "input", "--data", tmp_path / "set", "--batch-size", 4, "--steps", 2)
    assert "trainmark loader on" in done.stdout
    assert "images/s" in done.stdout
