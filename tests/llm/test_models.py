"""The Llama family and hf: models on PyTorch: what they compute, and what that is said to cost."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from in_process import job_for, train
from support import run_ok

from trainmark import UsageError
from trainmark.frameworks.torch import products
from trainmark.frameworks.torch.chunked_loss import ChunkedLoss
from trainmark.frameworks.torch.runtime import TorchRuntime
from trainmark.models import Graph, tokens
from trainmark.models.zoo.llama import LlamaShape, llama

SHORT = {"sequence_length": 16, "batch_size": 2}


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_logits_match_transformers(kind):
    is_qwen = kind == "qwen3"
    shape = LlamaShape(48, 4, 2, 16, 80, 5e5, is_qwen, None if is_qwen else 8, is_qwen, 1e-6)
    rope = {"rope_type": "default" if is_qwen else "llama3", "rope_theta": 5e5}
    if not is_qwen:
        rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope["original_max_position_embeddings"] = 8192
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes,
        rope_parameters=rope,
        tie_word_embeddings=is_qwen,
        max_position_embeddings=9000,
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    ours = job_for(graph=Graph.ending_in(llama(tokens(200), 99, shape, 2)).data).trainer
    order = ["input_layernorm", "q_proj", "q_norm", "k_proj", "k_norm", "v_proj", "o_proj"]
    order += ["post_attention_layernorm", "gate_proj", "up_proj", "down_proj"]
    weights = [theirs.model.embed_tokens.weight]
    for block in theirs.model.layers:
        own = {name.split(".")[-2]: weight for name, weight in block.named_parameters()}
        weights += [own[name] for name in order if name in own]
    weights += [theirs.model.norm.weight] + ([] if is_qwen else [theirs.lm_head.weight])
    names = [key for key in ours.variables if key.startswith("mean/")]
    names.sort(key=lambda key: list(ours.module.graph.parameters).index(key[5:]))
    for name, weight in zip(names, weights, strict=True):
        # Large enough that attention is far from uniform, so that wrong angles would show.
        torch.nn.init.normal_(weight, 1 if weight.ndim == 1 else 0, 0.2)
        ours.assign(name[5:], weight.detach().numpy())
    inputs = torch.randint(99, (2, 200))
    torch.testing.assert_close(ours.forward(inputs), theirs(inputs).logits, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_the_chunked_loss_and_its_gradients_are_those_of_whole_logits(seed):
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    rows, width, size = (int(rng.integers(2, most)) for most in (450, 20, 150))
    x, weight, bias = (
        torch.randn(s, requires_grad=True) for s in [(2, rows, width), (size, width), (size,)]
    )
    bias, labels = bias if seed % 3 else None, torch.randint(size, (2, rows))
    labels[1, : rows // 2] = -100
    product = products.onednn_product if seed % 4 > 1 else products.library_product
    chunked = ChunkedLoss(torch.float32, 64, aligns=bool(seed % 2), product=product)
    logits = torch.nn.functional.linear(x, weight, bias)
    losses = chunked(x, weight, bias, labels), torch.nn.functional.cross_entropy(logits.mT, labels)
    inputs = [each for each in (x, weight, bias) if each is not None]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(3 * loss, inputs)] for loss in losses))


@pytest.mark.parametrize("padding", [None, 3])
def test_a_tied_table_gets_the_gradients_of_both_its_uses(padding):
    table, chunked = torch.nn.Embedding(9, 4, padding), ChunkedLoss(torch.float32, 64)
    inputs, labels = torch.randint(9, (2, 2, 300))
    ours = chunked(chunked.look_up(table, inputs).tanh(), table.weight, None, labels)
    whole = torch.nn.functional.cross_entropy((table(inputs).tanh() @ table.weight.T).mT, labels)
    torch.testing.assert_close(*(torch.autograd.grad(each, table.weight) for each in (ours, whole)))


def test_onednn_never_takes_its_reference_kernel(capfd):
    gradient, rows = torch.randn(64, 900), torch.randn(64, 32)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        found = products.onednn_product(gradient.t()[:400], rows.t(), None)
    torch.testing.assert_close(found, gradient.t()[:400] @ rows, atol=1e-4, rtol=1e-4)
    (line,) = (
        each
        for each in capfd.readouterr().out.splitlines()
        if ",exec,cpu," in each and "reorder" not in each
    )
    assert ",ref" not in line


def test_onednn_trains_as_the_default_library_does(monkeypatch):
    plain = train(job_for(model="llama_tiny", preset="stock", optimizer="sgd", **SHORT))
    monkeypatch.setattr(products, "choose_product", lambda config: products.onednn_product)
    assert train(job_for(model="llama_tiny", optimizer="sgd", **SHORT)) == pytest.approx(
        plain, 1e-5
    )


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_moe", "mixtral", "bert", "t5", "bart"])
def test_a_hub_model_trains_on_the_loss_that_transformers_gives(hub, kind):
    trainer = job_for(model=hub[kind], **SHORT).trainer
    inputs, labels = torch.randint(4, 300, (2, 2, 16))
    arguments, counted = trainer.module._arguments(inputs, labels)
    is_causal = kind not in ("bert", "t5", "bart")
    arguments |= {"labels": counted.contiguous()} | ({"shift_labels": labels} if is_causal else {})
    own = trainer.module.train().model.eval()(**arguments).loss
    torch.testing.assert_close(trainer.module(inputs, labels), own)
    # The others cap or shift their logits, or add a loss that balances the experts.
    assert trainer.settings["chunked_loss"] == (kind in ("llama", "qwen3_moe", "bert", "t5"))
    losses = [trainer.train(inputs, labels, 0.01)[0] for _ in range(4)]
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("kind", ["whisper", "vit"])
def test_speech_and_image_models_train(hub, kind):
    job = job_for(model=hub[kind], batch_size=2, activation_checkpointing="full")
    assert job.unit == {"whisper": "samples", "vit": "images"}[kind]
    before = job.trainer.state()
    assert np.isfinite(train(job, lr=0.01)).all()
    changed = [(job.trainer.export(key) != before[key]).any() for key in job.trainer.updater.decay]
    assert np.mean(changed) > 0.9


ATTENTION, FEED_FORWARD, NORMS = 2 * 64 * (64 + 32), 3 * 64 * 128, 2 * 64
SCORES = 12 * 2 * 64 * 16  # 12 × layers × heads × head size × sequence length
DENSE = 2 * (ATTENTION + FEED_FORWARD + NORMS) + 64 + 301 * 64
ADAPTERS = 2 * 4 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))


@pytest.mark.parametrize(
    ("kind", "options", "flops"),
    [
        ("llama", {}, 6 * DENSE + SCORES),  # a tied table counts once
        ("qwen3", {}, 6 * (DENSE + 2 * 2 * 16) + SCORES),  # and an untied one not at all
        ("llama", {"activation_checkpointing": "full"}, 6 * DENSE + SCORES),
        ("llama", {"lora": 4}, 4 * DENSE + 6 * ADAPTERS + SCORES),
        ("llama", {"layers": 1}, 6 * (DENSE - ATTENTION - FEED_FORWARD - NORMS) + SCORES // 2),
        # Two of eight experts, and the router.
        (
            "qwen3_moe",
            {},
            6 * (DENSE + 2 * (32 - FEED_FORWARD + 2 * 3 * 64 * 32 + 8 * 64)) + SCORES,
        ),
    ],
)
def test_flops_follow_torchtitan(hub, kind, options, flops):
    work = job_for(model=hub[kind], **SHORT, **options).token_work
    assert work.forward_flops + work.backward_flops == flops


def test_experts_compute_in_the_precision_that_was_asked_for(hub):
    job = job_for(model=hub["qwen3_moe"], precision="bf16", **SHORT)
    with torch.profiler.profile(record_shapes=True) as profile:
        train(job, steps=1)
    products = [each for each in profile.events() if each.name == "aten::_grouped_mm"]
    assert {each.input_dtypes[0] for each in products} == {"c10::BFloat16"}


def test_a_head_is_untied_where_the_config_says_so(hub, tmp_path):
    fields = json.loads(Path(hub["t5"][3:], "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"tie_word_embeddings": False}))
    tied, untied = (job_for(model=each, **SHORT) for each in (hub["t5"], f"hf:{tmp_path}"))
    assert untied.trainer.parameter_counts()[0] - tied.trainer.parameter_counts()[0] == 301 * 64


def test_a_shared_block_counts_each_time_that_it_runs(hub):
    one, two = (job_for(model=hub["albert"], layers=n, **SHORT).token_work for n in (1, 2))
    assert two.weights - one.weights == 4 * 65 * 64 + 65 * 128 + 129 * 64 + 4 * 64


def test_recomputation_changes_no_loss_and_keeps_less():
    losses, kept = {}, {}
    for mode in ("none", "selective", "full"):
        job = job_for(model="llama_tiny", activation_checkpointing=mode)
        losses[mode] = train(job, steps=2, lr=0.01)
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = job.trainer.module(*torch.zeros(2, 8, 128, dtype=torch.long))
        kept[mode] = sum(event.self_cpu_memory_usage for event in profile.events())
        del loss
    assert losses["none"] == losses["selective"] == losses["full"]
    assert kept["none"] > 1.5 * kept["selective"] > 3 * kept["full"]


def test_lora_trains_the_adapters_alone():
    job = job_for(model="llama_tiny", lora=4, **SHORT)
    before = {key: job.trainer.export(key) for key in job.trainer.variables if "/" not in key}
    assert train(job)[0] == pytest.approx(train(job_for(model="llama_tiny", **SHORT), 1)[0])
    changed = {key for key in before if (job.trainer.export(key) != before[key]).any()}
    assert changed == {key for key in before if "lora_" in key}
    assert job.trainer.parameter_counts() == (656_000 + 19_456, 19_456)


def test_fp8_needs_a_card_that_has_it_and_is_close_to_bf16_when_emulated(monkeypatch):
    with pytest.raises(UsageError, match="does not support fp8 on a CPU"):
        job_for(model="llama_tiny", precision="fp8")
    monkeypatch.setattr(TorchRuntime, "precisions", lambda self: ["bf16", "fp8"])
    jobs = [job_for(model="llama_tiny", precision=each, **SHORT) for each in ("fp8", "bf16")]
    assert sum(type(m).__name__ == "Float8Linear" for m in jobs[0].trainer.module.modules()) == 14
    narrow, wide = (train(job, lr=1e-3) for job in jobs)
    assert narrow == pytest.approx(wide, abs=0.03)
    assert narrow != wide


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "llama_tiny", "layers": 3}, "has 2 layers"),
        ({"model": "resnet20", "layers": 1}, "--layers has no effect"),
        ({"model": "resnet20", "lora": 4}, "--lora has no effect"),
        ({"model": "llama_tiny", "nesterov": True}, "--nesterov needs --optimizer momentum"),
        ({"model": "lenet", "beta2": 0.95}, "--beta2 needs --optimizer adam"),
        ({"model": "llama_tiny", "tensor_parallel": 2}, "number of devices, which is 1"),
        ({"model": "bert", "sequence_length": 513}, "has 512 positions"),
        ({"model": "roberta", "sequence_length": 513}, "has 512 positions"),
        ({"model": "t5", "sequence_length": 15}, "make it even"),
        ({"model": "whisper", "sequence_length": 16}, "--sequence-length"),
        ({"model": "hf:./nowhere"}, "must be a folder with a config.json"),
    ],
)
def test_refusals(hub, options, message):
    with pytest.raises(UsageError, match=message):
        job_for(**options | {"model": hub.get(options["model"], options["model"])})


def test_a_model_that_cannot_fit_the_host_is_refused_before_any_weight_is_drawn():
    with pytest.raises(MemoryError, match="needs 1,051 GiB"):
        job_for(model="llama3_70b")


def test_code_beside_a_config_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(fields), "utf-8-sig")
    with pytest.raises(UsageError, match="authors' own code"):
        job_for(model=f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_a_run_gives_tokens_per_second_under_adamw():
    result = run_ok(model="llama_tiny", layers=1, steps=2, warmup=1)
    assert (result.metrics["throughput"].unit, result.spec["optimizer"]) == ("tokens/s", "adamw")
    assert result.value("samples") == 2 * 8 * 128
    assert result.value("loss") == pytest.approx(math.log(2048), abs=0.1)
    assert result.value("training_flops_per_sample") == 6 * 459_136 + 12 * 128 * 128
