"""A layer graph as a PyTorch module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainmark.frameworks.torch.operators import Operators
from trainmark.models.graph import Graph, Layer
from trainmark.models.weights import initial_weights
from trainmark.training.config import TrainConfig


class Weighted(nn.Module):
    """A layer's weights. The layer runs inside its `forward`, where FSDP has gathered them."""

    def forward(self, operator: Callable[..., Tensor], layer: Layer, *inputs: Tensor) -> Tensor:
        return operator(layer, *inputs, **{role: getattr(self, role) for role in layer.weights})


class WeightedNorm(Weighted):
    """Its weights never decay, and stay in fp32."""


class GraphNetwork(nn.Module):
    def __init__(self, graph: Graph, config: TrainConfig) -> None:
        super().__init__()
        self.graph = graph
        self._operators = {training: Operators(config, training) for training in (False, True)}
        folds = config.spec.forward_only and config.spec.preset == "tuned" and not config.compile
        # In inference, a batch norm is a constant factor and shift of the convolution before it.
        self._norm_after = {
            graph.layers[layer.inputs[0]].name: layer
            for layer in (graph.layers if folds else ())
            if layer.kind == "batch_norm"
            and layer.may_overwrite_input
            and graph.layers[layer.inputs[0]].kind == "conv"
        }
        self._folded_norms = {layer.name for layer in self._norm_after.values()}
        self._folded: dict[str, tuple[Tensor, Tensor]] = {}
        for name, values in initial_weights(graph, config.spec.seed):
            owner, role = name.split(".")
            use = graph.parameters[name].use
            if not hasattr(self, owner):
                self.add_module(owner, Weighted() if use == "weight" else WeightedNorm())
            # A copy, because PyTorch aligns its own memory for vector instructions.
            tensor = torch.from_numpy(values).clone()
            if use == "statistic":
                getattr(self, owner).register_buffer(role, tensor)
            else:
                getattr(self, owner).register_parameter(role, nn.Parameter(tensor))

    def forward(self, x: Tensor, observe: Callable[[Layer, Tensor], None] | None = None) -> Tensor:
        logits: Tensor = self.graph.walk(self._run_layer, x, observe)
        return logits

    def _run_layer(self, layer: Layer, *inputs: Tensor) -> Any:
        operator = getattr(self._operators[self.training], layer.kind)
        if layer.name in self._norm_after:
            return operator(layer, *inputs, *self._fold(layer))
        if layer.name in self._folded_norms:
            return inputs[0]
        if layer.weights:
            return getattr(self, layer.owner)(operator, layer, *inputs)
        return operator(layer, *inputs)

    def _fold(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """Worked out at the first step, since a forward-only run's weights never change."""
        if layer.name not in self._folded:
            norm = self._norm_after[layer.name]
            own, theirs = getattr(self, layer.name), getattr(self, norm.name)
            factor = (
                getattr(theirs, "weight", 1) * (theirs.variance + norm.options["epsilon"]).rsqrt()
            )
            bias = (getattr(own, "bias", 0) - theirs.mean) * factor + theirs.bias
            self._folded[layer.name] = own.weight * factor[:, None, None, None], bias
        return self._folded[layer.name]

    def separable_layers(self) -> list[nn.Module]:
        """Those whose weights no other layer uses."""
        tied = {layer.owner for layer in self.graph.layers if layer.owner != layer.name}
        return [module for name, module in self.named_children() if name not in tied]
