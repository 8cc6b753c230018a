import json

import numpy as np
import pytest
from support import TINY, cli

import trainmark
from trainmark.models import Graph, concat, images, tokens
from trainmark.models.registry import MODELS
from trainmark.models.zoo.llama import LlamaShape, llama

ALL = "torch,jax,tensorflow,mxnet"
SLOW = pytest.mark.slow

# The second framework gets a graph with one thing wrong.
FAULTY = """
import sys
from trainmark.models import images
def build():
    wrong = "jax" in sys.modules
    x = images(8).conv(4, 3).relu().conv(4, 3, 2, {padding})
    return x.batch_norm({constant}).relu().flatten().dense(3)
"""


def awkward_images():
    x = images(13, 4).conv(8, (1, 3)).activation("gelu").lrn(2, 0.1, 0.75)
    x = x.conv(8, 4, groups=2).activation("relu6").max_pool(3, 2, 1)
    x = concat(x.conv(16, 3, groups=8), x.average_pool(3, 1, "same"), x.max_pool(3, 1, "same"))
    x = x.conv(6, 1, bias=False).batch_norm(scale=None, decay=0.5).average_pool(2, 2, "same")
    x = x.conv(10, 3, 2).activation("silu") * x.conv(10, 3, 2) + x.shortcut(10, 2)
    return concat(x.flatten(), x.global_average()).dense(6).batch_norm().relu().dense(3)


def awkward_tokens():
    embedding = tokens(5).embedding(7, 8)
    x = embedding.positions(9)
    x = x + x.layer_norm().attention(2, causal=True).activation("gelu_tanh").dense(8)
    return x.tied_dense(embedding)


def awkward_patches():
    x = images(8).conv(8, 4, 4, "valid").as_tokens().class_token().positions()
    return x.attention(4).layer_norm().first_token().dense(3)


def awkward_llama():
    """QK norm, an untied head, and rotations that RoPE scaling keeps, blends and stretches."""
    return llama(tokens(70), 11, LlamaShape(8, 4, 2, 16, 12, 5e5, False, 8, True), 1)


@pytest.mark.parametrize("framework", ["jax", "tensorflow", pytest.param("mxnet", marks=SLOW)])
def test_every_layer_kind_trains_as_in_pytorch(drive, framework):
    builds = [awkward_images] + [awkward_tokens, awkward_patches] * (framework != "mxnet")
    builds += [awkward_llama] if framework == "jax" else []
    options = {b.__name__: {"graph": Graph.ending_in(b()).data, "batch_size": 4} for b in builds}
    # Adam would magnify the rounding of gradients that are truly zero.
    options = {name: each | {"optimizer": "momentum"} for name, each in options.items()}
    cases = {name: {"options": each, "rates": [0.05] * 3} for name, each in options.items()}
    wanted, found = drive("torch", cases), drive(framework, cases)
    for name in cases:
        for key in found[name].keys() - {"inputs", "compilations"}:
            np.testing.assert_allclose(found[name][key], wanted[name][key], atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    ("flags", "frameworks"),
    [
        ("lenet", "torch,jax,tensorflow"),
        *(
            pytest.param(flags, ALL, marks=SLOW)
            for flags in [
                "resnet20",
                "alexnet --dataset cifar10",
                "vgg11 --image-size 32",
                "googlenet --image-size 64 --steps 2",
                "inception3 --image-size 139 --steps 2",
                "resnet50 --image-size 96 --steps 2",
                "mobilenet_v2 --image-size 96",
                "densenet40_k12 --image-size 16",
            ]
        ),
        pytest.param("vit_s16 --image-size 64", "torch,jax,tensorflow", marks=SLOW),
        pytest.param(
            "gpt2 --layers 2 --sequence-length 16 --classes 512", "torch,jax,tensorflow", marks=SLOW
        ),
        pytest.param("llama_tiny --layers 1 --sequence-length 16", None, marks=SLOW),
    ],
)
def test_verify_passes(flags, frameworks):
    chosen = ["--frameworks", frameworks] if frameworks else []
    done = cli("verify", "--model", *flags.split(), *chosen, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    first, *others = json.loads(done.stdout)["frameworks"]
    assert ",".join(each["framework"] for each in (first, *others)) == (frameworks or "torch,jax")
    for other in others:
        assert other["losses"] == pytest.approx(first["losses"], rel=1e-4)
        assert len(other["losses"]) == (2 if "--steps" in flags else 3)


@pytest.mark.parametrize(
    ("padding", "constant", "named"),
    [
        ("1 if wrong else 'same'", "", "conv_2: its output"),
        ("1", "epsilon=1e-2 if wrong else 1e-5", "batch_norm_1: its output"),
        ("1", "decay=0.99 if wrong else 0.9", "batch_norm_1.mean: its statistic"),
    ],
)
def test_verify_names_the_first_layer_that_differs(model_file, padding, constant, named):
    model = model_file(FAULTY.format(padding=padding, constant=constant))
    done = cli("verify", "--model", model, "--frameworks", "torch,jax")
    assert done.returncode == 1, done.stderr
    assert f"jax differs first at {named}" in done.stdout


@SLOW
def test_jax_trains_a_llama_in_16_bits(drive):
    options = {"graph": Graph.ending_in(awkward_llama()).data, "optimizer": "momentum"}
    cases = {
        precision: {"options": options | {"precision": precision}, "rates": [0.5] * 3}
        for precision in ("fp32", "bf16", "fp16")
    }
    found = drive("jax", cases)
    for precision in ("bf16", "fp16"):
        np.testing.assert_allclose(found[precision]["losses"], found["fp32"]["losses"], rtol=5e-3)
        key = "after/velocity/embedding_1.weight"
        wanted = found["fp32"][key]
        assert np.linalg.norm(found[precision][key] - wanted) < 0.05 * np.linalg.norm(wanted)


def test_a_run_that_skips_most_steps_is_invalid():
    result = trainmark.run(
        **TINY, precision="fp16", loss_scale=2**30, steps=4, warmup=0, quiet=True
    )
    assert (result.status, result.value("skipped_steps")) == ("invalid", 4)


@SLOW
@pytest.mark.parametrize("framework", ALL.split(","))
@pytest.mark.parametrize("family", sorted({model.build for model in MODELS}))
def test_every_model_takes_a_training_step(drive, framework, family):
    if framework == "mxnet" and family.startswith("transformer"):
        pytest.skip("MXNet has no transformer layers")
    if framework in ("mxnet", "tensorflow") and family.startswith("llama"):
        pytest.skip("It lacks the Llama family's layers")
    cases, classes = {}, {}
    models = [model for model in MODELS if model.build == family]
    if framework != "torch":  # deeper ones repeat the same layers, and take minutes to compile
        most = 1.2 * min(len(model.graph().layers) for model in models)
        models = [model for model in models if len(model.graph().layers) <= most]
    for model in models:
        name = f"{model.name}-{model.dataset}"
        options = {"model": model.name, "dataset": model.dataset, "batch_size": 2}
        options |= {"sequence_length": 16} if model.dataset == "text" else {}
        options |= {"image_size": 64} if family == "resnet:resnet" else {}
        classes[name] = model.examples.classes
        if family.startswith("llama"):  # its own heads and RoPE, with small weights
            shape, classes[name] = model.arguments[0]._replace(width=32, ffn=64), 256
            graph = Graph.ending_in(llama(tokens(16), 256, shape, 1))
            options = {"graph": graph.data, "batch_size": 2}
        cases[name] = {"options": options, "rates": [0.001], "keep_state": False}
    for name, found in drive(framework, cases).items():
        assert 0.2 < found["losses"][0] / np.log(classes[name]) < 3, name
