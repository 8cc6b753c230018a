"""Models, each written once as a layer graph that every framework trains."""

from trainmark.models.builder import Node, concat, images, tokens
from trainmark.models.graph import Graph
from trainmark.models.torch_model import TorchModel

__all__ = ["Graph", "Node", "TorchModel", "concat", "images", "tokens"]
