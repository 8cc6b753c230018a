"""The original's model names, batch sizes and rates, on our layer graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainmark.core.errors import UsageError, unknown_name
from trainmark.models import Graph, images
from trainmark.models.registry import find_model
from trainmark.models.zoo.mobilenet import mobilenet_v2
from trainmark.tf_cnn.models.model import CNNModel

LACKING = ("nasnet", "nasnetlarge", "ssd300", "deepspeech2", "ncf")


class Recipe(NamedTuple):
    ours: str
    batch_size: int
    rate: float = 0.005
    drops: tuple[tuple[int, float], ...] = ()  # from this epoch on, the rate times this
    scales_with_batch: bool = False  # the rate is that at batch 256
    warmup_epochs: int = 0


_TENTHS = ((30, 0.1), (60, 0.01), (80, 0.001), (90, 0.0001))


def _resnet(ours: str, batch_size: int) -> Recipe:
    return Recipe(ours, batch_size, 0.128, _TENTHS, scales_with_batch=True, warmup_epochs=5)


RECIPES = {
    "imagenet": {
        **{
            n: Recipe(n, 32)
            for n in ("trivial", "lenet", "overfeat", "googlenet", "inception3", "inception4")
        },
        **{name: Recipe(name, 64) for name in ("vgg11", "vgg16", "vgg19")},
        "alexnet": Recipe("alexnet", 512),
        "mobilenet": Recipe("mobilenet", 32),
        "resnet50_v1.5": _resnet("resnet50", 64),
        **{
            f"resnet{depth}{theirs}": _resnet(f"resnet{depth}{ours}", 64 if depth == 50 else 32)
            for depth in (50, 101, 152)
            for theirs, ours in (("", "_v1"), ("_v2", "_v2"))
        },
        **{
            f"official_resnet{depth}": Recipe(
                f"resnet{depth}", 128 if depth == 50 else 32, 0.1, _TENTHS, True
            )
            for depth in (18, 34, 50, 101, 152)
        },
    },
    "cifar10": {
        "trivial": Recipe("trivial", 32),
        "alexnet": Recipe("alexnet", 128, 0.1, tuple((100 * n, 0.1**n) for n in range(1, 10))),
        **{
            name: Recipe(name, 128, 0.1, ((82, 0.1), (123, 0.01), (300, 0.002)))
            for depth in (20, 32, 44, 56, 110)
            for name in (f"resnet{depth}", f"resnet{depth}_v2")
        },
        **{
            name: Recipe(name, 64, 0.1, ((150, 0.1), (225, 0.01), (300, 0.001)))
            for name in ("densenet40_k12", "densenet100_k12", "densenet100_k24")
        },
    },
}

_registered: dict[tuple[str, str], Callable[..., CNNModel]] = {}


class BuiltInModel(CNNModel):
    def __init__(self, name: str, dataset: str, params: Any) -> None:
        self.recipe = recipe = RECIPES[dataset][name]
        # The original's mobilenet has a second classifier, so it is none of our own models.
        self.entry = None if name == "mobilenet" else find_model(recipe.ours, dataset)
        size = self.entry.examples.size if self.entry else 224
        super().__init__(
            "lenet5" if name == "lenet" else name,
            size,
            recipe.batch_size,
            recipe.rate,
            params=params,
        )

    def build(self, classes: int, training: bool = True) -> tuple[Graph, str]:
        if self.entry:
            graph = self.entry.graph(self.entry.examples._replace(classes=classes))
        else:
            graph = Graph.ending_in(mobilenet_v2(images(self.image_size), 1001).dense(classes))
        return graph, "cross_entropy"


def register_model(model_name: str, dataset_name: str, model_func: Callable[..., CNNModel]) -> None:
    if (dataset_name, model_name) in _registered or model_name in RECIPES.get(dataset_name, ()):
        raise UsageError(f"The model {model_name} is already registered for {dataset_name}.")
    _registered[dataset_name, model_name] = model_func


def get_model_config(model_name: str, dataset: Any, params: Any) -> CNNModel:
    if factory := _registered.get((dataset.name, model_name)):
        return factory(params=params)
    known = RECIPES.get(dataset.name, {})
    if model_name in known:
        return BuiltInModel(model_name, dataset.name, params)
    if model_name in LACKING or model_name.startswith("official_resnet"):
        raise UsageError(f"The model {model_name} is not supported.")
    raise unknown_name(f"{dataset.name} model", model_name, known)
