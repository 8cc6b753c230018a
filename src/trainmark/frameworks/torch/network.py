"""A layer graph as a PyTorch module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trainmark.core.specs.train import TrainSpec
from trainmark.frameworks.torch.operators import Operators
from trainmark.models.graph import Graph, Layer
from trainmark.models.weights import initial_weights


class NormWeights(nn.Module):
    """Holds the weights of a normalisation layer, which never decay and stay in fp32."""


class GraphNetwork(nn.Module):
    def __init__(self, graph: Graph, spec: TrainSpec) -> None:
        super().__init__()
        self.graph = graph
        self._operators = {training: Operators(spec, training) for training in (False, True)}
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        for name, values in initial_weights(graph, spec.seed):
            layer, role = name.split(".")
            use = graph.parameters[name].use
            if not hasattr(self, layer):
                self.add_module(layer, nn.Module() if use == "weight" else NormWeights())
            owner = self.get_submodule(layer)
            # A copy, because PyTorch aligns its own memory for vector instructions.
            tensor = torch.from_numpy(values).clone()
            if use == "statistic":
                owner.register_buffer(role, tensor)
            else:
                owner.register_parameter(role, nn.Parameter(tensor))
            self._owners[name] = (owner, role)

    def forward(self, x: Tensor, observe: Callable[[Layer, Tensor], None] | None = None) -> Tensor:
        weights = {name: getattr(owner, role) for name, (owner, role) in self._owners.items()}
        logits: Tensor = self.graph.evaluate(self._operators[self.training], weights, x, observe)
        return logits
