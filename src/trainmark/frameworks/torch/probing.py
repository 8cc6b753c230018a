"""Trial passes through a user's module, which settle its batch, loss, precision and layout."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.frameworks.torch import batch_axes, losses, user_language
from trainmark.frameworks.torch.batch_axes import BatchAxes, UnknownBatchError
from trainmark.frameworks.torch.optimizer import check_sparse_gradients
from trainmark.frameworks.torch.trainer import HALF_TYPES, autocast
from trainmark.frameworks.torch.trees import mapped, shapes_text, tensors
from trainmark.frameworks.torch.user_models import TARGETS, UserModel, to_device
from trainmark.models.registry import InputShape
from trainmark.training.config import TrainConfig

_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.half: "fp16"}
_GEMMS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"),
    *(f"conv{form}{axes}d" for form in ("", "_transpose") for axes in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}

_IMPORT = "after `from trainmark.models import TorchModel`"
_TAKE_BATCH_SIZE = "Give the function a `batch_size` parameter, and build a batch of that size."


def to_fp32(tensor: Tensor, config: TrainConfig) -> Tensor:
    """In fp32, if it is in a floating type other than the run's own."""
    stays = tensor.dtype not in _NAMES or _NAMES[tensor.dtype] == config.precision
    return tensor if stays else tensor.float()


def convert_weights(module: nn.Module, config: TrainConfig) -> list[str]:
    """To fp32, but for untrained ones in the run's 16-bit type. Gives the types that they had."""
    # The user's file may have changed these. On a GPU, the trainer sets the second.
    torch.set_default_dtype(torch.float32)
    if config.device == "cpu":
        torch.set_float32_matmul_precision("highest")
    found = set()
    for layer in module.modules():
        weights = list(layer.parameters(recurse=False))
        is_trained = config.spec.trains and any(each.requires_grad for each in weights)
        for each in (*weights, *layer.buffers(recurse=False)):
            name = _NAMES.get(each.dtype, "fp32")
            if name != "fp32" and (is_trained or name != config.precision):
                each.data = each.data.float()
                found.add(name)
    return sorted(found)


class GemmTypes(TorchFunctionMode):
    """Notes the types of the matrix products inside. A dispatch mode would load the compiler."""

    def __init__(self) -> None:
        super().__init__()
        self._elements: collections.Counter[str] = collections.Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _GEMMS:
            product = result[0] if isinstance(result, tuple) else result
            if isinstance(product, Tensor) and product.dtype in _NAMES and not product.is_nested:
                self._elements[_NAMES[product.dtype]] += product.numel()
        return result

    def precision(self, intended: str | None) -> str | None:
        """Mixed precision leaves a few products in fp32, but fp32 has none in 16 bits."""
        used = [name for name, _ in self._elements.most_common()]
        if intended not in HALF_TYPES:
            used = [name for name in used if name in HALF_TYPES] or used
        is_as_intended = not used or (used[0], intended) in (("fp32", "tf32"), ("bf16", "fp8"))
        return intended if is_as_intended else used[0]


def probe(
    model: UserModel, config: TrainConfig, examples: InputShape, report: Reporter
) -> TrainConfig:
    """Fill in the model's `classes`, `axes`, `tokens` and `objective`; give the run's config."""
    if config.spec.trains and not any(each.requires_grad for each in model.module.parameters()):
        raise UsageError(f"{config.spec.model} has no weights to train. Use --forward-only.")
    if model.needs_loss(config):
        model.pass_targets()
    if stored := convert_weights(model.module, config):
        report.note(
            f"{config.spec.model} stores weights in {' and '.join(stored)}. They were converted "
            "to fp32; --precision bf16 and fp16 compute in 16 bits from such weights."
        )
    model.module.to("cuda" if config.device == "gpu" else "cpu").eval()
    batch = model.batch = mapped(lambda each: to_fp32(each, config), model.batch)
    if batch is None:
        images = torch.zeros(2, examples.channels or 3, examples.size, examples.size)
        batch = {"images": images, TARGETS: torch.zeros(2, dtype=torch.long)}
    with user_language.uncompiled():
        with batch_axes.sequence_calls(model.module, batch) as calls, GemmTypes() as types:
            config, output = _first_pass(model, config, batch, stored, report)
        config = _with_precision(
            config, types.precision(config.precision), may_change=not config.spec.precision
        )
        if model.batch is None:
            model.classes = _class_count(config, output)
        else:
            model.axes = _find_axes(model, config, output, calls)
            model.tokens = user_language.find_tokens(model, config)
            # AdamW, the default of language models, takes no sparse gradients.
            is_sparse = any(getattr(each, "sparse", False) for each in model.module.modules())
            config = dataclasses.replace(
                config,
                batch_size=config.spec.batch_size or model.axes.size,
                language_model=bool(model.tokens) and not is_sparse,
            )
            batch = model.resized_batch(config.batch_size, rank=0)
        del output
        if config.spec.trains:
            check_sparse_gradients(model.module, config)
        if config.spec.trains or (config.spec.eval and model.tokens):
            _try_step(model, config, batch)
        if model.tokens and model.objective and (config.spec.data or config.spec.eval_batches):
            model.tokens = user_language.find_label_shift(model, config, model.tokens)
    return config


def _forward(model: UserModel, config: TrainConfig, batch: Any) -> Any:
    with autocast(config):
        return model.call(model.module, model.inputs_of(to_device(batch, config)))


@torch.no_grad()
def _first_pass(
    model: UserModel,
    config: TrainConfig,
    batch: Any,
    stored: list[str],
    report: Reporter,
) -> tuple[TrainConfig, Any]:
    for weight in model.module.parameters():
        if not nn.parameter.is_lazy(weight):
            weight.data = to_device(weight.data, config)
    try:
        return config, _forward(model, config, batch)
    except RuntimeError as error:
        if stored and "type" in str(error):
            raise UsageError(
                f"{config.spec.model} fails once its {' and '.join(stored)} weights are in fp32: "
                f"{error}. Remove the casts from its code, and choose the type with --precision."
            ) from None
        if config.layout != "channels_last" or "view size is not compatible" not in str(error):
            raise
    problem = f"{config.spec.model} calls .view() in a way that rules out channels_last"
    if config.spec.layout != "auto":
        raise UsageError(f"{problem}. Use .reshape() there.")
    report.note(f"{problem}; with .reshape() it may run faster.")
    config = dataclasses.replace(config, layout="channels_first")
    return _first_pass(model, config, batch, stored, report)


def _with_precision(config: TrainConfig, ran: Any, may_change: bool) -> TrainConfig:
    if ran == config.precision:
        return config
    if may_change and ran != "fp64":
        return dataclasses.replace(config, precision=ran)
    way = "Remove" if ran == "fp64" else f"Use --precision {ran}, or remove"
    raise UsageError(
        f"{config.spec.model} computes in {ran}, not {config.precision}. "
        f"{way} the autocast or the casts in its code."
    )


def _class_count(config: TrainConfig, output: Any) -> int:
    logits = losses.main_output(output) if tensors(output) else None
    if logits is None or logits.ndim != 2 or len(logits) != 2:
        raise UsageError(
            f"{config.spec.model} gives no logits for images. Return an example batch too: "
            "`return module, (inputs, targets)`."
        )
    return logits.shape[1]


def _find_axes(
    model: UserModel, config: TrainConfig, output: Any, calls: list[batch_axes.SequenceCall]
) -> BatchAxes:
    @torch.no_grad()
    def run(batch: Any, seed: int) -> Any:
        torch.manual_seed(seed)  # some modules draw noise in inference too
        return _forward(model, config, batch)

    try:
        axes = model.axes or _built_or_found(model, output, calls, run)
    except UnknownBatchError as error:
        raise UsageError(
            f"The batch size of {config.spec.model} is not known, since {error} "
            f"({shapes_text(tensors(model.batch))}). State it, {_IMPORT}: "
            f"`return TorchModel({model.arguments}, batch_size=N)`."
        ) from None
    if config.spec.batch_size not in (None, axes.size) and not axes.axes:
        raise UsageError(
            f"The batch of {config.spec.model} has {axes.size} samples, and cannot safely be "
            f"cut or repeated to --batch-size {config.spec.batch_size}. {_TAKE_BATCH_SIZE}"
        )
    return axes


def _built_or_found(model: UserModel, output: Any, calls: Any, run: Any) -> BatchAxes:
    if model.built_for is None:
        return batch_axes.find_batch_axes(model.batch, output, calls, run)
    lengths = {len(each) for each in model.batch.values() if isinstance(each, list | tuple)}
    shapes = [each.shape for each in tensors(model.batch).values() if each.ndim]
    if model.built_for not in lengths | {shape[0] for shape in shapes}:
        # A second axis of that length may as well be the sequence.
        is_second = any(model.built_for in shape[:2] for shape in shapes)
        found = is_second and batch_axes.find_batch_axes(model.batch, output, calls, run).size
        if found != model.built_for:
            raise UnknownBatchError(
                f"no input shows the batch_size of {model.built_for} it was given as its batch axis"
            )
    return BatchAxes(model.built_for)


def _try_step(model: UserModel, config: TrainConfig, batch: Any) -> None:
    """In training mode, since some modules give their losses or auxiliary heads only then."""
    is_resized = model.axes is not None and model.axes.size != config.batch_size
    targets, size = to_device(batch.get(TARGETS), config), config.batch_size if model.axes else 2
    # Only the graph's shape is needed, so no activations are kept.
    forgetting = torch.autograd.graph.saved_tensors_hooks(
        lambda each: (each.shape, each.dtype, each.device),
        lambda kept: torch.zeros(kept[0], dtype=kept[1], device=kept[2]),
    )
    try:
        with _state_kept(model.module.train()), forgetting:
            with GemmTypes() as types:
                output = _forward(model, config, batch)
            with autocast(config):
                model.objective = losses.choose_loss(
                    output, targets, model.loss, size, model.given_labels
                )
    except losses.UnknownLossError as error:
        raise UsageError(
            f"The loss of {config.spec.model} is not known, since {error}. State it, {_IMPORT}: "
            f"`return TorchModel({model.arguments}, loss=lambda output, targets: ...)`."
        ) from None
    except (RuntimeError, ValueError) as error:
        if not is_resized or not any(word in str(error) for word in ("shape", "size")):
            raise
        raise UsageError(
            f"{config.spec.model} fails on its batch cut or repeated to --batch-size "
            f"{config.batch_size}: {error}. {_TAKE_BATCH_SIZE}"
        ) from None
    _with_precision(config, types.precision(config.precision), may_change=False)


@contextlib.contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    """A trial must not count as a step in running statistics or counters."""

    def numbers(layer: nn.Module) -> dict[str, Any]:
        return {key: each for key, each in vars(layer).items() if isinstance(each, int | float)}

    counters = [(layer, numbers(layer)) for layer in module.modules()]
    buffers: dict[str, Tensor] = {
        name: each.clone()
        for name, each in module.named_buffers()
        if not nn.parameter.is_lazy(each)
    }
    yield
    for layer, before in counters:
        for key in numbers(layer).keys() - before.keys():
            if hasattr(type(layer), key):
                delattr(layer, key)
        vars(layer).update(before)
    for name, each in module.named_buffers():
        if name in buffers:
            each.data = buffers[name]
