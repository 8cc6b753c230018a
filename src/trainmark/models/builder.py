"""Write a model as a chain of calls: `images(32).conv(16, 3).relu().global_average().dense(10)`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from trainmark.models.kinds import Padding, Pair, Shape, infer, require, same_padding

PaddingChoice = Literal["same", "valid"] | int

_serial_numbers = itertools.count()


class Node:
    """One layer's output. Each method adds a layer after it."""

    def __init__(self, kind: str, *inputs: "Node", tied: "Node | None" = None, **options: Any):
        self.kind, self.inputs, self.tied, self.options = kind, inputs, tied, options
        self.shape: Shape = infer(kind, [node.shape for node in inputs], options).shape
        self.serial = next(_serial_numbers)
        self.block_input: Node | None = None  # set on the last layer of a repeated block

    @property
    def channels(self) -> int:
        return self.shape[-1]

    def conv(
        self,
        channels: int,
        kernel: int | Pair,
        stride: int = 1,
        padding: PaddingChoice = "same",
        *,
        groups: int = 1,
        bias: bool = True,
        std: float | None = None,
        **start: Any,
    ) -> "Node":
        """`same` puts an odd pixel of padding at the bottom and right, as TensorFlow does.

        Weights start with deviation `std` around `mean`, and biases at `first_bias`.
        """
        window = self._window(kernel, stride, padding)
        return Node(
            "conv", self, channels=channels, **window, groups=groups, bias=bias, std=std, **start
        )

    def dense(
        self, units: int, *, bias: bool = True, std: float | None = None, **start: Any
    ) -> "Node":
        return Node("dense", self, units=units, bias=bias, std=std, **start)

    def tied_dense(self, embedding: "Node") -> "Node":
        """Logits over a vocabulary, from the table of an `embedding` layer."""
        fits = embedding.kind == "embedding" and embedding.channels == self.channels
        require(fits, "tied_dense needs an embedding layer of the same width.")
        units = embedding.options["vocabulary"]
        return Node("dense", self, tied=embedding, units=units, bias=False, std=None)

    def batch_norm(
        self, *, epsilon: float = 1e-5, decay: float = 0.9, scale: float | None = 1.0
    ) -> "Node":
        """`scale` is the first value of the learned scale; None means that there is none."""
        return Node("batch_norm", self, epsilon=epsilon, decay=decay, scale=scale)

    def layer_norm(self, *, epsilon: float = 1e-5) -> "Node":
        return Node("layer_norm", self, epsilon=epsilon)

    def rms_norm(self, *, epsilon: float = 1e-5, head_size: int | None = None) -> "Node":
        """With `head_size`, each head is normalised by itself."""
        return Node("rms_norm", self, epsilon=epsilon, size=head_size or self.channels)

    def lrn(self, radius: int, alpha: float, beta: float) -> "Node":
        """x / (1 + alpha · the sum of x² over channels within `radius`) ** beta."""
        return Node("lrn", self, radius=radius, alpha=alpha, beta=beta)

    def activation(self, function: str) -> "Node":
        return Node("activation", self, function=function)

    def relu(self) -> "Node":
        return self.activation("relu")

    def dropout(self, rate: float = 0.5) -> "Node":
        return Node("dropout", self, rate=rate)

    def max_pool(self, kernel: int, stride: int = 2, padding: PaddingChoice = "valid") -> "Node":
        return self._pool("max", kernel, stride, padding)

    def average_pool(
        self, kernel: int, stride: int = 2, padding: Literal["same", "valid"] = "valid"
    ) -> "Node":
        require(padding in ("same", "valid"), "An average pool's padding is 'same' or 'valid'.")
        return self._pool("average", kernel, stride, padding)

    def global_average(self) -> "Node":
        return Node("global_average", self)

    def flatten(self) -> "Node":
        return Node("flatten", self, keep_channels=False)

    def as_tokens(self) -> "Node":
        """Each pixel becomes a token."""
        return Node("flatten", self, keep_channels=True)

    def shortcut(self, channels: int, stride: int) -> "Node":
        """ResNet's shortcut without parameters: subsample, and pad the channels with zeros."""
        return Node("shortcut", self, stride=stride, extra=(channels - self.channels) // 2)

    def __add__(self, other: "Node") -> "Node":
        return Node("add", self, other)

    def __mul__(self, other: "Node") -> "Node":
        return Node("multiply", self, other)

    def repeat(self, count: int, block: Callable[["Node"], "Node"]) -> "Node":
        """Blocks with weights of their own, which are sharded and compiled one at a time."""
        x = self
        for _ in range(count):
            block_input, x = x, block(x)
            x.block_input = block_input
        return x

    def embedding(self, vocabulary: int, width: int) -> "Node":
        return Node("embedding", self, vocabulary=vocabulary, width=width)

    def positions(self, limit: int | None = None) -> "Node":
        """Add a learned vector for each position."""
        return Node("positions", self, limit=limit or self.shape[0])

    def class_token(self) -> "Node":
        return Node("class_token", self)

    def first_token(self) -> "Node":
        return Node("first_token", self)

    def attention(self, heads: int, *, causal: bool = False, std: float | None = None) -> "Node":
        """Multi-head self-attention, without the projection after it."""
        return Node("attention", self.dense(3 * self.channels, std=std), heads=heads, causal=causal)

    def rope(self, head_size: int, base: float, scaling: Sequence[float] | None = None) -> "Node":
        """Rotary positions. `scaling` is Llama 3's factor, low, high and original length."""
        return Node("rope", self, head_size=head_size, base=base, scaling=scaling and list(scaling))

    def grouped_attention(self, key: "Node", value: "Node", head_size: int) -> "Node":
        """Causal grouped-query attention with these queries, without any projection."""
        return Node("grouped_attention", self, key, value, head_size=head_size)

    def _pool(self, function: str, kernel: int, stride: int, padding: PaddingChoice) -> "Node":
        window = self._window(kernel, stride, padding)
        # These are the pools that every framework can express without a padded copy.
        if padding == "same":
            fits = kernel >= stride and (kernel % 2 or stride > 1)
            require(fits, f"A {kernel}×{kernel} pool at stride {stride} cannot be padded 'same'.")
        elif isinstance(padding, int):
            require(padding <= kernel // 2, "A pool's padding is at most half its window.")
        return Node("pool", self, function=function, **window)

    def _window(self, kernel: int | Pair, stride: int, padding: PaddingChoice) -> dict[str, Any]:
        sizes = [kernel, kernel] if isinstance(kernel, int) else list(kernel)
        require(len(self.shape) == 3, f"A window needs images, not shape {self.shape}.")
        require(min(*sizes, stride) > 0, "A window's size and stride must be above 0.")
        pads: Padding
        if padding == "same":
            pads = same_padding(self.shape, sizes, stride)
        else:
            pad = 0 if padding == "valid" else padding
            require(isinstance(pad, int) and pad >= 0, f"Unknown padding {padding!r}.")
            pads = [[int(pad)] * 2] * 2
        return {"kernel": sizes, "stride": [stride, stride], "padding": pads}


def images(size: int, channels: int = 3) -> Node:
    """The input of an image model: square images, scaled to −1…1."""
    return Node("input", shape=[size, size, channels], tokens=False)


def tokens(length: int) -> Node:
    """The input of a language model: whole numbers below the size of its vocabulary."""
    return Node("input", shape=[length], tokens=True)


def concat(*nodes: Node) -> Node:
    """Join along the channels."""
    return Node("concat", *nodes)
