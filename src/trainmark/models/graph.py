"""A finished layer graph: named layers in order, with their shapes and parameters."""

import collections
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainmark.models.builder import Node
from trainmark.models.kinds import Parameter, Shape, infer, require

MAX_LAYERS = 100_000

# Their outputs are new arrays that their own gradients do not need.
_OVERWRITABLE = ("conv", "dense", "batch_norm", "add")


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    kind: str
    inputs: tuple[int, ...]  # indices of earlier layers
    options: Mapping[str, Any]
    input_shapes: tuple[Shape, ...]
    shape: Shape
    weights: Mapping[str, str]  # role, such as "bias", to the parameter's name
    owner: str  # the layer whose weights these are: itself, unless it is tied to another
    last_reader_of: tuple[int, ...]
    may_overwrite_input: bool


class TokenWork(NamedTuple):
    """What one token costs a language model, by torchtitan's convention."""

    weights: float  # that it passes through
    trained_weights: float
    attention: float  # forward FLOPs, with nothing saved by a causal mask

    @property
    def forward_flops(self) -> int:
        return round(2 * self.weights + self.attention)

    @property
    def backward_flops(self) -> int:
        """Recomputation is not counted, and a frozen weight needs no gradient."""
        return round(2 * (self.weights + self.trained_weights + self.attention))


class Graph:
    """A model that ends in logits; its loss is the mean cross-entropy over them."""

    def __init__(self, data: list[Any]) -> None:
        """`data` is a list of [kind, input indices, options, index of a tied layer or None].

        The last layer of a repeated block also has the index of the block's input.
        """
        require(len(data) <= MAX_LAYERS, f"A graph may have at most {MAX_LAYERS:,} layers.")
        kinds = [kind for kind, *_ in data]
        require(kinds.count("input") == 1, "A graph needs exactly one input.")
        self.data = data
        self.layers: list[Layer] = []
        self.parameters: dict[str, Parameter] = {}
        self.flops = self.backward_flops = 0  # for one image or one whole sequence
        has_gradient: list[bool] = []  # of each layer's output: whether weights lead to it
        readers = collections.defaultdict(list)
        for index, (_, inputs, *_) in enumerate(data):
            for source in inputs:
                readers[source].append(index)
        counts: collections.Counter[str] = collections.Counter()
        for index, (kind, inputs, options, tied, *_) in enumerate(data):
            label = options["function"] if kind == "activation" else kind
            counts[label] += 1
            name = f"{label}_{counts[label]}"
            shapes = [self.layers[source].shape for source in inputs]
            shape, parameters, flops = infer(kind, shapes, options)
            owner = name if tied is None else self.layers[tied].name
            weights = {role: f"{owner}.{role}" for role in parameters}
            if tied is None:
                self.parameters |= {weights[role]: each for role, each in parameters.items()}
            self.flops += flops
            # A product's gradient for either factor costs as much as the product itself.
            for_input = any(has_gradient[source] for source in inputs)
            self.backward_flops += flops * (for_input + (bool(parameters) or for_input))
            has_gradient.append(for_input or bool(parameters))
            first = inputs[0] if inputs else index
            layer = Layer(
                name=name,
                kind=kind,
                inputs=tuple(inputs),
                options=options,
                input_shapes=tuple(shapes),
                shape=shape,
                weights=weights,
                owner=owner,
                last_reader_of=tuple({source for source in inputs if readers[source][-1] == index}),
                may_overwrite_input=kinds[first] in _OVERWRITABLE and len(readers[first]) == 1,
            )
            self.layers.append(layer)
        self._check_ends()
        self.blocks = [range(row[4] + 1, end + 1) for end, row in enumerate(data) if row[4:]]
        for edge in {edge for block in self.blocks for edge in (block.start, block.stop)}:
            crossing = any(source < edge - 1 and own[-1] >= edge for source, own in readers.items())
            require(not crossing, "Only a block's input and its output may cross its edges.")
        is_flat = all(a.stop <= b.start for a, b in itertools.pairwise(self.blocks))
        require(is_flat, "Repeated blocks cannot be nested.")

    def _check_ends(self) -> None:
        output = self.layers[-1].shape
        wanted = self.input_shape if self.reads_tokens else ()
        require(output[:-1] == wanted, f"A graph must end in logits, not in shape {output}.")
        require(self.trainable, "A graph needs at least one layer with weights.")
        for layer in self.layers:
            reads_tokens = self.reads_tokens and 0 in layer.inputs
            require(
                reads_tokens == (layer.kind == "embedding"),
                "Tokens go into an embedding layer, and nothing else does.",
            )
            if reads_tokens:
                vocabulary = layer.options["vocabulary"]
                require(vocabulary == self.classes, "The logits must cover the vocabulary.")

    @classmethod
    def ending_in(cls, output: Node) -> "Graph":
        found, waiting = {output}, [output]
        while waiting:
            new = set(waiting.pop().inputs) - found
            found |= new
            waiting += new
        ordered = sorted(found, key=lambda node: node.serial)
        index = {node: position for position, node in enumerate(ordered)}
        tied = {node: index[node.tied] for node in ordered if node.tied}
        rows = {n: [n.kind, [index[i] for i in n.inputs], n.options, tied.get(n)] for n in ordered}
        for node, row in rows.items():
            if node.block_input:
                row.append(index[node.block_input])
        return cls(list(rows.values()))

    @property
    def input_shape(self) -> Shape:
        return self.layers[0].shape

    @property
    def reads_tokens(self) -> bool:
        return bool(self.layers[0].options["tokens"])

    @property
    def has_language_head(self) -> bool:
        """Whether it reads tokens, and only its last layer makes logits."""
        return self.reads_tokens and self.layers[-1].kind == "dense"

    @property
    def classes(self) -> int:
        return self.layers[-1].shape[-1]

    @property
    def trainable(self) -> dict[str, Parameter]:
        return {name: each for name, each in self.parameters.items() if each.use != "statistic"}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(each.shape) for each in self.trainable.values())

    @property
    def fingerprint(self) -> str:
        """Equal for graphs that compute the same thing."""
        layers = json.dumps([row[:4] for row in self.data], sort_keys=True)
        return hashlib.sha256(layers.encode()).hexdigest()[:16]

    @property
    def token_work(self) -> TokenWork:
        """Of a language model. A table that is only looked up costs nothing."""
        computing = (each for each in self.layers if each.kind not in ("embedding", "positions"))
        names = [name for layer in computing for name in layer.weights.values()]
        weights = sum(math.prod(self.parameters[name].shape) for name in names)
        attention = sum(
            4 * math.prod(each.shape) for each in self.layers if each.kind.endswith("attention")
        )
        return TokenWork(weights, weights, attention)

    def has(self, kind: str) -> bool:
        return any(layer.kind == kind for layer in self.layers)

    def without_dropout(self) -> "Graph":
        return Graph(
            [[k, i, {"rate": 0} if k == "dropout" else o, *r] for k, i, o, *r in self.data]
        )

    def evaluate(
        self,
        operators: Any,
        weights: Mapping[str, Any],
        inputs: Any,
        observe: Callable[[Layer, Any], None] | None = None,
    ) -> Any:
        """Run the layers through a framework's `operators`, which has a method for each kind."""

        def run(layer: Layer, *arguments: Any) -> Any:
            own = {role: weights[name] for role, name in layer.weights.items()}
            return getattr(operators, layer.kind)(layer, *arguments, **own)

        return self.walk(run, inputs, observe)

    def walk(
        self,
        run: Callable[..., Any],
        inputs: Any,
        observe: Callable[[Layer, Any], None] | None = None,
    ) -> Any:
        """Call `run(layer, *its inputs)` in order, and let go of each output after its last use."""
        values: dict[int, Any] = {}
        for index, layer in enumerate(self.layers):
            arguments = [values[source] for source in layer.inputs] if index else [inputs]
            values[index] = run(layer, *arguments)
            if observe:
                observe(layer, values[index])
            for source in layer.last_reader_of:
                del values[source]
        return values[len(self.layers) - 1]

    def all_outputs(self, operators: Any, weights: Mapping[str, Any], inputs: Any) -> list[Any]:
        """Every layer's output, from operators that overwrite none."""
        outputs: list[Any] = []
        self.evaluate(operators, weights, inputs, lambda _, value: outputs.append(value))
        return outputs
