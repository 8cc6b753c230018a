"""From `--model` to a layer graph or a PyTorch module, shaped to fit the data."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainmark.benchmarks.train.language import adopt_transformers_model, vocabulary_for
from trainmark.core.errors import UsageError, unknown_name
from trainmark.data import Dataset
from trainmark.models import Graph, Node
from trainmark.models.hub import HubModel, load_hub_model
from trainmark.models.registry import DATASETS, InputShape, Model, find_model
from trainmark.spec.options import options_of
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

if TYPE_CHECKING:
    from trainmark.frameworks.torch.user_models import UserModel

LIBRARIES = ("torchvision", "timm")

# Defaults for a model that we know nothing of.
UNKNOWN = Model("", "imagenet", "", cpu_batch=8, gpu_batch=64, learning_rate=0.001)


class ResolvedModel(NamedTuple):
    model: "Graph | HubModel | UserModel"
    examples: InputShape
    dataset: str | None
    defaults: Model
    passed: frozenset[str] = frozenset()  # the parameters that the user's function was given

    architecture: str | None = None  # the class of an hf: model

    @property
    def user_model(self) -> "UserModel | None":
        """A module that trial passes must explore."""
        return None if isinstance(self.model, Graph | HubModel) else self.model

    @property
    def has_own_batch(self) -> bool:
        return self.user_model is not None and self.user_model.batch is not None

    @property
    def has_blocks(self) -> bool:
        return isinstance(self.model, HubModel) or bool(self.model.blocks and self._is_modular)

    @property
    def _is_modular(self) -> bool:
        return not isinstance(self.model, Graph) or self.model.has_language_head


def choose_model(spec: TrainSpec, plan: Plan, data: Dataset | None) -> ResolvedModel:
    dataset: str | None = spec.dataset
    if data and data.image_size:
        found = "mnist" if data.channels == 1 else "cifar10"
        if dataset not in (None, found):
            raise UsageError(f"--dataset is {dataset}, but {spec.data} holds {found}.")
        dataset = found
    if (text := data if data and not data.channels else None) and dataset not in (None, "text"):
        raise UsageError(f"--dataset is {dataset}, but {spec.data} holds text.")
    if spec.graph is not None:
        return _own_graph(Graph(spec.graph), spec, data, dataset)
    if (given := plan.paths.model or spec.model).lower().startswith("hf:"):
        return _from_hub(given[len("hf:") :], spec, data, dataset)
    source, colon, name = given.rpartition(":")
    if not colon:
        if name.endswith(".py"):
            raise UsageError(f"Name the function too, as in --model {name}:build.")
        entry = find_model(name, dataset)
        if dataset and (dataset == "text") != (entry.dataset == "text"):
            raise UsageError(f"{entry.name} cannot train on {dataset}.")
        own = dataset in (None, entry.dataset)
        examples = _fit(entry.examples if own else DATASETS[dataset or ""], spec, data)
        return ResolvedModel(
            entry.graph(examples, spec.layers), examples, dataset or entry.dataset, entry
        )
    # A function may take both sizes, as for images with captions.
    reads_text = (spec.sequence_length or text) and source not in LIBRARIES
    default = DATASETS[dataset or ("text" if reads_text else "imagenet")]
    default = default._replace(classes=text.classes) if text else default
    examples = _fit(default, spec, data, ignore_image_size=bool(reads_text))
    if source in LIBRARIES:
        if not examples.channels:
            raise UsageError(f"{spec.model} cannot train on {dataset}.")
        model = _torch_models(spec).from_library(source, name, examples)
        if not (spec.image_size or dataset not in (None, "imagenet")):
            examples = examples._replace(size=model.image_size)
        if spec.model.lower() == "torchvision:inception_v3" and spec.trains and examples.size < 299:
            raise UsageError(
                f"The auxiliary head of {spec.model} needs --image-size 299 or more. "
                "timm:inception_v3 has no such head."
            )
        return ResolvedModel(model, examples, dataset or "imagenet", UNKNOWN)
    function = _load_function(source, name)
    passed, defaults = _arguments(function, spec, examples, data, dataset)
    returned = function(**passed)
    if isinstance(returned, Node | Graph):
        graph = Graph.ending_in(returned) if isinstance(returned, Node) else returned
        return _own_graph(graph, spec, data, dataset)
    built_for = (defaults | passed).get("batch_size")
    model = _torch_models(spec).from_function(returned, spec.model, built_for)
    if own_shape := adopt_transformers_model(model, spec, plan, data, defaults | passed):
        return ResolvedModel(model, own_shape, dataset, UNKNOWN, frozenset([*passed, "classes"]))
    if examples.channels:  # a module is fed the images that it was built for
        own_size = defaults.get("image_size") or model.image_size
        examples = examples._replace(
            size=own_size if own_size and not (spec.image_size or dataset) else examples.size,
            channels=defaults.get("channels", examples.channels),
        )
    return ResolvedModel(model, examples, dataset, UNKNOWN, frozenset(passed))


def _from_hub(
    name: str, spec: TrainSpec, data: Dataset | None, dataset: str | None
) -> ResolvedModel:
    if spec.framework != "torch":
        raise UsageError(f"{spec.model} is a PyTorch model, so it needs --framework torch.")
    hub = load_hub_model(name, spec.layers)
    if dataset and (dataset == "text") != hub.reads_tokens:
        raise UsageError(f"{spec.model} cannot train on {dataset}.")
    if hub.reads_tokens:
        longest = min(DATASETS["text"].size, hub.context_length or 2**31)
        default = InputShape(2 ** int(math.log2(longest)), None, hub.text_config.vocab_size, None)
        examples = _fit(default, spec, data)
        hub = hub.with_length(examples.size)
        hub.text_config.vocab_size = examples.classes
        defaults = UNKNOWN._replace(dataset="text", size=default.size, cpu_batch=1, gpu_batch=16)
        return ResolvedModel(hub, examples, "text", defaults, architecture=hub.architecture)
    from trainmark.frameworks.torch.hub import speech_or_image_model

    if hub.task != "image_classification" and (spec.sequence_length or data):
        raise UsageError(
            f"{spec.model} trains on synthetic audio: drop --sequence-length and --data."
        )
    examples = _fit(DATASETS[dataset or "imagenet"], spec, data)
    model = speech_or_image_model(hub, spec, examples)
    if model.batch is None:
        examples = examples._replace(size=spec.image_size or model.image_size or examples.size)
        dataset = dataset or "imagenet"
    passed = frozenset(["classes"] if model.batch is None else [])
    return ResolvedModel(model, examples, dataset, UNKNOWN, passed, hub.architecture)


def refuse_unused_options(asked: TrainSpec, chosen: ResolvedModel) -> None:
    """An option that this model ignores would be stored as if it described the run."""
    model, reasons = chosen.model, {}
    if isinstance(model, Graph | HubModel):
        if model.reads_tokens:
            reasons = dict.fromkeys(("pixel_mean", "pixel_std", "layout"), "it reads tokens")
    elif not chosen.has_own_batch:
        if not chosen.examples.channels:
            why = "a module without an example batch is fed images"
            reasons = dict.fromkeys(("data", "sequence_length", "dataset"), why)
    else:
        why = "it has its own batch. Return the module alone to train it as an image classifier"
        reasons = dict.fromkeys(("train_accuracy", "pixel_mean", "pixel_std"), why)
        reasons |= {"data": why} if chosen.examples.channels else {}
        passed = {name.removeprefix("num_") for name in chosen.passed} - {"batch_size"}
        for name in {"image_size", "classes"} - passed:
            reasons[name] = f"its function has no `{name}` parameter"
        if not passed:
            reasons["dataset"] = "its function has no parameter for the data's shape"
        if not model.has_layout:
            reasons["layout"] = "it has no images or convolutions"
    if not (chosen.defaults.depth or chosen.architecture):
        reasons["layers"] = "only built-in language models and hf: models can be cut"
    if isinstance(model, Graph) and not chosen.has_blocks:
        why = "it is no language model with repeated blocks"
        reasons |= dict.fromkeys(("lora", "activation_checkpointing"), why)
        reasons |= {"precision": why} if asked.precision == "fp8" else {}
    if chosen.user_model or not chosen.has_blocks:
        reasons["tensor_parallel"] = "only built-in and hf: language models can be split"
    if asked.tensor_parallel > 1 or (isinstance(model, HubModel) and model.task != "causal"):
        reasons["train_accuracy"] = "it has no whole logits of the next token"
    for each in options_of(TrainSpec):
        if each.name in reasons and getattr(asked, each.name) != each.default:
            raise UsageError(f"{each.flag} has no effect on {asked.model}: {reasons[each.name]}.")


def _fit(
    examples: InputShape, spec: TrainSpec, data: Dataset | None, ignore_image_size: bool = False
) -> InputShape:
    """The data's own shape comes first, then the options, then the defaults."""
    image_size = None if ignore_image_size else spec.image_size
    if examples.channels is None:
        if image_size:
            raise UsageError(f"{spec.model} reads tokens, so it takes no --image-size.")
    elif spec.sequence_length:
        raise UsageError(f"{spec.model} reads images, so it takes no --sequence-length.")
    size = image_size or spec.sequence_length or examples.size
    if data and bool(data.channels) != bool(examples.channels):
        reads, holds = ("images", "text") if examples.channels else ("tokens", "images")
        raise UsageError(f"{spec.model} reads {reads}, but {spec.data} holds {holds}.")
    if data and data.channels:
        return InputShape(size, data.channels, data.classes, data.size)
    return examples._replace(size=size, classes=vocabulary_for(examples.classes, spec, data))


def _own_graph(
    graph: Graph, spec: TrainSpec, data: Dataset | None, dataset: str | None
) -> ResolvedModel:
    channels = None if graph.reads_tokens else graph.input_shape[-1]
    own = InputShape(graph.input_shape[0], channels, graph.classes, None)
    wanted = _fit(DATASETS[dataset] if dataset else own, spec, data)
    if wanted[:3] != own[:3]:
        raise UsageError(
            f"{spec.model} has size, channels and classes {own[:3]}, but the data or the options "
            f"ask for {wanted[:3]}."
        )
    return ResolvedModel(graph, wanted, dataset, UNKNOWN)


def _torch_models(spec: TrainSpec) -> Any:
    if spec.framework != "torch":
        raise UsageError(f"{spec.model} is not a layer graph, so it needs --framework torch.")
    from trainmark.frameworks.torch import user_models

    return user_models


def _load_function(file: str, name: str) -> Callable[..., Any]:
    path = Path(file).expanduser().absolute()
    if path.suffix != ".py":
        raise unknown_name("model source", file, [*LIBRARIES, "hf", "FILE.py"])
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


def _arguments(
    function: Callable[..., Any],
    spec: TrainSpec,
    examples: InputShape,
    data: Dataset | None,
    dataset: str | None,
) -> tuple[dict[str, Any], dict[str, int]]:
    """The shape to pass by name, and the function's own defaults that the run leaves standing."""
    images, text = DATASETS["imagenet"], DATASETS["text"]
    images, text = (examples, text) if examples.channels else (images, examples)
    of_images, of_text = dataset not in (None, "text"), dataset == "text"
    offered = {
        "classes": (examples.classes, data or dataset or spec.classes),
        "num_classes": (examples.classes, data or dataset or spec.classes),
        "channels": (images.channels, data or of_images),
        "image_size": (spec.image_size or images.size, of_images or spec.image_size),
        "sequence_length": (text.size, of_text or spec.sequence_length),
        "batch_size": (spec.batch_size or UNKNOWN.cpu_batch, spec.batch_size),
    }
    arguments, defaults = {}, {}
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        required = parameter.default is parameter.empty and not variadic
        if name in offered and (required or offered[name][1]):
            arguments[name] = offered[name][0]
        elif required:
            raise UsageError(f"{spec.model} needs {name!r}; trainmark passes {', '.join(offered)}.")
        elif name in offered and isinstance(parameter.default, int):
            defaults[name] = parameter.default
    return arguments, defaults
