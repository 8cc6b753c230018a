"""With the same seed and global batch, every way of splitting gives one process's training."""

import json
import subprocess
import sys

import in_process
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import events_of, run_ok

from trainmark import UsageError

pytestmark = pytest.mark.slow

COMMON = {"sequence_length": 16, "optimizer": "momentum", "clip_norm": 0.5, "weight_decay": 0.01}
SPLITS = {
    "ddp": {},
    "sharded": {"strategy": "sharded"},
    "hybrid": {"strategy": "hybrid_sharded"},
    "tensor4": {"tensor_parallel": 4},
    "tensor2": {"tensor_parallel": 2},
    "sharded_tensor2": {"strategy": "sharded", "tensor_parallel": 2},
    "hybrid_tensor2": {"strategy": "hybrid_sharded", "tensor_parallel": 2},
}
CASES = [
    *(("llama_tiny", split, {}) for split in SPLITS),
    ("llama_tiny", "hybrid", {"accumulate": 2, "activation_checkpointing": "full"}),
    ("llama_tiny", "tensor2", {"accumulate": 2, "classes": 301}),
    ("llama_tiny", "sharded_tensor2", {"lora": 4, "activation_checkpointing": "selective"}),
    ("llama_tiny", "tensor4", {"lora": 4}),
    ("llama", "sharded_tensor2", {}),
    ("qwen3", "sharded_tensor2", {}),
    ("qwen3", "hybrid_tensor2", {"lora": 4}),
    ("qwen3_moe", "sharded", {}),
    ("qwen3_moe", "ddp", {}),
]


def options_of(case, hub):
    model, _, extra = case
    return COMMON | {"model": hub.get(model, model)} | extra


@pytest.fixture(scope="module")
def trained(tmp_path_factory, hub):
    folder, cases = tmp_path_factory.mktemp("ranks"), {}
    for index, case in enumerate(CASES):
        split = SPLITS[case[1]]
        cases[index] = (
            options_of(case, hub) | split | {"batch_size": split.get("tensor_parallel", 1)}
        )
    (folder / "cases.json").write_text(json.dumps(cases))
    subprocess.run([sys.executable, in_process.__file__, folder], check=True, timeout=600)
    return folder


def test_every_split_gives_the_losses_and_weights_of_one_process(trained, hub):
    for index, case in enumerate(CASES):
        job = in_process.job_for(**options_of(case, hub), batch_size=4)
        found = np.load(trained / f"{index}.npz")
        np.testing.assert_allclose(found["losses"], in_process.train(job), 1e-5, err_msg=str(case))
        for key in job.trainer.variables:
            wanted = job.trainer.export(key)
            np.testing.assert_allclose(found[key], wanted, 1e-3, 2e-6, err_msg=f"{case} {key}")
        share = found["held"] / sum(each.numel() for each in job.trainer.variables.values())
        parts = {"ddp": 1, "hybrid": 2, "tensor2": 2, "hybrid_tensor2": 2}.get(case[1], 4)
        assert share == pytest.approx(1 / parts, abs=0.04), case


def test_four_sharded_tensor_parallel_compiled_ranks_match_one_process(store):
    common = {"model": "llama_tiny", "sequence_length": 16, "steps": 3, "warmup": 1}
    common |= {"learning_rate": 0.01}
    one = run_ok(**common, batch_size=4)
    split = {"devices": 4, "strategy": "sharded", "tensor_parallel": 2, "compile": True}
    four = run_ok(**common, **split, batch_size=2)

    def losses(run):
        return [loss for each in events_of(store, run.id) for loss in each.get("losses") or ()]

    assert losses(four) == pytest.approx(losses(one), rel=1e-4)
    assert len(losses(four)) == 4
    assert four.spec["compile"]
    assert four.value("samples") == one.value("samples") == 3 * 4 * 16


def test_a_sharded_checkpoint_loads_on_other_counts_of_ranks(tmp_path):
    common = {"model": "llama_tiny", "sequence_length": 16, "classes": 301, "warmup": 0}
    common |= {"optimizer": "momentum", "learning_rate": 0.5}
    whole = run_ok(**common, batch_size=12, steps=5, checkpoint_dir=tmp_path / "whole")
    common |= {"checkpoint_dir": (folder := tmp_path / "parts"), "checkpoint_keep": 2}
    split = {"devices": 4, "tensor_parallel": 2, "strategy": "sharded", "batch_size": 6}
    run_ok(**common, **split, steps=2, checkpoint_every=1, checkpoint_mode="background")
    sharded = run_ok(**common, devices=3, strategy="sharded", batch_size=4, steps=2)
    assert 0 < sharded.value("exposed_communication") < 1
    assert sorted(each.name for each in folder.glob("[!.]*")) == [
        "step-000000002.shards",
        "step-000000004.shards",
    ]
    assert len(list(folder.glob("*4.shards/*.safetensors"))) == 4
    last = run_ok(**common, batch_size=12, steps=1)
    assert last.value("loss") == pytest.approx(whole.value("loss"), rel=1e-5)
    ours, wanted = (
        load_file(tmp_path / n / "step-000000005.safetensors") for n in ("parts", "whole")
    )
    for key in wanted:
        np.testing.assert_allclose(ours[key], wanted[key], 1e-3, 1e-5, err_msg=key)

    (folder / "step-000000004.shards" / "shard-00001.safetensors").unlink()
    with pytest.raises(UsageError, match="lacks shard-00001"):
        run_ok(**common, batch_size=12, steps=1)
