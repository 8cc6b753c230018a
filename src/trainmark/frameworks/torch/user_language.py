"""The user's own language models: how one is recognised, and how it is given real text."""

import contextlib
import dataclasses
import itertools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.batch_axes import BatchAxes
from trainmark.frameworks.torch.losses import main_output
from trainmark.frameworks.torch.trainer import autocast
from trainmark.frameworks.torch.trees import Path, at, mapped, path_name, replaced, tensors
from trainmark.frameworks.torch.user_models import TARGETS, UserModel, UserTrainer, to_device
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig
from trainmark.training.trainer import IGNORED_LABEL

_NO_TOKENS = ("pos", "type", "segment", "mask")  # in the names of other integer inputs
# The share of the change in later logits by which rounding may move earlier ones. It is larger
# for experts below fp32, whose products change shape with the routing.
_ROUNDING, _EXPERT_ROUNDING = 1e-4, 0.05


def uncompiled() -> Any:
    """A module that its author compiled would be compiled again for each trial."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


class Lookup(NamedTuple):
    ids: Tensor
    table: Tensor
    padding: int | None


class Trace(TorchFunctionMode):
    """Notes the embedding lookups inside, and each cross-entropy's rows of logits and targets."""

    def __init__(self) -> None:
        super().__init__()
        self.lookups: list[Lookup] = []
        self.losses: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            self.lookups.append(Lookup(args[0], args[1], kwargs.get("padding_idx")))
        elif func in (nn.functional.cross_entropy, nn.functional.nll_loss) and args[0].ndim > 1:
            self.losses.append((args[0].movedim(1, -1).flatten(0, -2), args[1].flatten()))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class TokenInputs:
    """Where a language model's batch has its tokens, and what its loss does with them."""

    path: Path
    batch_axis: int
    length: int
    vocabulary: int
    padding: int | None  # the embedding's
    labels: Path | None = None
    shifts_labels: bool = False  # as transformers' models do, whose labels are their inputs
    loss_is_time_major: bool = False

    def count(self, batch: Any) -> int:
        """Its tokens, without padding."""
        ids = at(batch, self.path)
        for path, fill in self._masks(batch).items():
            return int((at(batch, path).bool() == fill).sum())
        return int(ids.numel() if self.padding is None else (ids != self.padding).sum())

    def _masks(self, batch: Any) -> dict[Path, bool]:
        """Each mask of padding, with the value that it has for a real token."""
        sides = sorted(at(batch, self.path).shape)
        names = {p: path_name(p) for p, x in tensors(batch).items() if sorted(x.shape) == sides}
        return {
            path: "pad" not in name
            for path, name in names.items()
            if name.endswith(("attention_mask", "padding_mask", "pad_mask"))
        }

    def filled(self, batch: Any, tokens: Tensor, labels: Tensor) -> Any:
        """The example batch with other tokens and labels, both given as (batch, length)."""
        changes = {p: torch.full_like(at(batch, p), fill) for p, fill in self._masks(batch).items()}
        for path, values in ((self.labels, labels), (self.path, tokens)):
            if path:
                old = at(batch, path)
                values = values.t() if self.batch_axis else values
                changes[path] = values.reshape(old.shape).to(old.dtype).contiguous()
        return replaced(batch, changes)

    def by_sequence(self, rows: Tensor, count: int) -> Tensor:
        """What the loss had in one row for each token, as (batch, length, ...)."""
        if self.loss_is_time_major:
            return rows.view(-1, count, *rows.shape[1:]).transpose(0, 1)
        return rows.view(count, -1, *rows.shape[1:])


@torch.no_grad()
def find_tokens(model: UserModel, config: TrainConfig) -> TokenInputs | None:
    """Of a module with one sequence of ids, and logits or a loss over their vocabulary."""
    assert model.axes
    if not any(isinstance(each, nn.Embedding) for each in model.module.modules()):
        return None
    batch, size = mapped(Tensor.clone, to_device(model.batch, config)), model.axes.size
    with Trace() as trace, autocast(config):
        output = model.call(model.module, model.inputs_of(batch))
    integers = _integer_inputs(batch)
    sources = [_source(each.ids, integers) for each in trace.lookups]
    if len(found := {path for path in sources if path}) != 1:
        return None
    path = found.pop()
    ids, (_, table, padding) = integers[path], trace.lookups[sources.index(path)]
    pairs = zip(trace.lookups, sources, strict=True)
    has_decoder = any(each.table is table and not source for each, source in pairs)
    if has_decoder or ids.ndim != 2 or size not in ids.shape or ids.numel() == size:
        return None
    axis = (model.axes.axes or {}).get(path, ids.shape.index(size))
    labels = next((p for p, x in integers.items() if p != path and x.numel() == ids.numel()), None)
    vocabulary, width = table.shape
    inputs = TokenInputs(path, axis, ids.numel() // size, vocabulary, padding, labels)
    if any(x.shape[1] == vocabulary and len(x) > size for x, _ in trace.losses):
        return inputs
    logits = main_output(output) if tensors(output) else ids.new_zeros(())
    # In inference, nanoGPT gives only the last token's logits.
    shapes = [(*ids.shape, vocabulary), (ids.numel(), vocabulary), (size, 1, vocabulary)]
    shapes += [(*ids.shape[::-1], vocabulary), (size, vocabulary, inputs.length)]
    may_be_features = width == vocabulary and not (labels or ("logits",) in tensors(output))
    if logits.shape not in shapes or may_be_features:
        return None
    is_unsupervised = not (TARGETS in batch or labels or model.loss or trace.losses)
    if is_unsupervised and logits.shape == shapes[0] and model.needs_loss(config):
        return dataclasses.replace(inputs, labels=_add_targets(model, path))
    return inputs


def _integer_inputs(batch: Any) -> dict[Path, Tensor]:
    return {
        path: each
        for path, each in tensors(batch).items()
        if not (each.is_floating_point() or each.dtype == torch.bool)
        if not any(word in path_name(path) for word in _NO_TOKENS)
    }


def _source(ids: Tensor, inputs: dict[Path, Tensor]) -> Path | None:
    """The input that they are a view of, or else a copy of."""
    memory, values = ids.untyped_storage().data_ptr(), ids.flatten().long().sort().values
    views = (path for path, x in inputs.items() if x.untyped_storage().data_ptr() == memory)
    copies = (p for p, x in inputs.items() if torch.equal(x.flatten().long().sort().values, values))
    return next(itertools.chain(views, copies), None)


def _add_targets(model: UserModel, tokens: Path) -> Path:
    """So that logits without targets train on a cross-entropy."""
    assert model.axes
    model.batch = model.batch | {TARGETS: at(model.batch, tokens).flip(0, 1).long()}
    model.pass_targets()
    path = (TARGETS if TARGETS in model.batch else model.given_labels,)
    if axes := model.axes.axes:
        model.axes = BatchAxes(model.axes.size, {**axes, path: axes[tokens]})
    return path


@torch.no_grad()
def _loss_inputs(
    model: UserModel, config: TrainConfig, batch: Any, vocabulary: int
) -> tuple[Tensor, Tensor] | None:
    """The logits and targets of its first cross-entropy over the vocabulary."""
    assert model.objective
    with uncompiled(), Trace() as trace, autocast(config):
        model.objective(model.call(model.module, model.inputs_of(batch)), batch.get(TARGETS))
    return next((pair for pair in trace.losses if pair[0].shape[1] == vocabulary), None)


def find_label_shift(model: UserModel, config: TrainConfig, inputs: TokenInputs) -> TokenInputs:
    """Random tokens show which label the loss pairs with each position, and what that one sees."""
    assert model.axes
    if config.spec.eval_batch_size not in (None, model.axes.size) and not model.axes.axes:
        raise UsageError(f"The batch of {config.spec.model} cannot be cut to --eval-batch-size.")
    model.module.eval()
    example, size, length = to_device(model.batch, config), model.axes.size, inputs.length
    drawn = torch.randint(
        inputs.vocabulary, (2, size, length), generator=torch.Generator().manual_seed(0)
    )
    tokens, labels = to_device(drawn, config)
    later = tokens.clone()
    later[0, length // 2 :] = (later[0, length // 2 :] + 1) % inputs.vocabulary
    has_experts = any("expert" in name.lower() for name, _ in model.module.named_modules())
    rounding = _EXPERT_ROUNDING if has_experts and config.precision != "fp32" else _ROUNDING
    why = "its loss is no cross-entropy of each token's successor"
    for axis in (inputs.batch_axis, 1 - inputs.batch_axis)[: 1 + (size == length)]:
        inputs = dataclasses.replace(inputs, batch_axis=axis)
        first, second = (
            _loss_inputs(model, config, inputs.filled(example, each, labels), inputs.vocabulary)
            for each in (tokens, later)
        )
        if not (first and second and (found := _matching(inputs, first[1], tokens, labels))):
            continue
        change = found.by_sequence((first[0] - second[0]).abs().nan_to_num().amax(1), size)
        allowed = rounding * change.max()
        change[0, length // 2 :] = 0
        if change.max() <= allowed:
            return found
        why = "its predictions depend on later tokens. For a masked model, use --model hf:"
    raise UsageError(f"{config.spec.model} cannot read text or be evaluated: {why}.")


def _matching(
    inputs: TokenInputs, targets: Tensor, tokens: Tensor, labels: Tensor
) -> TokenInputs | None:
    size, length = tokens.shape
    if len(targets) not in (size * length, size * (length - 1)):
        return None
    for time_major in (False, True):
        found = dataclasses.replace(inputs, loss_is_time_major=time_major)
        seen = found.by_sequence(targets, size)
        if torch.equal(seen, labels):
            return found
        if any(torch.equal(seen[:, : length - 1], each[:, 1:]) for each in (labels, tokens)):
            return dataclasses.replace(found, shifts_labels=True)
    return None


class UserLanguageTrainer(UserTrainer):
    def __init__(self, config: TrainConfig, communicator: Communicator, model: UserModel) -> None:
        super().__init__(config, communicator, model)
        assert model.tokens
        self._inputs = model.tokens
        self._examples: dict[int, Any] = {}  # on the device, by their size

    def _batch_of(self, tokens: NDArray[Any], labels: NDArray[Any]) -> Any:
        if (size := len(tokens)) not in self._examples:
            self._examples[size] = to_device(self._model.resized_batch(size, 0), self.config)
        ids = self.place_labels(tokens)
        targets = ids if self._inputs.shifts_labels else self.place_labels(labels)
        return self._inputs.filled(self._examples[size], ids, targets)

    def place_batch(self, inputs: NDArray[Any], labels: NDArray[Any]) -> tuple[Any, Any]:
        batch = self._batch_of(inputs, labels)
        return self._model.inputs_of(batch), batch.get(TARGETS)

    def summed_loss(self, tokens: NDArray[Any], labels: NDArray[Any]) -> tuple[float, int]:
        """From its logits: its own loss may smooth the labels, or have other terms."""
        self._begin(training=False)
        batch = self._batch_of(tokens, labels.clip(min=0))  # it may ignore another label
        found = _loss_inputs(self._model, self.config, batch, self._inputs.vocabulary)
        assert found
        logits = self._inputs.by_sequence(found[0], len(tokens))
        targets = self.place_labels(labels)[:, : logits.shape[1]]
        total = sum(
            nn.functional.cross_entropy(row.float(), own, reduction="sum").double()
            for row, own in zip(logits, targets, strict=True)
        )
        return float(total), int((targets != IGNORED_LABEL).sum())


def is_causal_transformers_model(module: Any) -> bool:
    generates = getattr(module, "can_generate", lambda: False)()
    reads_tokens = generates and module.main_input_name == "input_ids"
    return bool(reads_tokens and not module.config.is_encoder_decoder)


def give_example_batch(model: UserModel, size: int, length: int) -> None:
    """To a causal transformers model that was returned alone."""
    module: Any = model.module
    table = module.get_input_embeddings()
    ids = torch.randint(table.num_embeddings, (size, length))
    if table.padding_idx is not None:
        ids[ids == table.padding_idx] = (table.padding_idx + 1) % table.num_embeddings
    model.batch = {"input_ids": ids, "use_cache": False}
    model.by_keyword, model.axes = True, BatchAxes(size, {("input_ids",): 0})
