"""The built-in models, and the data sets whose shapes they are made for."""

import pkgutil
from typing import Any, NamedTuple

from trainmark.core.errors import UsageError, unknown_name
from trainmark.models.builder import images, tokens
from trainmark.models.graph import Graph
from trainmark.models.zoo.llama import LlamaShape


class InputShape(NamedTuple):
    """The shape of a data set. Without channels, `size` counts tokens."""

    size: int
    channels: int | None
    classes: int
    per_epoch: int | None  # training examples


DATASETS = {
    "imagenet": InputShape(224, 3, 1000, 1_281_167),
    "cifar10": InputShape(32, 3, 10, 50_000),
    "mnist": InputShape(28, 1, 10, 60_000),
    "text": InputShape(1024, None, 50_257, None),
}


class Model(NamedTuple):
    name: str
    dataset: str
    build: str  # "file:function" in `zoo`; called with the input, the class count and `arguments`
    arguments: tuple[Any, ...] = ()
    size: int | None = None  # of its input, where that is not the data set's
    cpu_batch: int = 8
    gpu_batch: int = 256  # on 40 GB or more, in 16 bits
    learning_rate: float = 0.01  # stable under momentum at batches of 32 and more
    adam_rate: float | None = None  # where that is not the optimizer's default
    vocabulary: int | None = None  # where that is not the data set's
    depth: int | None = None  # a language model's blocks, passed to `build` last

    def graph(self, examples: InputShape | None = None, layers: int | None = None) -> Graph:
        if layers and self.depth and layers > self.depth:
            raise UsageError(f"{self.name} has {self.depth} layers, and --layers can only cut.")
        arguments = (*self.arguments, layers or self.depth) if self.depth else self.arguments
        size, channels, classes, _ = examples or self.examples
        build = pkgutil.resolve_name(f"trainmark.models.zoo.{self.build}")
        try:
            source = images(size, channels) if channels else tokens(size)
            return Graph.ending_in(build(source, classes, *arguments))
        except UsageError as error:
            raise UsageError(f"{self.name} does not fit an input of size {size}. {error}") from None

    @property
    def examples(self) -> InputShape:
        examples = DATASETS[self.dataset]
        return examples._replace(
            size=self.size or examples.size, classes=self.vocabulary or examples.classes
        )


def _imagenet(name: str, build: str, *arguments: Any, **rest: Any) -> Model:
    return Model(name, "imagenet", build, arguments, **rest)


def _cifar10(name: str, build: str, *arguments: Any, **rest: Any) -> Model:
    return Model(name, "cifar10", build, arguments, **{"cpu_batch": 64, "gpu_batch": 512} | rest)


def _llama(name: str, depth: int, vocabulary: int, shape: LlamaShape, **rest: Any) -> Model:
    rest = {"cpu_batch": 1, "gpu_batch": 16} | rest
    return Model(name, "text", "llama:llama", (shape,), vocabulary=vocabulary, depth=depth, **rest)


# Without normalisation layers, a deep network needs a gentler rate.
_PLAIN: dict[str, Any] = {"learning_rate": 0.001}
_RESNET_VERSIONS = {"": "v1.5", "_v1": "v1", "_v2": "v2"}

# Where a name has several entries, the first is its default.
MODELS = [
    _imagenet("trivial", "classic:trivial", size=227, cpu_batch=32, learning_rate=0.0001),
    _imagenet("lenet", "classic:lenet", size=28, cpu_batch=64, gpu_batch=512),
    _imagenet("alexnet", "classic:alexnet", size=227, cpu_batch=16, gpu_batch=512, **_PLAIN),
    _imagenet("overfeat", "classic:overfeat", size=231, **_PLAIN),
    *(
        _imagenet(f"vgg{depth}", "classic:vgg", depth, cpu_batch=2, gpu_batch=128, **_PLAIN)
        for depth in (11, 16, 19)
    ),
    _imagenet("googlenet", "inception:googlenet", **_PLAIN),
    _imagenet("inception3", "inception:inception3", size=299, cpu_batch=4),
    _imagenet("inception4", "inception:inception4", size=299, cpu_batch=2, gpu_batch=128),
    *(
        _imagenet(f"resnet{depth}{suffix}", "resnet:resnet", depth, version, **batches)
        for depth, batches in {
            18: {"cpu_batch": 16},
            34: {},
            50: {},
            101: {"cpu_batch": 4},
            152: {"cpu_batch": 4, "gpu_batch": 128},
        }.items()
        for suffix, version in _RESNET_VERSIONS.items()
    ),
    _imagenet("mobilenet_v2", "mobilenet:mobilenet_v2", cpu_batch=16),
    _imagenet("vit_s16", "transformer:vit", 384, 6, **_PLAIN),
    _imagenet("vit_b16", "transformer:vit", 768, 12, cpu_batch=2, gpu_batch=128, **_PLAIN),
    Model("gpt2", "text", "transformer:gpt2", cpu_batch=1, gpu_batch=16, depth=12),
    _llama(
        "llama_tiny",
        2,
        2048,
        LlamaShape(128, 8, 4, 16, 384, 1e4, True),
        size=128,
        cpu_batch=8,
        adam_rate=0.003,
    ),
    _llama("smollm2_135m", 30, 49_152, LlamaShape(576, 9, 3, 64, 1536, 1e5, True)),
    _llama(
        "qwen3_0.6b", 28, 151_936, LlamaShape(1024, 16, 8, 128, 3072, 1e6, True, None, True, 1e-6)
    ),
    _llama("llama3_1b", 16, 128_256, LlamaShape(2048, 32, 8, 64, 8192, 5e5, True, 32)),
    _llama("llama3_3b", 28, 128_256, LlamaShape(3072, 24, 8, 128, 8192, 5e5, True, 32)),
    _llama("llama3_8b", 32, 128_256, LlamaShape(4096, 32, 8, 128, 14_336, 5e5, False, 8)),
    _llama("llama3_70b", 80, 128_256, LlamaShape(8192, 64, 8, 128, 28_672, 5e5, False, 8)),
    _cifar10("trivial", "classic:trivial", learning_rate=0.001),
    _cifar10("alexnet", "classic:cifar_alexnet", **_PLAIN),
    *(
        _cifar10(f"resnet{depth}{suffix}", "resnet:cifar_resnet", depth, version)
        for depth in (20, 32, 44, 56, 110)
        for suffix, version in {"": "v1", "_v2": "v2"}.items()
    ),
    _cifar10("resnet18_v2", "resnet:resnet", 18, "v2"),
    *(
        _cifar10(f"densenet{depth}_k{k}", "densenet:densenet", depth, k, cpu_batch=8, gpu_batch=128)
        for depth, k in ((40, 12), (100, 12), (100, 24))
    ),
]


def find_model(name: str, dataset: str | None = None) -> Model:
    """The entry made for `dataset`, or else the name's default one."""
    entries = [model for model in MODELS if model.name == name.lower()]
    if not entries:
        raise unknown_name("model", name, {model.name for model in MODELS})
    return next((model for model in entries if model.dataset == dataset), entries[0])
