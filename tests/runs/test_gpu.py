import pytest
from support import run_ok

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def visible_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_the_default_is_compiled_bf16_on_the_gpu():
    result = run_ok(model="resnet20")
    assert (result.spec["device"], result.spec["precision"]) == ("gpu", "bf16")
    assert result.settings["cuda_graphs"]
    assert result.value("seconds") >= 10
    assert result.machine["gpu"]["uuid"] in [card["uuid"] for card in result.machine["gpus"]]
    mean = result.value("seconds") / result.value("steps")
    assert result.value("step_time_median") == pytest.approx(mean, rel=0.2)


def test_fp32_on_the_gpu_matches_the_cpu():
    options = {"model": "resnet20", "precision": "fp32", "batch_size": 16, "steps": 1, "warmup": 0}
    cpu, gpu = (run_ok(**options, device=device, compile=False) for device in ("cpu", "gpu"))
    assert cpu.machine["gpu"] is None
    assert gpu.value("loss") == pytest.approx(cpu.value("loss"), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16", "optimizer": "adam", "learning_rate": 0.001},
        {"precision": "fp16", "fp16_variables": True, "compile": False},
        {"precision": "tf32", "accumulate": 2},
    ],
)
def test_it_learns_from_real_data(mnist, tmp_path, options):
    common = {"model": "lenet", "data": mnist, "batch_size": 16, "checkpoint_dir": tmp_path}
    trained = run_ok(**common, target_accuracy=0.97, train_accuracy=True, **options)
    assert trained.value("time_to_accuracy")
    assert run_ok(**common, eval=True, device="cpu").value("top_1_accuracy") > 0.95


def test_running_out_of_gpu_memory_has_its_own_status():
    import trainmark

    result = trainmark.run(model="vgg16", batch_size=8192, compile=False, steps=1, quiet=True)
    assert result.status == "out_of_memory"
