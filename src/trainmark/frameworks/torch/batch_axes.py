"""How many samples a user's example batch holds, and along which axes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainmark.frameworks.torch.trees import Path, at, children, path_name, replaced, tensors

# Other samples' outputs may move by this share of the changed ones', through rounding alone.
_OUTPUT_ROUNDING = 2e-3
_LOSS_ROUNDING = 2e-5  # and a loss by this share, when it is summed in another order

Run = Callable[[Any, int], Any]  # the module's output for a batch, under a random seed


class UnknownBatchError(Exception):
    """Its text says what leaves the batch in doubt."""


@dataclass(frozen=True)
class BatchAxes:
    size: int
    # Of each tensor or list that has a part for each sample. None if only the size is known.
    axes: Mapping[Path, int] | None = None

    def select(self, batch: Any, rows: list[int]) -> Any:
        assert self.axes
        changes = {}
        for path, axis in self.axes.items():
            whole = at(batch, path)
            if isinstance(whole, Tensor):
                changes[path] = whole.index_select(axis, torch.tensor(rows, device=whole.device))
            else:
                changes[path] = type(whole)(whole[row] for row in rows)
        return replaced(batch, changes)


@dataclass(frozen=True)
class SequenceCall:
    """The batch and length taken by a recurrent or attention layer, or by any unbatched one."""

    layer: str
    batch: int
    length: int | None
    batch_first: bool


@contextlib.contextmanager
def sequence_calls(module: nn.Module, inputs: Any) -> Iterator[list[SequenceCall]]:
    calls: list[SequenceCall] = []
    shapes = [each.shape for each in tensors(inputs).values()]

    def note_unbatched(layer: nn.Module, arguments: Any) -> None:
        axes = 1 + len(getattr(layer, "kernel_size", ()))
        if arguments and arguments[0].ndim == axes and arguments[0].shape in shapes:
            calls.append(SequenceCall(type(layer).__name__, 1, None, batch_first=False))

    def note(layer: nn.Module, arguments: Any, keywords: Any) -> None:
        x, batch_first = [*arguments, *keywords.values()][0], getattr(layer, "batch_first", False)
        if isinstance(x, nn.utils.rnn.PackedSequence):
            batch, length = int(x.batch_sizes[0]), None
        elif x.is_nested:
            return
        elif x.ndim == 3:
            batch, length = x.shape[:2] if batch_first else x.shape[1::-1]
        else:
            batch, length = len(x) if isinstance(layer, nn.RNNCellBase) else 1, None
        calls.append(SequenceCall(type(layer).__name__, batch, length, batch_first))

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
                hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
            elif type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
                hooks.enter_context(layer.register_forward_pre_hook(note_unbatched))
        yield calls


def find_batch_axes(
    batch: Mapping[str, Any], output: Any, calls: list[SequenceCall], run: Run
) -> BatchAxes:
    """`batch` has the arguments and targets by name. `output` and `calls` are from one pass."""
    lists = dict(_sequences(batch))
    per_sample = {path: each for path, each in lists.items() if _holds_samples(path, each)}
    plain = {
        path: each
        for path, each in tensors(batch).items()
        if each.ndim and not any(path[: len(outer)] == outer for outer in per_sample)
    }
    call = calls[0] if calls and not per_sample else None
    if call and _runs_along_first_axis(call, plain):
        return _axes_of_size(call.batch, plain)
    sizes = {path: len(each) for path, each in (per_sample | _without_broadcast(plain)).items()}
    if not sizes:
        raise UnknownBatchError("no input has a batch axis")
    if len(set(sizes.values())) > 1:
        if call and call.batch == next(iter(sizes.values())):  # as beside a state or a mask
            return _axes_of_size(call.batch, plain)
        raise UnknownBatchError("its inputs differ in their first axis")
    size = next(iter(sizes.values()))
    if call and call.batch != size and (call.batch == 1 or not call.batch_first):
        raise UnknownBatchError(f"its {call.layer} takes {call.batch} for the batch, not {size}")
    others = {path: each for path, each in lists.items() if path not in per_sample}
    for path, each in others.items():
        alone = all(inner[: len(path)] == path for inner in sizes)
        if alone and isinstance(each, list) and len(each) != size:
            raise UnknownBatchError(f"{path_name(path)} may be a list of samples or of batches")
    found = BatchAxes(size, dict.fromkeys(sizes, 0))
    if not per_sample and not (call and call.batch == size):
        found = _checked_against_output(found, batch, plain, output, run)
    # Such a list may have an item for each sample, or only happen to be that long.
    in_doubt = any(isinstance(each, list) and len(each) == found.size for each in others.values())
    return BatchAxes(found.size) if in_doubt else found


def _sequences(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The outermost lists and tuples."""
    if isinstance(tree, list | tuple):
        yield path, tree
    elif isinstance(tree, Mapping):
        for key, child in children(tree).items():
            yield from _sequences(child, (*path, key))


def _holds_samples(path: Path, items: Any) -> bool:
    """As detectors and ragged batches do, and unlike a list of feature maps."""
    if not items or hasattr(items, "_fields"):
        return False
    if all(isinstance(each, Mapping | str) for each in items):
        return True
    if not all(isinstance(each, Tensor) and each.ndim for each in items):
        return False
    if "image" in path_name(path) and all(each.ndim == 3 and len(each) <= 4 for each in items):
        return True
    return len({len(each) for each in items}) > 1 and len({each.shape[1:] for each in items}) == 1


def _without_broadcast(found: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """Without those of one row that all samples share, such as position ids."""

    def is_shared(one: Tensor) -> bool:
        return len(one) == 1 and any(
            len(other) not in one.shape and other.shape[1 : one.ndim] == one.shape[1:]
            for other in found.values()
        )

    return {path: each for path, each in found.items() if not is_shared(each)}


def _runs_along_first_axis(call: SequenceCall, found: dict[Path, Tensor]) -> bool:
    if call.batch_first and call.batch == call.length:
        return False
    return any(each.shape[:2] == (call.length, call.batch) for each in found.values())


def _axes_of_size(size: int, found: dict[Path, Tensor]) -> BatchAxes:
    """For a batch of known size, which each tensor has in its first or second axis."""
    axes = {}
    counts = {(each.numel(),) for each in found.values() if each.ndim == 2 and size in each.shape}
    for path, each in found.items():
        if each.shape in counts - {(size,)}:  # the flattened targets of a language model
            return BatchAxes(size)
        axes[path] = [axis for axis, length in enumerate(each.shape[:2]) if length == size]
        is_mask = each.ndim == 2 and each.shape[0] == each.shape[1]
        if not (axes[path] or is_mask or 1 in each.shape[:2]):
            raise UnknownBatchError(f"its layers take {size} samples, unlike {path_name(path)}")
    if any(len(own) > 1 for own in axes.values()):
        return BatchAxes(size)
    return BatchAxes(size, {path: own[0] for path, own in axes.items() if own})


def _checked_against_output(
    found: BatchAxes, batch: Any, plain: dict[Path, Tensor], output: Any, run: Run
) -> BatchAxes:
    """Hand-written layers do not say where their batch is, but their output can show it."""
    assert found.axes
    x = plain[next(iter(found.axes))]
    outputs = {path: each for path, each in tensors(output).items() if each.numel() > 1}
    rows = (found.size, x.shape[:2].numel())
    fits = any(len(each) in rows or found.size in each.shape[:2] for each in outputs.values())
    if outputs and not fits and found.size > 1 and len(children(output)) != found.size:
        raise UnknownBatchError(f"no output has the {found.size} rows of its inputs")
    floats = {path: each for path, each in tensors(output).items() if each.is_floating_point()}
    like_x = [p for p, each in floats.items() if each.ndim > 2 and each.shape[:2] == x.shape[:2]]
    if x.ndim < 2 or not floats or (outputs and not like_x):
        return found
    path = like_x[0] if like_x else next(iter(floats))
    unchanged = at(run(batch, 0), path)
    if not like_x and not torch.equal(unchanged, at(run(batch, 1), path)):
        return found  # a loss that draws noise changes with any order

    def is_batch(candidate: BatchAxes, axis: int) -> bool:
        """A sample's output does not depend on other samples, nor a loss on their order."""
        half, rows = candidate.size // 2, list(range(candidate.size))
        if not half:
            return True
        order = rows[::-1][:half] + rows[half:] if like_x else rows[::-1]
        change = (at(run(candidate.select(batch, order), 0), path) - unchanged).abs()
        if not like_x:
            rounding = max(_LOSS_ROUNDING, 4 * torch.finfo(change.dtype).eps)
            return not change > rounding * unchanged.abs().clamp(min=1)
        change = change.movedim(axis, 0)
        return not change[half:].max() > _OUTPUT_ROUNDING * change[:half].max()

    if is_batch(found, 0):
        return found
    second = _axes_of_size(x.shape[1], plain)
    if not (second.axes and is_batch(second, 1)):
        raise UnknownBatchError("the rows of its inputs affect each other's output")
    return second
