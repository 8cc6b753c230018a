"""The layer kinds: each one's output shape, parameters and FLOPs.

Shapes leave out the batch, and have channels last: (height, width, channels) for images,
(tokens, features) for sequences. A multiply-add is two FLOPs; only matrix work is counted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from trainmark.core.errors import UsageError

Shape = tuple[int, ...]
Pair = Sequence[int]
Padding = Sequence[Pair]  # (top, bottom), (left, right)

ACTIVATIONS = ("relu", "relu6", "tanh", "gelu", "gelu_tanh", "silu")


class Parameter(NamedTuple):
    """Starts as `mean` plus uniform noise of deviation `std`."""

    shape: Shape
    use: Literal["weight", "norm", "statistic"] = "weight"
    mean: float = 0.0
    std: float = 0.0


class Inferred(NamedTuple):
    shape: Shape
    parameters: Mapping[str, Parameter] = {}
    flops: int = 0


KINDS: dict[str, Callable[..., Inferred]] = {}


def _kind(infer: Callable[..., Inferred]) -> Callable[..., Inferred]:
    KINDS[infer.__name__.lstrip("_")] = infer
    return infer


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def same_padding(shape: Shape, kernel: Pair, stride: int) -> Padding:
    """TensorFlow's rule: the output is the input over the stride, rounded up."""
    sides = zip(shape[:2], kernel, strict=True)
    totals = [max(size - (side % stride or stride), 0) for side, size in sides]
    return [[total // 2, total - total // 2] for total in totals]


def _windows(shape: Shape, kernel: Pair, stride: Pair, padding: Padding) -> Shape:
    require(len(shape) == 3, f"needs images, not shape {shape}")
    sides = tuple(
        (side + sum(pad) - size) // step + 1
        for side, size, step, pad in zip(shape[:2], kernel, stride, padding, strict=True)
    )
    require(min(sides) > 0, f"its {kernel[0]}×{kernel[1]} window exceeds {shape[0]}×{shape[1]}")
    return sides


def _weighted(
    shape: Shape,
    output: Shape,
    gain: int,
    bias: bool,
    std: float | None,
    mean: float = 0,
    first_bias: float = 0,
) -> Inferred:
    fan_in = math.prod(shape[1:])
    std = math.sqrt(gain / fan_in) if std is None else std
    parameters = {"weight": Parameter(shape, mean=mean, std=std)}
    if bias:
        parameters["bias"] = Parameter(shape[:1], mean=first_bias)
    return Inferred(output, parameters, 2 * fan_in * math.prod(output))


@_kind
def _input(shape: Sequence[int], tokens: bool) -> Inferred:
    return Inferred(tuple(shape))


@_kind
def _conv(
    x: Shape,
    channels: int,
    kernel: Pair,
    stride: Pair,
    padding: Padding,
    groups: int,
    **weights: Any,
) -> Inferred:
    sides = _windows(x, kernel, stride, padding)
    require(x[2] % groups == 0 == channels % groups, f"{groups} groups must divide the channels")
    return _weighted((channels, x[2] // groups, *kernel), (*sides, channels), 2, **weights)


@_kind
def _dense(x: Shape, units: int, **weights: Any) -> Inferred:
    require(len(x) < 3, "needs flatten() or global_average() before it")
    return _weighted((units, x[-1]), (*x[:-1], units), 1, **weights)


@_kind
def _batch_norm(x: Shape, epsilon: float, decay: float, scale: float | None) -> Inferred:
    require(len(x) != 2, "needs images or vectors, not a sequence")
    scaled = {} if scale is None else {"weight": Parameter(x[-1:], "norm", scale)}
    return Inferred(
        x,
        {
            **scaled,
            "bias": Parameter(x[-1:], "norm"),
            "mean": Parameter(x[-1:], "statistic"),
            "variance": Parameter(x[-1:], "statistic", 1.0),
        },
    )


@_kind
def _layer_norm(x: Shape, epsilon: float) -> Inferred:
    require(len(x) < 3, "needs a sequence or a vector, not images")
    return Inferred(x, {"weight": Parameter(x[-1:], "norm", 1), "bias": Parameter(x[-1:], "norm")})


@_kind
def _rms_norm(x: Shape, epsilon: float, size: int) -> Inferred:
    """Over each group of `size` features: all of them, or one head's."""
    require(len(x) < 3 and x[-1] % size == 0, f"cannot normalise shape {x} in groups of {size}")
    return Inferred(x, {"weight": Parameter((size,), "norm", 1)})


@_kind
def _lrn(x: Shape, radius: int, alpha: float, beta: float) -> Inferred:
    require(len(x) == 3, f"needs images, not shape {x}")
    return Inferred(x)


@_kind
def _activation(x: Shape, function: str) -> Inferred:
    require(function in ACTIVATIONS, f"{function!r} is not one of {', '.join(ACTIVATIONS)}")
    return Inferred(x)


@_kind
def _dropout(x: Shape, rate: float) -> Inferred:
    require(0 <= rate < 1, f"the rate must be at least 0 and below 1, not {rate}")
    return Inferred(x)


@_kind
def _pool(x: Shape, function: str, kernel: Pair, stride: Pair, padding: Padding) -> Inferred:
    """Padding never counts: not as a maximum, and not in an average's divisor."""
    return Inferred((*_windows(x, kernel, stride, padding), x[2]))


@_kind
def _global_average(x: Shape) -> Inferred:
    require(len(x) == 3, f"needs images, not shape {x}")
    return Inferred(x[-1:])


@_kind
def _flatten(x: Shape, keep_channels: bool) -> Inferred:
    """In the order height, width, channels."""
    require(len(x) == 3, f"needs images, not shape {x}")
    return Inferred((x[0] * x[1], x[2]) if keep_channels else (math.prod(x),))


@_kind
def _shortcut(x: Shape, stride: int, extra: int) -> Inferred:
    """Every `stride`-th pixel, with `extra` zero channels on each side."""
    require(len(x) == 3 and extra >= 0, "needs images, and cannot drop channels")
    return Inferred((-(-x[0] // stride), -(-x[1] // stride), x[2] + 2 * extra))


@_kind
def _add(x: Shape, y: Shape) -> Inferred:
    require(x == y, f"shapes {x} and {y} differ")
    return Inferred(x)


@_kind
def _multiply(x: Shape, y: Shape) -> Inferred:
    return _add(x, y)


@_kind
def _concat(*xs: Shape) -> Inferred:
    require(len({x[:-1] for x in xs}) == 1, f"shapes {xs} differ in more than channels")
    return Inferred((*xs[0][:-1], sum(x[-1] for x in xs)))


@_kind
def _embedding(x: Shape, vocabulary: int, width: int) -> Inferred:
    require(len(x) == 1, f"needs tokens, not shape {x}")
    return Inferred((*x, width), {"weight": Parameter((vocabulary, width), std=0.02)})


@_kind
def _positions(x: Shape, limit: int) -> Inferred:
    require(len(x) == 2, f"needs a sequence, not shape {x}")
    require(x[0] <= limit, f"has {limit} positions, fewer than the {x[0]} tokens")
    return Inferred(x, {"weight": Parameter((limit, x[1]), std=0.02)})


@_kind
def _class_token(x: Shape) -> Inferred:
    require(len(x) == 2, f"needs a sequence, not shape {x}")
    return Inferred((x[0] + 1, x[1]), {"weight": Parameter(x[1:], std=0.02)})


@_kind
def _first_token(x: Shape) -> Inferred:
    require(len(x) == 2, f"needs a sequence, not shape {x}")
    return Inferred(x[1:])


@_kind
def _attention(x: Shape, heads: int, causal: bool) -> Inferred:
    """Features are queries, keys and values, each by head. A causal mask saves no FLOPs here."""
    require(len(x) == 2 and x[1] % (3 * heads) == 0, f"needs tokens of 3 × {heads} heads, not {x}")
    width = x[1] // 3
    return Inferred((x[0], width), flops=4 * x[0] * x[0] * width)


@_kind
def _rope(x: Shape, head_size: int, base: float, scaling: Sequence[float] | None) -> Inferred:
    """Rotates features i and i + head_size / 2 of each head together; see `rope_angles`."""
    fits = len(x) == 2 and x[1] % head_size == 0 == head_size % 2
    require(fits, f"needs tokens in heads of an even size, not {x} in heads of {head_size}")
    return Inferred(x)


@_kind
def _grouped_attention(query: Shape, key: Shape, value: Shape, head_size: int) -> Inferred:
    """Causal. Consecutive query heads share a key and value head."""
    fits = len(query) == 2 and key == value and key[:-1] == query[:-1]
    fits = fits and query[1] % key[1] == 0 == key[1] % head_size
    require(fits, f"cannot group queries {query} over keys {key} in heads of {head_size}")
    return Inferred(query, flops=4 * query[0] * math.prod(query))


def infer(kind: str, shapes: Sequence[Shape], options: Mapping[str, Any]) -> Inferred:
    try:
        inferred = KINDS[kind](*shapes, **options)
        require(min(inferred.shape) > 0, f"would have shape {inferred.shape}")
    except UsageError as error:
        raise UsageError(f"A {kind} layer cannot be built: {error}.") from None
    return inferred
