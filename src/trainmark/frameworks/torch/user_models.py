"""The user's own PyTorch modules: from torchvision, from timm, or from a function."""

import dataclasses
import hashlib
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainmark.core import pauses
from trainmark.core.errors import UsageError, unknown_name
from trainmark.core.events import Reporter
from trainmark.core.specs.train import TrainSpec
from trainmark.frameworks.torch.trainer import Loss, TorchTrainer, cross_entropy
from trainmark.models.registry import Examples
from trainmark.timing.meter import COMPILE
from trainmark.timing.team import Team


@dataclass
class UserModel:
    """An image classifier, or any module with an example of its inputs."""

    module: nn.Module
    image_size: int | None = None
    colour_only: bool = False
    inputs: Any = None
    targets: Any = None
    loss: Loss | None = None

    @property
    def example_size(self) -> int | None:
        return None if self.inputs is None else len(_tensors(self.inputs)[0])

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.module.parameters() if weight.requires_grad)

    @property
    def fingerprint(self) -> str:
        weights = self.module.named_parameters()
        shapes = [
            (name, None if nn.parameter.is_lazy(each) else each.shape) for name, each in weights
        ]
        return hashlib.sha256(
            repr(([type(m).__name__ for m in self.module.modules()], shapes)).encode()
        ).hexdigest()[:16]

    def call(self, module: nn.Module, inputs: Any) -> Any:
        """`module` is ours, or a wrapper around it."""
        if isinstance(inputs, Mapping):
            return module(**inputs)
        if isinstance(inputs, tuple | list):
            return module(*inputs)
        return module(inputs.expand(-1, 3, -1, -1) if self.colour_only else inputs)


def from_library(library: str, name: str, examples: Examples) -> UserModel:
    try:
        package: Any = importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise UsageError(f"{library} is not installed. Run `pip install {library}`.") from None
    if library == "timm":
        if not package.is_model(name):
            raise unknown_name("timm model", name, package.list_models())
        module = package.create_model(
            name, num_classes=examples.classes, in_chans=examples.channels
        )
        return UserModel(module, module.pretrained_cfg["input_size"][-1])
    models = package.models
    if name.lower() not in models.list_models(models):
        raise unknown_name("torchvision model", name, models.list_models(models))
    plain = {"aux_logits": False, "init_weights": True}
    extra = plain if name.lower() in ("googlenet", "inception_v3") else {}
    module = models.get_model(name, num_classes=examples.classes, **extra)
    size = next(iter(models.get_model_weights(name))).transforms.keywords["crop_size"]
    return UserModel(module, size, colour_only=examples.channels == 1)


def from_function(returned: Any, name: str) -> UserModel:
    module, *rest = returned if isinstance(returned, tuple) and returned else (returned,)
    if not isinstance(module, nn.Module) or len(rest) > 2:
        raise UsageError(
            f"{name} must return a layer graph, a torch.nn.Module, or (module, example batch), "
            f"not {type(returned).__name__}."
        )
    if not rest:
        return UserModel(module)
    batch, loss = rest[0], rest[1] if len(rest) == 2 else None
    paired = isinstance(batch, tuple | list) and len(batch) == 2
    inputs, targets = batch if paired else (batch, None)
    if not _tensors(inputs) or _tensors(inputs)[0].ndim == 0 or not len(_tensors(inputs)[0]):
        raise UsageError(f"The example batch of {name} holds no tensor with a batch dimension.")
    return UserModel(module, inputs=inputs, targets=targets, loss=loss or _inferred_loss)


def probe(model: UserModel, spec: TrainSpec, examples: Examples, report: Reporter) -> TrainSpec:
    """Try one forward pass, to learn the class count and whether channels-last can work."""
    device = "cuda" if spec.device == "gpu" else "cpu"
    module = model.module.to(device).eval()
    inputs = model.inputs
    if inputs is None:
        inputs = torch.zeros(2, examples.channels or 3, examples.size, examples.size)

    def run(layout: torch.memory_format) -> Any:
        for weight in module.parameters():
            if not nn.parameter.is_lazy(weight) and weight.ndim == 4:
                weight.data = weight.data.to(memory_format=layout)
        with torch.no_grad():
            return model.call(module, _placed(inputs, device, layout))

    start = pauses.clock()
    try:
        output = run(
            torch.channels_last if spec.layout == "channels_last" else torch.contiguous_format
        )
    except RuntimeError as error:
        if spec.layout != "channels_last" or "view size is not compatible" not in str(error):
            raise
        spec = dataclasses.replace(spec, layout="channels_first")
        output = run(torch.contiguous_format)
    report.emit("block", phase=COMPILE, steps=0, work=0, seconds=pauses.clock() - start)
    if model.inputs is not None:
        return spec
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise UsageError(
            f"{spec.model} gives no logits for images, so return an example batch too."
        )
    return dataclasses.replace(spec, classes=output.shape[1])


class UserTrainer(TorchTrainer):
    def __init__(self, spec: TrainSpec, team: Team, model: UserModel) -> None:
        if spec.trains and not model.parameter_count:
            raise UsageError(f"{spec.model} has no weights to train. Use --forward-only.")
        self._model = model
        super().__init__(spec, team, model.module, model.loss or cross_entropy)

    def call(self, module: nn.Module, inputs: Any) -> Any:
        return self._model.call(module, inputs)

    def forward(self, inputs: Any) -> Tensor:
        output = super().forward(inputs)
        return output if isinstance(output, Tensor) else _tensors(output)[0]

    def forward_flops(self, inputs: Any) -> int:
        """Of one more pass, uncompiled, which may change the module's statistics."""
        from trainmark.frameworks.torch.flops import count_flops

        if self.spec.trains and not all(each.requires_grad for each in self.module.parameters()):
            raise ValueError("frozen weights spare some of the backward pass")
        self.module.train(self.spec.trains)
        return count_flops(lambda: self._compute_logits(inputs))

    def example_batch(self) -> Any:
        """The inputs and targets on the device, with their rows cycled to the batch size."""
        model, size = self._model, self._model.example_size
        assert size
        count = self.spec.batch_size or size
        rows = (torch.arange(count) + self._team.rank * count) % size
        batch = _map(
            lambda x: x[rows] if x.shape[:1] == (size,) else x, (model.inputs, model.targets)
        )
        return _placed(batch, self.device, self.layout)


def _inferred_loss(output: Any, targets: Any) -> Tensor:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    first: Tensor = _tensors(output)[0] if own is None else own
    if first.ndim == 0:
        return first
    if targets is None:
        return first.float().square().mean()
    if targets.is_floating_point():
        return nn.functional.mse_loss(first, targets.reshape(first.shape))
    if first.shape[:-1] == targets.shape:
        return cross_entropy(first, targets)
    return nn.functional.cross_entropy(first, targets)  # classes second, as in segmentation


def _placed(tree: Any, device: Any, layout: torch.memory_format) -> Any:
    return _map(lambda x: x.to(device, memory_format=layout) if x.ndim == 4 else x.to(device), tree)


def _map(function: Any, tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map(function, value) for value in tree]
        return tuple(items) if isinstance(tree, tuple) else items
    return function(tree) if isinstance(tree, Tensor) else tree


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, tree)
    return found
