"""A language model's layer graph, in the modules that FSDP, peft and torchao know."""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.language import LanguageModel, LanguageTrainer
from trainmark.frameworks.torch.operators import Operators
from trainmark.models.graph import Graph, Layer, TokenWork
from trainmark.models.weights import initial_weights, rope_angles
from trainmark.training.config import TrainConfig

Observe = Callable[[Tensor], None]


class Operator(nn.Module):
    def __init__(self, layer: Layer, operators: dict[bool, Operators]) -> None:
        super().__init__()
        self._layer, self._operators = layer, operators

    def forward(self, *inputs: Tensor) -> Any:
        operator = getattr(self._operators[self.training], self._layer.kind)
        return operator(self._layer, *inputs, *(getattr(self, r) for r in self._layer.weights))


class OperatorNorm(Operator):
    """Its weights never decay."""


class Rope(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        angles = rope_angles(layer)[:, None, None, :]  # tokens, heads, halves, pairs
        for name, table in (("cos", np.cos(angles)), ("sin", np.sin(angles) * [[-1], [1]])):
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        halves = x.unflatten(2, (-1, 2, self.cos.shape[-1]))  # type: ignore[no-untyped-call]
        turned: Tensor = torch.addcmul(halves * self.cos, halves.flip(3), self.sin)
        return turned.flatten(2).to(x.dtype)


class Stage(nn.Module):
    """Consecutive layers with one input: a block, or what lies before or after the blocks."""

    def __init__(self, modules: list[nn.Module], inputs: list[tuple[int, ...]]) -> None:
        super().__init__()
        # Counted from the stage's input, so that the compiler sees all blocks as the same.
        self.layers, self._inputs = nn.ModuleList(modules), inputs

    def forward(self, x: Tensor, observe: Observe | None = None) -> Tensor:
        values = [x]
        for module, inputs in zip(self.layers, self._inputs, strict=True):
            values.append(module(*[values[index] for index in inputs]))
            if observe:
                observe(values[-1])
        return values[-1]


class GraphLanguageModel(LanguageModel):
    """For a graph that reads tokens and ends in a dense layer."""

    def __init__(self, graph: Graph, config: TrainConfig) -> None:
        super().__init__()
        self.graph, self._spec, self._is_traced = graph, config.spec, config.is_traced
        self._operators = {
            mode: Operators(config, mode, overwrites=False) for mode in (False, True)
        }
        self._ropes: dict[str, Rope] = {}
        last = len(graph.layers) - 1
        edges = sorted({1, last, *(edge for b in graph.blocks for edge in (b.start, b.stop))})
        self._spans = list(itertools.starmap(range, itertools.pairwise(edges)))
        self.stages = nn.ModuleList(map(self._stage, self._spans))
        self.head = self._module(graph.layers[last])
        self._indices = {"head": last} | {
            f"stages.{number}.layers.{index - span.start}": index
            for number, span in enumerate(self._spans)
            for index in span
        }

    def _stage(self, span: range) -> Stage:
        layers = [self.graph.layers[index] for index in span]
        inputs = [tuple(source - span.start + 1 for source in each.inputs) for each in layers]
        return Stage(list(map(self._module, layers)), inputs)

    def _module(self, layer: Layer) -> nn.Module:
        if layer.kind == "dense":
            sides = layer.input_shapes[0][-1], layer.shape[-1]
            return nn.Linear(*sides, bias="bias" in layer.weights, device="meta")
        if layer.kind == "embedding":
            table = torch.empty(self.graph.parameters[layer.weights["weight"]].shape, device="meta")
            return nn.Embedding(len(table), layer.shape[-1], _weight=table)
        if layer.kind == "rope":  # all blocks share the tables
            if (key := repr(layer.options)) not in self._ropes:
                self._ropes[key] = Rope(layer)
            return self._ropes[key]
        return (OperatorNorm if layer.kind.endswith("norm") else Operator)(layer, self._operators)

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Any:
        for stage in self.stages:
            x = stage(x)
        return self.head(x) if labels is None else self.loss_after_head(x, labels)

    def layer_outputs(self, x: Tensor, observe: Observe) -> None:
        observe(x)
        for stage in self.stages:
            x = stage(x, observe)
        observe(self.head(x))

    def blocks(self) -> list[nn.Module]:
        pairs = zip(self.stages, self._spans, strict=True)
        return [stage for stage, span in pairs if span in self.graph.blocks]

    def vocabulary_layers(self) -> tuple[nn.Module, nn.Module]:
        return self.get_submodule("stages.0.layers.0"), self.head

    def initialize(self, part: nn.Module, device: torch.device) -> None:
        spans = [
            span for stage, span in zip(self.stages, self._spans, strict=True) if stage is part
        ]
        in_blocks = {index for block in self.graph.blocks for index in block}
        users: dict[str, list[tuple[nn.Module, str]]] = {}
        for path, index in self._indices.items():
            if index in spans[0] if spans else index not in in_blocks:
                for role, name in self.graph.layers[index].weights.items():
                    users.setdefault(name, []).append((self.get_submodule(path), role))
        for name, values in self._initial_weights(users):
            # A copy, because PyTorch aligns its own memory for vector instructions.
            weight = nn.Parameter(values.to(device, copy=not self._is_traced))
            for module, role in users[name]:
                module.register_parameter(role, weight)

    def _initial_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        if self._is_traced:
            return ((name, torch.empty(self.graph.parameters[name].shape)) for name in names)
        drawn = initial_weights(self.graph, self._spec.seed, only=names)
        return ((name, torch.from_numpy(values)) for name, values in drawn)

    def variable_name(self, parameter: str) -> str:
        words = parameter.split(".")
        depth = 1 if words[0] == "head" else 4
        layer = self.graph.layers[self._indices[".".join(words[:depth])]]
        return ".".join([layer.owner, *words[depth:]])

    def token_work(self, trainer: LanguageTrainer) -> TokenWork:
        work = self.graph.token_work
        if not self._spec.lora:
            return work
        adapters = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        return work._replace(weights=work.weights + adapters, trained_weights=adapters)

    def tensor_parallel_styles(self, ranks: int) -> dict[str, str]:
        """A dense layer splits its outputs, and the next one joins them again."""
        layers, styles, split = self.graph.layers, {}, set()
        span = self.graph.blocks[0] if self.graph.has("grouped_attention") else None
        if not span:
            raise UsageError(
                f"--tensor-parallel needs the Llama family, and not {self._spec.model}."
            )
        for index in span:
            layer, path = layers[index], f"layers.{index - span.start}"
            reads_split = layer.inputs[0] in split
            if layer.kind == "dense":
                styles[path] = "rowwise" if reads_split else "colwise"
            elif layer.kind == "rms_norm":
                styles[path] = "replicated_with_grad_allreduce" if reads_split else "shared_output"
            if (layer.kind == "dense") != reads_split:
                split.add(index)
                size = layer.options.get("head_size", 1)
                sides = [shape[-1] for shape in (layer.shape, *layer.input_shapes[1:])]
                if uneven := [side // size for side in sides if side // size % ranks]:
                    raise UsageError(
                        f"--tensor-parallel {ranks} must divide the {uneven[0]} "
                        f"{'heads' if size > 1 else 'features'} in a layer of {self._spec.model}."
                    )
        return styles
