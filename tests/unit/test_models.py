import json

import numpy as np
import pytest

from trainmark import UsageError
from trainmark.frameworks.support import require_layers
from trainmark.models import Graph, concat, images, tokens
from trainmark.models.registry import DATASETS, MODELS, find_model
from trainmark.models.weights import initial_weights

# Parameters and billions of multiply-adds, from torchvision, timm and transformers.
EXACT = {
    "vgg11": (132_863_336, 7.61),
    "vgg16": (138_357_544, 15.47),
    "vgg19": (143_667_240, 19.63),
    "resnet18": (11_689_512, 1.81),
    "resnet34": (21_797_672, 3.66),
    "resnet50": (25_557_032, 4.09),
    "resnet101": (44_549_160, 7.80),
    "resnet152": (60_192_808, 11.51),
    "mobilenet_v2": (3_504_872, 0.30),
    "vit_s16": (22_050_664, 4.60),
    "vit_b16": (86_567_656, 17.56),
    "gpt2": (124_439_808, None),
    "smollm2_135m": (134_515_008, None),
    "qwen3_0.6b": (596_049_920, None),
    "llama3_1b": (1_235_814_400, None),
    "llama3_3b": (3_212_749_824, None),
    "llama3_8b": (8_030_261_248, None),
    "llama3_70b": (70_553_706_496, None),
}
# Millions of parameters, as the papers round them.
ROUNDED = {
    "resnet20": 0.27,
    "resnet32": 0.46,
    "resnet44": 0.66,
    "resnet56": 0.85,
    "resnet110": 1.7,
    "densenet40_k12": 1.0,
    "densenet100_k12": 7.0,
    "densenet100_k24": 27.2,
    "inception3": 23.8,
    "inception4": 42.7,
    "googlenet": 7.0,
    "overfeat": 145,
}


@pytest.mark.parametrize("name", EXACT)
def test_published_counts(name):
    graph, (parameters, multiply_adds) = find_model(name).graph(), EXACT[name]
    assert graph.parameter_count == parameters
    if multiply_adds:
        assert graph.flops / 2e9 == pytest.approx(multiply_adds, abs=0.006)


@pytest.mark.parametrize("name", ROUNDED)
def test_counts_in_papers(name):
    assert find_model(name).graph().parameter_count / 1e6 == pytest.approx(ROUNDED[name], rel=0.025)


@pytest.mark.parametrize(("dataset", "count"), [("imagenet", 4_263_877), ("cifar10", 56_332)])
def test_trivial_matches_tf_cnn_benchmarks_with_its_extra_class(dataset, count):
    model = find_model("trivial", dataset)
    examples = model.examples._replace(classes=DATASETS[dataset].classes + 1)
    assert model.graph(examples).parameter_count == count


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.name}-{model.dataset}")
def test_a_graph_travels_as_data(model):
    graph = model.graph()
    copy = Graph(json.loads(json.dumps(graph.data)))
    assert (copy.fingerprint, copy.parameters) == (graph.fingerprint, graph.parameters)
    assert copy.classes == (model.vocabulary or DATASETS[model.dataset].classes)
    assert copy.blocks == graph.blocks


def test_flops_per_token_are_torchtitans():
    model = find_model("llama3_8b")
    work = model.graph(model.examples._replace(size=8192)).token_work
    assert round((work.forward_flops + work.backward_flops) / 1e9, 2) == 57.91


@pytest.mark.parametrize("model", [each for each in MODELS if each.depth], ids=lambda m: m.name)
def test_a_language_model_is_cut_by_whole_blocks(model):
    one, two, whole = (model.graph(layers=count).parameter_count for count in (1, 2, None))
    assert whole == one + (model.depth - 1) * (two - one)
    with pytest.raises(UsageError, match="can only cut"):
        model.graph(layers=model.depth + 1)


@pytest.mark.parametrize(
    ("framework", "model", "message"),
    [
        ("tensorflow", "llama_tiny", r"TensorFlow cannot .* rms_norm_1 .* torch or jax\.$"),
        ("mxnet", "vit_s16", r"MXNet cannot .* torch or jax or tensorflow\.$"),
    ],
)
def test_a_framework_refuses_layers_that_it_lacks(framework, model, message):
    with pytest.raises(UsageError, match=message):
        require_layers(framework, find_model(model).graph(), model)


def test_the_same_shapes_are_not_the_same_model():
    v1, v1_5 = (find_model(name).graph() for name in ("resnet50_v1", "resnet50"))
    assert v1.parameter_count == v1_5.parameter_count
    assert v1.fingerprint != v1_5.fingerprint


def test_initial_weights_follow_the_seed_and_the_fan_in():
    graph = find_model("lenet").graph()
    first, again, other = (dict(initial_weights(graph, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first["conv_2.weight"], again["conv_2.weight"])
    assert not np.array_equal(first["conv_2.weight"], other["conv_2.weight"])
    assert first["conv_2.weight"].std() == pytest.approx((2 / (32 * 25)) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: images(4).conv(8, 5, padding="valid"), "window exceeds 4×4"),
        (lambda: images(4).dense(3), "needs flatten"),
        (lambda: images(4).conv(8, 3) + images(4), "differ"),
        (lambda: images(4).conv(8, 3), "must end in logits"),
        (lambda: concat(images(4), images(4)).flatten().dense(2), "exactly one input"),
        (lambda: tokens(4).embedding(9, 8).dense(5), "cover the vocabulary"),
        (lambda: images(4).flatten(), "at least one layer with weights"),
    ],
)
def test_a_wrong_graph_is_explained(build, message):
    with pytest.raises(UsageError, match=message):
        Graph.ending_in(build())
