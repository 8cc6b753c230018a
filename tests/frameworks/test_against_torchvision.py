"""Our graphs, given a library's weights, must give that library's outputs."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from trainmark.frameworks.torch.network import GraphNetwork
from trainmark.models.registry import find_model
from trainmark.spec.train import TrainSpec
from trainmark.training.config import TrainConfig

SLOW = ["vgg11", "vgg16", "vgg19", "resnet34", "resnet101", "resnet152"]
ROLES = {"weight": "weight", "bias": "bias", "running_mean": "mean", "running_var": "variance"}


def weights_in_running_order(model, images):
    weights, weighted = [], nn.Conv2d | nn.Linear | nn.BatchNorm2d | nn.LayerNorm
    for module in model.modules():
        if isinstance(module, weighted):
            module.register_forward_pre_hook(lambda module, _: weights.append(module.state_dict()))
    return model(images), weights


@torch.no_grad()
def assert_same_outputs(name, theirs, extra=None):
    torch.manual_seed(0)
    for key, tensor in theirs.state_dict().items():
        if tensor.ndim == 1:  # so that no two layers are alike
            tensor.uniform_(*(0.5, 1) if key.endswith(("weight", "var")) else (-0.1, 0.1))
    images = torch.randn(2, 3, 224, 224)
    wanted, weights = weights_in_running_order(theirs.eval(), images)

    graph = find_model(name).graph()
    state = dict(extra or {})
    layers = [
        layer for layer in graph.layers if layer.weights and f"{layer.name}.weight" not in state
    ]
    for layer, own in zip(layers, weights, strict=True):
        state |= {layer.weights[ROLES[role]]: own[role] for role in own.keys() & ROLES.keys()}
    if name.startswith("vgg"):  # we flatten with channels last
        state["dense_1.weight"] = state["dense_1.weight"].view(-1, 512, 49).mT.flatten(1)
    for forward_only in (False, True):  # which folds batch norm into the convolutions
        ours = GraphNetwork(graph, TrainConfig(spec=TrainSpec(forward_only=forward_only))).eval()
        ours.load_state_dict(state)
        assert (ours(images) - wanted).norm() < 1e-4 * wanted.norm()
    assert (wanted[0] - wanted[1]).norm() > 1e-3 * wanted.norm()


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "resnet50",
        "mobilenet_v2",
        *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW),
    ],
)
def test_convolutional_networks(name):
    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):  # or the input would fade away before the logits
            nn.init.kaiming_normal_(module.weight)
    assert_same_outputs(name, model)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("vit_s16", "vit_small_patch16_224"),
        pytest.param("vit_b16", "vit_base_patch16_224", marks=pytest.mark.slow),
    ],
)
def test_vision_transformers(name, theirs):
    model = timm.create_model(theirs)
    nn.init.normal_(model.cls_token)
    extra = {
        "class_token_1.weight": model.cls_token[0, 0],
        "positions_1.weight": model.pos_embed[0],
    }
    assert_same_outputs(name, model, extra)
