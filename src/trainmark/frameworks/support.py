"""Which layers a framework can run, known without importing it."""

from trainmark.core.errors import UsageError
from trainmark.frameworks import FRAMEWORKS
from trainmark.models.graph import Graph, Layer


def lacks(framework: str, layer_name: str) -> bool:
    """A layer is named for its kind or its activation function, and then numbered."""
    return layer_name.rpartition("_")[0] in FRAMEWORKS[framework].missing_layers


def _can_run(framework: str, layer: Layer) -> bool:
    is_sequence = len(layer.shape) == 2
    return not (lacks(framework, layer.name) or (is_sequence and framework == "mxnet"))


def require_layers(framework: str, graph: Graph, model: str) -> None:
    if missing := next((each for each in graph.layers if not _can_run(framework, each)), None):
        able = [name for name in FRAMEWORKS if all(_can_run(name, each) for each in graph.layers)]
        raise UsageError(
            f"{FRAMEWORKS[framework].title} cannot run {model}: its layer {missing.name} is not "
            f"supported. Use --framework {' or '.join(able)}."
        )
