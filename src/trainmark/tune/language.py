"""What `tune` tries for a language model: fp8, recomputation, sharding and tensor parallelism."""

from collections.abc import Iterator, Sequence
from typing import Any

from trainmark.accelerators.datasheets import CARDS
from trainmark.core.result import Result
from trainmark.diagnosis.advice import RECOMPUTATION, hosts_and_devices
from trainmark.spec.train import TrainSpec
from trainmark.tune.trials import Changes, Trial

BLOCK_SETTINGS = ("strategy", "tensor_parallel", "activation_checkpointing")


def may_have_blocks(asked: TrainSpec) -> bool:
    """Whether BLOCK_SETTINGS may apply to this run."""
    from trainmark.models.registry import MODELS  # it loads NumPy

    name = asked.model.lower()
    is_ours = name.startswith("hf:") or any(each.depth for each in MODELS if each.name == name)
    return asked.framework == "torch" and asked.trains and bool(is_ours or asked.sequence_length)


def can_use_fp8(result: Result) -> bool:
    """It needs compute capability 8.9, and a Result has only the major number."""
    gpu = result.machine.gpu
    if not (gpu and (result.spec["sequence_length"] or result.model.architecture)):
        return False
    known = (card.compute_capability for card in CARDS if card.name == gpu.name)
    return next(known, (gpu.compute_capability or 0, 0)) >= (8, 9)


def strategies(best: Result) -> list[Any]:
    hosts, devices = hosts_and_devices(best)
    if hosts * devices == best.spec["tensor_parallel"]:  # nothing is left to shard over
        return []
    return ["allreduce", "sharded", *(["hybrid_sharded"] if hosts > 1 and devices > 1 else [])]


def tensor_parallel_sizes(best: Result) -> list[Any]:
    """Within a host, and only those for which the job's batch can stay the same."""
    spec, (_, devices) = best.spec, hosts_and_devices(best)
    if not spec["sequence_length"] or ".py:" in str(spec.model):
        return []
    ranks = spec["tensor_parallel"]
    more = [2 * ranks] if devices % (2 * ranks) == 0 else []
    return more + ([ranks // 2] if ranks % 2 == 0 == spec["batch_size"] % 2 else [])


def less_recomputation(best: Result) -> list[Any]:
    return list(RECOMPUTATION[: RECOMPUTATION.index(best.spec["activation_checkpointing"])])


def change_of(setting: str, value: Any, best: Result) -> Changes:
    """The devices of a tensor-parallel group share one batch, so that grows with the group."""
    if setting != "tensor_parallel":
        return {setting: value}
    return {setting: value, "batch_size": best.spec["batch_size"] * value // best.spec[setting]}


def to_save_memory(result: Result, free: Sequence[str]) -> Iterator[Changes]:
    """Changes that leave the work as it is, the cheapest first."""
    spec = result.spec
    if "strategy" in free and spec["strategy"] != "sharded" and strategies(result):
        yield {"strategy": "sharded"}
    if "activation_checkpointing" in free:
        more = RECOMPUTATION[RECOMPUTATION.index(spec["activation_checkpointing"]) + 1 :]
        yield from ({"activation_checkpointing": each} for each in more)


def to_fit_larger_batch(
    best: Trial, history: Sequence[Trial], free: Sequence[str]
) -> list[Changes]:
    """If the next batch size ran out of memory: that size, with each way to save memory."""
    assert best.result
    larger = {"batch_size": 2 * best.result.spec["batch_size"]}
    too_large = [trial.result for trial in history if trial.status == "out_of_memory"]
    if not any(each and each.spec.batch_size == larger["batch_size"] for each in too_large):
        return []
    return [{**larger, **each} for each in to_save_memory(best.result, free)]
