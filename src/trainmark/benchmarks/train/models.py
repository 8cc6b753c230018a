"""From `--model` to a layer graph or a PyTorch module, shaped to fit the data."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainmark.core.errors import UsageError, unknown_name
from trainmark.core.specs.train import TrainSpec
from trainmark.data import Dataset
from trainmark.models import Graph, Node
from trainmark.models.registry import DATASETS, Examples, Model, find_model

if TYPE_CHECKING:
    from trainmark.frameworks.torch.user_models import UserModel

LIBRARIES = ("torchvision", "timm")

# Defaults for a model that we know nothing of.
UNKNOWN = Model("", "imagenet", "", cpu_batch=8, gpu_batch=64, learning_rate=0.001)


class Chosen(NamedTuple):
    model: "Graph | UserModel"
    examples: Examples
    dataset: str | None
    defaults: Model


def choose_model(spec: TrainSpec, data: Dataset | None) -> Chosen:
    dataset: str | None = spec.dataset
    if data and data.image_size:
        found = "mnist" if data.channels == 1 else "cifar10"
        if dataset not in (None, found):
            raise UsageError(f"--dataset is {dataset}, but {spec.data} holds {found}.")
        dataset = found
    if spec.graph is not None:
        return _own_graph(Graph(spec.graph), spec, data, dataset)
    source, colon, name = spec.model.rpartition(":")
    if not colon:
        if name.endswith(".py"):
            raise UsageError(f"Name the function too, as in --model {name}:build.")
        entry = find_model(name, dataset)
        if dataset and (dataset == "text") != (entry.dataset == "text"):
            raise UsageError(f"{entry.name} cannot train on {dataset}.")
        own = dataset in (None, entry.dataset)
        examples = _fit(entry.examples if own else DATASETS[dataset or ""], spec, data)
        return Chosen(entry.graph(examples), examples, dataset or entry.dataset, entry)
    examples = _fit(
        DATASETS[dataset or ("text" if spec.sequence_length else "imagenet")], spec, data
    )
    if source in LIBRARIES:
        model = _torch_models(spec).from_library(source, name, examples)
        if not (spec.image_size or dataset not in (None, "imagenet")):
            examples = examples._replace(size=model.image_size)
        return Chosen(model, examples, dataset or "imagenet", UNKNOWN)
    returned = _call(_load_function(source, name), spec, examples, data, dataset)
    if isinstance(returned, Node | Graph):
        graph = Graph.ending_in(returned) if isinstance(returned, Node) else returned
        return _own_graph(graph, spec, data, dataset)
    return Chosen(
        _torch_models(spec).from_function(returned, spec.model), examples, dataset, UNKNOWN
    )


def _fit(examples: Examples, spec: TrainSpec, data: Dataset | None) -> Examples:
    """The data's own shape comes first, then the options, then the defaults."""
    if examples.channels is None:
        if data or spec.image_size:
            raise UsageError(f"{spec.model} reads tokens, so it takes no --data or --image-size.")
    elif spec.sequence_length:
        raise UsageError(f"{spec.model} reads images, so it takes no --sequence-length.")
    size = spec.image_size or spec.sequence_length or examples.size
    if data:
        return Examples(size, data.channels, data.classes, data.size)
    return examples._replace(size=size, classes=spec.classes or examples.classes)


def _own_graph(graph: Graph, spec: TrainSpec, data: Dataset | None, dataset: str | None) -> Chosen:
    channels = None if graph.reads_tokens else graph.input_shape[-1]
    own = Examples(graph.input_shape[0], channels, graph.classes, None)
    wanted = _fit(DATASETS[dataset] if dataset else own, spec, data)
    if wanted[:3] != own[:3]:
        raise UsageError(
            f"{spec.model} has size, channels and classes {own[:3]}, but the data or the options "
            f"ask for {wanted[:3]}."
        )
    return Chosen(graph, wanted, dataset, UNKNOWN)


def _torch_models(spec: TrainSpec) -> Any:
    if spec.framework != "torch":
        raise UsageError(f"{spec.model} is no layer graph, so it needs --framework torch.")
    from trainmark.frameworks.torch import user_models

    return user_models


def _load_function(file: str, name: str) -> Callable[..., Any]:
    path = Path(file).expanduser().absolute()
    if path.suffix != ".py":
        raise unknown_name("model source", file, [*LIBRARIES, "FILE.py"])
    if not path.is_file():
        raise UsageError(f"The model file {path} does not exist.")
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    found = importlib.util.spec_from_file_location("trainmark_user_model", path)
    assert found
    assert found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except SyntaxError as error:
        raise UsageError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    functions: dict[str, Callable[..., Any]] = {
        key: value for key, value in vars(module).items() if callable(value)
    }
    if name not in functions:
        raise unknown_name(f"function in {path.name}", name, functions)
    return functions[name]


def _call(
    function: Callable[..., Any],
    spec: TrainSpec,
    examples: Examples,
    data: Dataset | None,
    dataset: str | None,
) -> Any:
    """Pass the shape by name. The function's own defaults stand unless the run says otherwise."""
    offered = {
        "classes": (examples.classes, data or dataset or spec.classes),
        "num_classes": (examples.classes, data or dataset or spec.classes),
        "channels": (examples.channels, data or dataset),
        "image_size": (examples.size, dataset or spec.image_size),
        "sequence_length": (examples.size, dataset or spec.sequence_length),
        "batch_size": (spec.batch_size or UNKNOWN.cpu_batch, spec.batch_size),
    }
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        required = parameter.default is parameter.empty and not variadic
        if name in offered and (required or offered[name][1]):
            arguments[name] = offered[name][0]
        elif required:
            raise UsageError(f"{spec.model} needs {name!r}; trainmark passes {', '.join(offered)}.")
    return function(**arguments)
