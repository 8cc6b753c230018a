"""Initial weights and fixed tables, made in NumPy so that every framework has the same ones."""

import math
from collections.abc import Container, Iterator

import numpy as np
from numpy.typing import NDArray

from trainmark.models.graph import Graph, Layer


def initial_weights(
    graph: Graph, seed: int, only: Container[str] | None = None
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """One at a time, so that a large model is never held twice."""
    for index, (name, parameter) in enumerate(graph.parameters.items()):
        if only is not None and name not in only:
            continue
        if parameter.std:
            values = np.random.default_rng([seed, index]).random(parameter.shape, np.float32)
            values -= np.float32(0.5)
            values *= np.float32(parameter.std * math.sqrt(12))
            yield name, values + np.float32(parameter.mean) if parameter.mean else values
        else:
            yield name, np.full(parameter.shape, parameter.mean, np.float32)


def rope_angles(layer: Layer) -> NDArray[np.float64]:
    """By position, and by pair of a head's features."""
    size, scaling = layer.options["head_size"], layer.options["scaling"]
    frequencies = layer.options["base"] ** -(np.arange(0, size, 2) / size)
    if scaling:
        factor, low, high, original_length = scaling
        turns = original_length * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    return np.outer(np.arange(layer.shape[0]), frequencies)
