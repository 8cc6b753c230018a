"""A module's repeated blocks, and what is done to each: LoRA, fp8, recomputation, compilation."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from trainmark.core.errors import UsageError, import_optional
from trainmark.training.config import TrainConfig

# Smaller parts, but for repeated blocks, are gathered with the rest of the model, in one message.
OWN_GROUP_ELEMENTS = 2**20

_PRODUCTS = ("mm", "addmm", "_scaled_mm", "_linear_pointwise")


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(part for part, is_block in _parts(module, False) if is_block))


def sharding_units(module: nn.Module) -> list[nn.Module]:
    """The parts that FSDP gathers one at a time, each before any part that holds it."""
    return with_own_weights(module, (part for part, _ in _parts(module, in_block=False)))


def with_own_weights(module: nn.Module, parts: Iterable[nn.Module]) -> list[nn.Module]:
    """A weight that is tied to one elsewhere stays with a part that holds both."""
    uses = _uses(module.named_parameters(remove_duplicate=False))
    uses += _uses(module.named_modules(remove_duplicate=False))
    found: list[nn.Module] = []
    taken: set[nn.Parameter] = set()
    for part in parts:
        own = _uses(part.named_parameters(remove_duplicate=False))
        is_separate = all(uses[weight] == count * uses[part] for weight, count in own.items())
        if is_separate and own.keys() - taken:
            found.append(part)
            taken |= own.keys()
    return found


def _parts(parent: nn.Module, in_block: bool) -> Iterator[tuple[nn.Module, bool]]:
    """The repeated blocks of the outermost lists at any depth, and other parts that are large."""
    is_list = isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    kinds = Counter(map(type, parent.children()))
    for name, child in parent.named_children():
        if name.endswith("experts"):  # ranks call different ones, and would wait for each other
            continue
        is_called = type(child).forward is not nn.Module.forward
        is_repeated = kinds[type(child)] > 1 and any(True for _ in child.children())
        # transformers marks its blocks, so one is enough.
        is_repeated |= any(k.__name__ == "GradientCheckpointingLayer" for k in type(child).__mro__)
        is_block = is_called and is_repeated and is_list and not in_block
        yield from _parts(child, in_block or is_block)
        may_be_unit = (is_list and is_repeated) if in_block else (is_list or is_repeated)
        if is_block or (is_called and may_be_unit and is_large(child)):
            yield child, is_block


def _uses(named: Iterable[tuple[str, Any]]) -> Counter[Any]:
    return Counter(each for _, each in named)


def is_large(module: nn.Module) -> bool:
    return sum(weight.numel() for weight in module.parameters()) >= OWN_GROUP_ELEMENTS


def require_blocks(blocks: Sequence[nn.Module], config: TrainConfig) -> None:
    spec, layers = config.spec, [layer for block in blocks for layer in block.modules()]
    if spec.activation_checkpointing != "none" and not blocks:
        flag, needed = "--activation-checkpointing", ""
    elif spec.lora and not any(map(_takes_lora, layers)):
        flag, needed = "--lora", " with linear layers"
    elif config.precision == "fp8" and not any(map(_takes_fp8, layers)):
        flag, needed = "--precision fp8", " with nn.Linear layers whose sides are multiples of 16"
    else:
        return
    raise UsageError(f"{flag} works on repeated blocks{needed}, and {spec.model} has none.")


def _takes_lora(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer, while MultiheadAttention never calls its own subclass."""
    return type(layer).__name__ in ("Linear", "Conv1D")


def _takes_fp8(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(side % 16 for side in layer.weight.shape)


def adapt(block: nn.Module, config: TrainConfig) -> None:
    """LoRA goes on every linear layer, and freezes the rest. fp8 has one scale for each tensor."""
    targets = {name: layer for name, layer in block.named_modules() if _takes_lora(layer)}
    if rank := config.spec.lora:
        block.requires_grad_(False)
    if rank and targets:
        peft = import_optional("peft", "--lora")
        options = peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules="|".join(targets),
            fan_in_fan_out=not all(isinstance(each, nn.Linear) for each in targets.values()),
        )
        peft.inject_adapter_in_model(options, block)
    if config.precision == "fp8":
        float8 = import_optional("torchao.float8", "--precision fp8")
        float8.convert_to_float8_training(
            block,
            module_filter_fn=lambda layer, name: _takes_fp8(layer) and "lora_" not in name,
            config=float8.Float8LinearConfig(emulate=config.device == "cpu"),
        )


def wrap_forward(block: nn.Module, recomputation: str, compiles: bool) -> None:
    """Inside the hooks of FSDP, which the compiler then never sees. Like blocks compile once."""
    inner = block.forward
    context = _selective if recomputation == "selective" else checkpoint.noop_context_fn

    def recomputed(*arguments: Any, **keywords: Any) -> Any:
        return checkpoint.checkpoint(
            inner, *arguments, use_reentrant=False, context_fn=context, **keywords
        )

    forward = inner if recomputation == "none" else recomputed
    block.forward = torch.compile(forward, dynamic=False) if compiles else forward


def _selective() -> Any:
    """torchtitan's choice: keep attention, collectives, and every second matrix product."""
    policy = functools.partial(_keeps, Counter[bool]())
    return checkpoint.create_selective_checkpoint_contexts(policy)  # type: ignore[no-untyped-call]


def _keeps(products: Counter[bool], context: Any, operator: Any, *_: Any, **__: Any) -> Any:
    name = operator.__name__.partition(".")[0]
    keeps = name.startswith("_scaled_dot_product") or name in ("all_reduce", "wait_tensor")
    if name in _PRODUCTS:
        products[context.is_recompute] += 1
        keeps = products[context.is_recompute] % 2 == 1
    policies = checkpoint.CheckpointPolicy
    return policies.MUST_SAVE if keeps else policies.PREFER_RECOMPUTE
