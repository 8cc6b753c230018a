"""The loss of a user's module, chosen from the output of one training pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainmark.frameworks.torch.trainer import Loss, cross_entropy
from trainmark.frameworks.torch.trees import Path, at, path_name, shapes_text, tensors


class UnknownLossError(Exception):
    """Its text says what leaves the loss in doubt."""


@dataclass(frozen=True)
class Objective:
    """The sum of the losses that were returned, and of `criterion` on each of the `heads`."""

    description: str
    in_nats: bool
    returned: tuple[Path, ...] = ()
    heads: tuple[Path, ...] = ()
    criterion: Loss = cross_entropy
    function: Loss | None = None  # the user's, whose result stands for the output

    def __call__(self, output: Any, targets: Any) -> Tensor:
        if self.function is not None:
            output = self.function(output, targets)
        terms = [self.criterion(at(output, path), targets) for path in self.heads]
        for path in self.returned:
            term = at(output, path)
            terms.append(term.mean() if term.ndim else term)
        return sum(terms[1:], terms[0])


def main_output(output: Any) -> Tensor:
    """Its logits, or else its first tensor that is no scalar."""
    if isinstance(output, Tensor):
        return output
    found = tensors(output)
    return found[_main_path(found)]


def _main_path(found: dict[Path, Tensor]) -> Path:
    return min(found, key=lambda path: (path != ("logits",), not found[path].ndim))


def choose_loss(output: Any, targets: Any, function: Loss | None, batch_size: int) -> Objective:
    """`output` must have its autograd graph, which tells totals from parts and heads from trunk."""
    result = output if function is None else function(output, targets)
    unique = {id(each): (path, each) for path, each in reversed(tensors(result).items())}
    found = {path: each for path, each in reversed(unique.values()) if each.requires_grad}
    if not found:
        raise UnknownLossError("nothing that it returns depends on its trainable weights")
    losses = {
        path: each
        for path, each in found.items()
        if function is not None
        or not each.ndim
        or each.numel() == 1 < batch_size
        or (each.ndim == 1 and "loss" in path_name(path))
    }
    others = {path: each for path, each in found.items() if path not in losses}
    losses = _without_repeats(losses)
    names = [path_name(path, "output" if function is None else "loss") for path in losses]
    in_nats = all(map(_is_cross_entropy, losses.values()))
    untrained = _with_other_weights(others, losses.values())
    has_total = ("loss",) in losses
    if losses and (targets is None or not others or (has_total and not untrained)):
        if untrained and not has_total:
            raise UnknownLossError(
                f"{', '.join(names)} would not train the weights behind "
                f"{shapes_text(untrained, 'output')}"
            )
        if len(names) > 1:
            description = f"sum of {', '.join(names)}"
        elif function is None:
            description = f"the model's own {'cross-entropy' if in_nats else 'loss'}"
        else:
            description = "cross-entropy" if in_nats else "the given loss function"
        return Objective(description, in_nats, tuple(losses), function=function)
    if targets is None:
        return Objective("mean square of the output", False, (), tuple(others), _mean_square)
    heads = _heads(others, losses.values())
    title, criterion = _criterion(others[heads[0]], targets)
    terms = [f"{title} of {path_name(path, 'output')}" for path in heads] + names
    description = title if len(terms) == 1 else f"sum of {', '.join(terms)}"
    in_nats &= title == "cross-entropy"
    return Objective(description, in_nats, tuple(losses), heads, criterion)


def _without_repeats(losses: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """A total stands for its parts. Beside one named `loss`, a mere statistic is left out too."""
    if (total := losses.get(("loss",))) is not None:
        separate = _with_other_weights(losses, [total])
        losses = {
            path: each
            for path, each in losses.items()
            if total.grad_fn not in _upstream([each])
            if "loss" in path_name(path) or path in separate
        }
    parts = _upstream(losses.values())
    return {path: each for path, each in losses.items() if each.grad_fn not in parts}


def _heads(outputs: dict[Path, Tensor], losses: Iterable[Tensor]) -> tuple[Path, ...]:
    """The main output and the auxiliary ones, which have weights of their own."""
    main = _main_path(outputs)
    auxiliary = _with_other_weights(outputs, [outputs[main], *losses])
    if any(each.shape != outputs[main].shape for each in auxiliary.values()):
        raise UnknownLossError(f"it has several heads: {shapes_text(outputs, 'output')}")
    return main, *auxiliary


def _criterion(output: Tensor, targets: Any) -> tuple[str, Loss]:
    if not isinstance(targets, Tensor):
        raise UnknownLossError("its targets are not one tensor")
    if targets.is_floating_point():
        if output.squeeze().shape == targets.squeeze().shape:
            return "mean squared error", _mean_squared_error
    elif targets.dtype != torch.bool and output.ndim > 1:
        shape = output.shape
        last = shape[:-1] == targets.shape and shape[-1] > 1
        second = output.ndim > 2 and shape[:1] + shape[2:] == targets.shape and shape[1] > 1
        if last != second:
            return "cross-entropy", _classes_last if last else _classes_second
    raise UnknownLossError(
        f"no one usual loss fits an output of {list(output.shape)} and "
        f"{str(targets.dtype).removeprefix('torch.')} targets of {list(targets.shape)}"
    )


def _classes_last(output: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(output, targets.long())


def _classes_second(output: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(output, targets.long())


def _mean_squared_error(output: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(output, targets.reshape(output.shape))


def _mean_square(output: Tensor, targets: None) -> Tensor:
    return output.float().square().mean()


def _upstream(results: Iterable[Tensor]) -> set[Any]:
    """The autograd nodes that lead to them, without their own."""
    found: set[Any] = set()
    waiting = [each.grad_fn for each in results if each.grad_fn]
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node} - found
        found |= new
        waiting += new
    return found


def _with_other_weights(found: dict[Path, Tensor], trained: Iterable[Tensor]) -> dict[Path, Tensor]:
    """Those that depend on weights which `trained` do not."""
    reached = _upstream(trained)
    return {
        path: each
        for path, each in found.items()
        if any(hasattr(node, "variable") for node in _upstream([each]) - reached)
    }


def _is_cross_entropy(loss: Tensor) -> bool:
    name = loss.grad_fn.name() if loss.grad_fn else ""
    if name.startswith("NllLoss"):
        return any(node.name().startswith("LogSoftmax") for node in _upstream([loss]))
    return name.startswith("BinaryCrossEntropy")
