"""Tensor parallelism as Megatron-LM does it: split each block's layers, and the vocabulary."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)

from trainmark.frameworks.torch.language import LanguageModel

_WHOLE, _BY_FEATURE = Replicate(), Shard(-1)


def split_block(block: nn.Module, styles: dict[str, str], mesh: DeviceMesh) -> None:
    """The styles are transformers' own, and two that let several layers share one all-reduce."""
    for path, style in styles.items():
        module = block.get_submodule(path)
        if style == "shared_output":
            module.register_forward_hook(lambda _, __, y: _distributed(y, mesh, _WHOLE))
        elif style == "shared_input":
            module.register_forward_pre_hook(partial(_share_input, mesh), with_kwargs=True)
        else:
            _split_layer(module, style, mesh)


def _split_layer(layer: nn.Module, style: str, mesh: DeviceMesh) -> None:
    """PyTorch's own styles take no LoRA layer."""
    inputs, outputs = {
        "colwise": (_WHOLE, _BY_FEATURE),
        "rowwise": (_BY_FEATURE, _WHOLE),
        # A norm of each head, to which other ranks' heads are like other samples.
        "replicated_with_grad_allreduce": (Shard(0), Shard(0)),
    }[style]
    for name, weight in list(layer.named_parameters()):
        placement: Placement = _WHOLE
        if style == "colwise" and "lora_A" not in name:
            placement = Shard(0)
        elif style == "rowwise" and "lora_B" not in name and weight.ndim == 2:
            placement = Shard(1)
        owner, _, role = name.rpartition(".")
        layer.get_submodule(owner).register_parameter(role, _split(weight, mesh, placement))
    layer.register_forward_pre_hook(lambda _, x: _distributed(x[0], mesh, inputs))
    layer.register_forward_hook(lambda _, __, y: y.redistribute(mesh, [outputs]).to_local())


def split_vocabulary(model: LanguageModel, mesh: DeviceMesh) -> None:
    embedding, head = layers = model.vocabulary_layers()
    parts: dict[Tensor, nn.Parameter] = {}
    for layer in layers:
        for role, weight in list(layer.named_parameters()):
            if weight not in parts:
                parts[weight] = _split(weight, mesh, Shard(0))
            layer.register_parameter(role, parts[weight])
    rows = -(-len(head.get_parameter("weight")) // mesh.size())
    model.loss.group, model.loss.first_token = mesh.get_group(), rows * mesh.get_local_rank()
    embedding.forward = partial(_look_up, embedding, mesh, model.loss.first_token)


def _look_up(embedding: Any, mesh: DeviceMesh, first: int, tokens: Tensor) -> Tensor:
    table, rows = embedding.weight.to_local(), tokens - first
    is_here = (rows >= 0) & (rows < len(table))
    own = nn.functional.embedding(rows * is_here, table) * is_here[..., None]
    if (padding := embedding.padding_idx) is not None:  # its row gets no gradient
        own = torch.where((tokens == padding)[..., None], own.detach(), own)
    whole: Tensor = _distributed(own, mesh, Partial()).full_tensor()
    return whole * getattr(embedding, "scalar_embed_scale", 1)


def _share_input(mesh: DeviceMesh, _: nn.Module, arguments: Any, keywords: Any) -> Any:
    if arguments:
        return (_distributed(arguments[0], mesh, _WHOLE), *arguments[1:]), keywords
    return (), keywords | {"hidden_states": _distributed(keywords["hidden_states"], mesh, _WHOLE)}


def _distributed(x: Tensor, mesh: DeviceMesh, placement: Placement) -> DTensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [placement])


def _split(weight: Tensor, mesh: DeviceMesh, placement: Placement) -> nn.Parameter:
    """Every rank has drawn the same weight, so nothing is sent."""
    part = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
    return nn.Parameter(part.clone(), weight.requires_grad)
