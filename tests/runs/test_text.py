"""Whole runs of language models on real text."""

import dataclasses
import math
from pydoc_data.topics import topics

import pytest
from support import run_ok

from trainmark.core.result import Metric
from trainmark.report.html.curves import timelines
from trainmark.results.comparable import mismatches
from trainmark.stats.estimates import positive_sample

PADDED = """
import torch
def build():
    ids = torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0], [1, 0, 0, 0]])
    layers = torch.nn.Embedding(9, 6, padding_idx=0), torch.nn.Linear(6, 9)
    return torch.nn.Sequential(*layers), (ids, ids)
"""


@pytest.fixture
def tiny(tmp_path):
    (file := tmp_path / "python.txt").write_text(
        topics["specialnames"][:12_000], "ascii", "replace"
    )
    return {"model": "llama_tiny", "data": file, "tokenizer": "bytes", "sequence_length": 32}


def test_llama_tiny_lowers_its_held_out_loss_on_real_text(tiny, store):
    result = run_ok(**tiny, epochs=1, warmup=1, eval_at="1,20", learning_rate=0.003)
    first, *_, last = result.evaluations
    assert last.loss < 3.5 < 6 < first.loss
    assert (last.tokens, last.step, result.data.tokens) == (1199, 43, 10_801)
    assert result.value("perplexity") == pytest.approx(math.exp(result.value("eval_loss")))
    assert (result.metrics["throughput"].unit, result.value("samples")) == ("tokens/s", 42 * 8 * 32)
    assert (result.data.tokenizer, result.data.format) == ("bytes", "txt")
    assert "Perplexity" in str(timelines(store / result.id, 100))


@pytest.mark.slow
def test_a_resumed_run_on_split_layers_gives_one_processs_held_out_loss(tiny, tmp_path):
    options = tiny | {"eval_every": 2, "warmup": 0, "checkpoint_dir": tmp_path / "saved"}
    whole = run_ok(**options | {"checkpoint_dir": None}, steps=4)
    run_ok(**options, steps=2, devices=2, batch_size=4, strategy="sharded")
    resumed = run_ok(**options, steps=2, devices=2, batch_size=8, tensor_parallel=2)
    scored = run_ok(**tiny, eval=True, checkpoint_dir=tmp_path / "saved", batch_size=5)
    for each in (resumed, scored):
        assert each.value("eval_loss") == pytest.approx(whole.value("eval_loss"), rel=1e-4)
        assert each.evaluations[-1].tokens == 1199


@pytest.mark.slow
def test_padding_is_left_out_on_every_rank_and_no_baseline_in_samples_matches(model_file, tmp_path):
    options = {"model": model_file(PADDED), "checkpoint_dir": tmp_path / "saved"}
    result = run_ok(**options, devices=2, strategy="sharded", batch_size=1, steps=3, warmup=0)
    scored = run_ok(**options, eval=True, eval_batches=2)
    assert (scored.evaluations[0].step, scored.evaluations[0].tokens) == (3, 2 * 12)
    assert (result.metrics["throughput"].unit, result.value("samples")) == ("tokens/s", 3 * (4 + 2))
    old = dataclasses.replace(
        result,
        spec=result.spec.merged({"sequence_length": None}),
        metrics=result.metrics | {"throughput": Metric(5.0, "samples/s", "higher")},
    )
    assert [each.name for each in mismatches(old, result, "throughput")] == ["sequence_length"]
    assert positive_sample([old], "throughput", "tokens/s") is None
