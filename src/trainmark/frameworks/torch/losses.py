"""The loss of a user's module, chosen from the output of one training pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainmark.frameworks.torch.trainer import Loss, cross_entropy
from trainmark.frameworks.torch.trees import Path, at, path_name, shapes_text, tensors

_TOTALS = ("total_loss", "loss")  # the keys of a whole loss, in order of priority
_REDUCTIONS = ("MeanBackward", "SumBackward", "MulBackward", "DivBackward")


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


def choose_loss(
    output: Any, targets: Any, function: Loss | None, batch_size: int, given_labels: str | None
) -> Objective:
    """`output` must have its autograd graph, which tells totals from parts and heads from trunk."""
    result = output if function is None else function(output, targets)
    found = {path: each for path, each in tensors(result).items() if each.requires_grad}
    total = _total_path(found)
    first = {id(each): path for path, each in reversed(found.items())}
    first |= {id(found[total]): total} if total else {}
    found = {path: each for path, each in found.items() if first[id(each)] == path}
    if not found:
        raise UnknownLossError("nothing that it returns depends on its trainable weights")
    losses = {
        path: each
        for path, each in found.items()
        if function is not None
        or not each.ndim
        or each.numel() == 1 < batch_size
        or (each.ndim == 1 and _is_named_loss(path))
    }
    others = {path: each for path, each in found.items() if path not in losses}
    has_total = total in losses
    losses = _without_parts(losses, total)
    if not _are_terms(losses, beside_predictions=bool(others) and targets is not None):
        scalars = " or ".join(path_name(path, "output") for path in losses)
        raise UnknownLossError(f"{scalars} may be a statistic or a total, not a term to add")
    names = [path_name(path, "output" if function is None else "loss") for path in losses]
    in_nats = all(map(_is_cross_entropy, losses.values()))
    untrained = _with_other_weights(others, losses.values())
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
        if given_labels:
            raise UnknownLossError(f"it is given `{given_labels}` but returns no loss")
        return Objective("mean square of the output", False, (), tuple(others), _mean_square)
    heads = _heads(others, losses.values())
    title, criterion = _criterion(others[heads[0]], targets)
    terms = [f"{title} of {path_name(path, 'output')}" for path in heads] + names
    description = title if len(terms) == 1 else f"sum of {', '.join(terms)}"
    in_nats &= title == "cross-entropy"
    return Objective(description, in_nats, tuple(losses), heads, criterion)


def _is_named_loss(path: Path) -> bool:
    return "loss" in path_name(path).lower()


def _total_path(found: dict[Path, Tensor]) -> Path | None:
    """The outermost key that names a whole loss, unless each of several tasks has one."""
    named = [path for path in found if path and path[-1] in _TOTALS]
    ranks = [(len(path), _TOTALS.index(path[-1])) for path in named]
    return named[ranks.index(min(ranks))] if named and ranks.count(min(ranks)) == 1 else None


def _without_parts(losses: dict[Path, Tensor], total: Path | None) -> dict[Path, Tensor]:
    """A total stands for all others, except those of heads that it would leave untrained."""
    if total and total in losses:
        losses = {total: losses[total]} | _with_other_weights(losses, [losses[total]])
    parts = _upstream(each for each in losses.values() if _last_step(each).startswith("AddBack"))
    return {path: each for path, each in losses.items() if each.grad_fn not in parts}


def _are_terms(losses: dict[Path, Tensor], beside_predictions: bool) -> bool:
    """Whether they can be added: all are named as losses, or each trains a head of its own."""
    named = [_is_named_loss(path) for path in losses]
    if not all(named) and (any(named) or beside_predictions):
        return False
    for path, each in losses.items():
        rest = [other for other in losses.values() if other is not each]
        if _before_reduction(each) in _upstream(rest):
            return False
        if rest and not all(named) and not _with_other_weights({path: each}, rest):
            return False
    return True


def _before_reduction(loss: Tensor) -> Any:
    """The autograd node of its per-sample values, which a total may have used in its place."""
    node: Any = loss.grad_fn
    while node and node.name().startswith(_REDUCTIONS):
        inputs = [each for each, _ in node.next_functions if each]
        if len(inputs) > 1:
            break
        node = inputs[0]
    return node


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
        if last and second and output.ndim == 3:
            raise UnknownLossError(f"the classes may be on axis 1 or 2 of its output {list(shape)}")
        if last or second:  # for images, PyTorch puts the classes on axis 1
            return "cross-entropy", _classes_second if second else _classes_last
    raise UnknownLossError(
        f"no usual loss fits an output of {list(output.shape)} and "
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


def _last_step(result: Tensor) -> str:
    return result.grad_fn.name() if result.grad_fn else ""


def _is_cross_entropy(loss: Tensor) -> bool:
    name = _last_step(loss)
    if name.startswith("NllLoss"):
        return any(node.name().startswith("LogSoftmax") for node in _upstream([loss]))
    return name.startswith("BinaryCrossEntropy")
