"""The user's own PyTorch modules: from torchvision, from timm, or from a function."""

import hashlib
import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainmark.core.errors import UsageError, unknown_name
from trainmark.frameworks.torch import blocks
from trainmark.frameworks.torch.batch_axes import BatchAxes
from trainmark.frameworks.torch.losses import Objective, main_output
from trainmark.frameworks.torch.trainer import (
    Loss,
    TorchTrainer,
    autocast,
    cross_entropy,
    memory_format,
)
from trainmark.frameworks.torch.trees import mapped, path_name, tensors
from trainmark.models import TorchModel
from trainmark.models.registry import InputShape
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig

if TYPE_CHECKING:
    from trainmark.frameworks.torch.user_language import TokenInputs

TARGETS = "(targets)"  # their key in a batch, which no argument can have
_LABEL_NAMES = ("labels", "label", "targets", "target")
_STATE_NAMES = ("hidden", "state", "hx", "h0", "cache")


@dataclass
class UserModel:
    """An image classifier, or any module with an example batch."""

    module: nn.Module
    image_size: int | None = None
    colour_only: bool = False
    batch: Any = None  # the module's arguments by name, and any TARGETS
    by_keyword: bool = False
    loss: Loss | None = None
    built_for: int | None = None  # the `batch_size` that its function had
    axes: BatchAxes | None = None  # stated, or found by `probe`
    objective: Objective | None = None  # found by `probe`
    classes: int | None = None  # of an image classifier, found by `probe`
    tokens: "TokenInputs | None" = None  # of a language model, found by `probe`

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.module.parameters() if weight.requires_grad)

    @property
    def blocks(self) -> list[nn.Module]:
        return blocks.repeated_blocks(self.module)

    def adapt(self, config: TrainConfig) -> None:
        """Add LoRA and fp8, where they were asked for."""
        blocks.require_blocks(found := self.blocks, config)
        if config.spec.lora:
            self.module.requires_grad_(False)
        for layer in (
            self.module.modules() if config.spec.activation_checkpointing != "none" else ()
        ):
            if hasattr(own := getattr(layer, "config", None), "use_cache"):
                own.use_cache = False  # type: ignore[union-attr]  # a second pass would extend it
        for block in found:
            blocks.adapt(block, config)

    @property
    def fingerprint(self) -> str:
        """The same whether or not it is sharded, which renames its classes."""
        return self._digest(without_prefix="FSDP")

    @property
    def sharded_fingerprint(self) -> str:
        """As the first release's checkpoints have it."""
        return self._digest(without_prefix="")

    def _digest(self, without_prefix: str) -> str:
        classes = [type(m).__name__.removeprefix(without_prefix) for m in self.module.modules()]
        weights = self.module.named_parameters()
        shapes = [
            (name, None if nn.parameter.is_lazy(each) else each.shape) for name, each in weights
        ]
        return hashlib.sha256(repr((classes, shapes)).encode()).hexdigest()[:16]

    @property
    def arguments(self) -> str:
        """Those of TorchModel that a line shown to the user must have."""
        if self.batch is None:
            return "module"
        has_targets = TARGETS in self.batch or self.given_labels
        return "module, inputs, targets" if has_targets else "module, inputs"

    @property
    def given_labels(self) -> str | None:
        """The name of the argument in which the module receives labels."""
        return next((path[0] for path in tensors(self.batch) if path[0] in _LABEL_NAMES), None)

    @property
    def has_layout(self) -> bool:
        """Whether it has any tensor that --layout would order."""
        weights = [each for each in self.module.parameters() if not nn.parameter.is_lazy(each)]
        given = [*weights, *tensors(self.batch).values()]
        return self.batch is None or any(each.ndim == 4 for each in given)

    def needs_loss(self, config: TrainConfig) -> bool:
        return config.spec.trains or (config.spec.eval and self.batch is not None)

    def pass_targets(self) -> None:
        """To a module that can compute its own loss from them, as nanoGPT does."""
        if self.loss is not None or TARGETS not in (self.batch or ()):
            return
        names = [each.name for each in _parameters(self.module)]
        name = next((each for each in names if each in _LABEL_NAMES), None)
        if name and self.batch.get(name) is None:
            self.batch[name] = self.batch.pop(TARGETS)
            self.by_keyword |= list(self.batch) != names[: len(self.batch)]

    def resized_batch(self, count: int, rank: int) -> Any:
        """With its samples cycled to `count`, from where the ranks before left off."""
        assert self.axes
        if count == self.axes.size:
            return self.batch
        rows = [(rank * count + row) % self.axes.size for row in range(count)]
        return self.axes.select(self.batch, rows)

    def input_shapes(self, count: int) -> dict[str, list[int]]:
        found = tensors(self.resized_batch(count, rank=0))
        return {
            path_name(path).replace(TARGETS, "targets"): list(each.shape)
            for path, each in found.items()
        }

    def inputs_of(self, batch: Mapping[str, Any]) -> Any:
        """In the form that `call` takes."""
        if self.batch is None:
            return batch["images"]
        arguments = {name: each for name, each in batch.items() if name != TARGETS}
        return arguments if self.by_keyword else tuple(arguments.values())

    def call(self, module: nn.Module, inputs: Any) -> Any:
        """`module` is ours, or a wrapper around it."""
        if self.batch is None:
            return module(inputs.expand(-1, 3, -1, -1) if self.colour_only else inputs)
        return module(**inputs) if self.by_keyword else module(*inputs)


def from_library(library: str, name: str, examples: InputShape) -> UserModel:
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
    # Their default, which they warn of unless it is given.
    extra = {"init_weights": True} if name.lower() in ("googlenet", "inception_v3") else {}
    module = models.get_model(name, num_classes=examples.classes, **extra)
    size = next(iter(models.get_model_weights(name))).transforms.keywords["crop_size"]
    return UserModel(module, size, colour_only=examples.channels == 1)


def from_function(returned: Any, name: str, built_for: int | None) -> UserModel:
    given = returned if isinstance(returned, TorchModel) else _from_tuple(returned)
    if given is None or not isinstance(given.module, nn.Module):
        raise UsageError(
            f"{name} must return a layer graph, a torch.nn.Module, (module, example batch) or a "
            f"TorchModel, not {type(returned).__name__}."
        )
    module, size = given.module, given.batch_size
    if given.loss is not None and not callable(given.loss):
        raise UsageError(f"The loss of {name} must be a function of the output and the targets.")
    if given.inputs is None:
        if given.targets is not None or size is not None:
            raise UsageError(f"{name} gives targets or a batch_size, so it must give inputs too.")
        side = getattr(getattr(module, "config", None), "image_size", None)  # as Hugging Face has
        return UserModel(module, side if isinstance(side, int) else None, loss=given.loss)
    if size is not None and not (isinstance(size, int) and size > 0):
        raise UsageError(f"The batch_size of {name} must be a whole number above 0, not {size!r}.")
    if not any(each.ndim and each.numel() for each in tensors(given.inputs).values()):
        raise UsageError(f"The example batch of {name} holds no tensor with a batch dimension.")
    if given is not returned and (argument := _second_argument_in_doubt(given)):
        raise UsageError(
            f"The second tensor of {name} may be the targets or the module's `{argument}` "
            "argument. State which, after `from trainmark.models import TorchModel`: "
            f"`return TorchModel(module, inputs, targets)` or "
            f"`return TorchModel(module, (inputs, {argument}))`."
        )
    return UserModel(
        module,
        batch=_named_batch(given),
        by_keyword=isinstance(given.inputs, Mapping),
        loss=given.loss,
        built_for=built_for,
        axes=BatchAxes(size) if size else None,
    )


def _from_tuple(returned: Any) -> TorchModel | None:
    parts = returned if isinstance(returned, tuple) else (returned,)
    if not 1 <= len(parts) <= 3:
        return None
    module, batch, loss = (*parts, None, None)[:3]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return TorchModel(module, batch[0], batch[1], loss=loss)
    return TorchModel(module, batch, loss=loss)


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those of its `forward` that have names, in order."""
    module = getattr(module, "_orig_mod", module)  # torch.compile hides the signature
    try:
        found = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a traced module has no signature
        return []
    return [each for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _second_argument_in_doubt(given: TorchModel) -> str | None:
    """The optional parameter that `b` may be meant for in `module, (a, b)`."""
    second, optional = given.targets, _parameters(given.module)[1:2]
    if not (isinstance(given.inputs, Tensor) and isinstance(second, Tensor) and optional):
        return None
    name = optional[0].name
    is_positional = optional[0].kind != optional[0].KEYWORD_ONLY
    if optional[0].default is not None or name in _LABEL_NAMES or not is_positional:
        return None
    if "mask" in name:
        fits = second.ndim > 1 and (second.is_floating_point() or bool(second.max() <= 1))
    else:
        fits = second.is_floating_point() or not any(word in name for word in _STATE_NAMES)
    return name if fits else None


def _named_batch(given: TorchModel) -> dict[str, Any]:
    inputs, targets = given.inputs, given.targets
    if isinstance(inputs, Mapping):
        batch = dict(inputs)
    else:
        named = [each for each in _parameters(given.module) if each.kind != each.KEYWORD_ONLY]
        required = sum(each.default is each.empty for each in named)
        # A list is one argument, unless the module needs just that many.
        unpacks = isinstance(inputs, list) and len(inputs) == required > 1
        values = list(inputs) if unpacks or isinstance(inputs, tuple) else [inputs]
        # As a detector does, which works out its own losses.
        no_loss_fits = given.loss is None and not isinstance(targets, Tensor)
        if targets is not None and len(values) < (len(named) if no_loss_fits else required):
            values, targets = [*values, targets], None
        names = [each.name for each in named]
        names += [f"input_{index}" for index in range(len(names), len(values))]
        batch = dict(zip(names, values, strict=False))
    return batch if targets is None else batch | {TARGETS: targets}


def to_device(tree: Any, config: TrainConfig) -> Any:
    """On the device, and in the run's layout."""
    device, layout = "cuda" if config.device == "gpu" else "cpu", memory_format(config)
    return mapped(
        lambda x: x.to(device, memory_format=layout) if x.ndim == 4 else x.to(device), tree
    )


class UserTrainer(TorchTrainer):
    def __init__(self, config: TrainConfig, communicator: Communicator, model: UserModel) -> None:
        self._model, self._blocks = model, model.blocks
        super().__init__(config, communicator, model.module, model.objective or cross_entropy)

    def call(self, module: nn.Module, inputs: Any) -> Any:
        return self._model.call(module, inputs)

    def logits_of(self, output: Any) -> Tensor:
        return main_output(output)

    def count_flops(self, inputs: Any, labels: Any) -> tuple[int, int]:
        """Of one more forward and backward pass, which may change the module's statistics."""
        from trainmark.frameworks.torch.flops import count_flops

        self.module.train(self.spec.trains)
        for block in self._blocks if self.spec.activation_checkpointing != "none" else ():
            vars(block).pop("forward", None)  # recomputation is not counted
        if not self.spec.trains:
            with torch.no_grad():
                return count_flops(lambda: self._compute_logits(inputs)), 0
        losses: list[Tensor] = []

        def forward() -> None:
            with autocast(self.config):
                losses.append(self._loss(self.call(self.module, inputs), labels))

        return count_flops(forward), count_flops(losses[0].backward)

    def example_batch(self) -> tuple[Any, Any]:
        """This rank's inputs and targets, on the device."""
        batch = self._model.resized_batch(self.config.batch_size, self._communicator.rank)
        batch = to_device(batch, self.config)
        return self._model.inputs_of(batch), batch.get(TARGETS)
