"""Initial weights, drawn in NumPy so that one seed gives the same ones in every framework."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from trainmark.models.graph import Graph


def initial_weights(graph: Graph, seed: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """One at a time, so that a large model is never held twice."""
    for index, (name, parameter) in enumerate(graph.parameters.items()):
        if parameter.std:
            values = np.random.default_rng([seed, index]).random(parameter.shape, np.float32)
            values -= np.float32(0.5)
            values *= np.float32(parameter.std * math.sqrt(12))
            yield name, values + np.float32(parameter.mean) if parameter.mean else values
        else:
            yield name, np.full(parameter.shape, parameter.mean, np.float32)
