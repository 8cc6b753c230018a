"""The one thing most worth changing in a training run."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from trainmark.core.result import Result
from trainmark.diagnosis.doubts import STRAGGLER
from trainmark.results.monitors import measured_means

SYNTHETIC, NO_COMMUNICATION = "synthetic data", "no communication"
RECOMPUTATION = ("none", "selective", "full")  # from the fastest to the smallest

_WORTH_CHANGING = 0.10  # of the time
_BEYOND_NOISE = 1.15  # what a control run must gain: processes differ by some percent
_IDLE_GPU = 0.7
_PLENTY_OF_MEMORY = 0.5  # is free
_LONG_STEP = 0.05  # seconds; shorter steps gain little from more threads
_DISTURBANCES = ("neighbour", "steal", "gpu_shared")
_IMAGE_FILES = ("folder", "tfrecords")


class Cost(NamedTuple):
    share: float
    evidence: str


def advice_for(result: Result) -> str | None:
    time = result.diagnosis.time
    if result.status != "ok" or not time:
        return None
    if crossing := _tensor_parallel_across_hosts(result):
        return crossing
    remedies = [
        (_cost(result, "input_wait", "input", SYNTHETIC), _for_input),
        (
            _cost(result, "exposed_communication", "other ranks", NO_COMMUNICATION),
            _for_communication,
        ),
        (_cores_lost_to_loading(result), _for_input),
        (_cost(result, "checkpoints", "checkpoints"), _for_checkpoints),
    ]
    cost, remedy = max(remedies, key=lambda pair: pair[0].share)
    if cost.share >= _WORTH_CHANGING:
        return f"{cost.evidence}; {remedy(result)}."
    return _for_recomputation(result) or next(_for_compute(result), None)


def hosts_and_devices(result: Result) -> tuple[int, int]:
    """The machines, and the devices of each. Another launcher's tasks are recorded as hosts."""
    spec, tasks = result.spec, result.spec["local_size"]
    devices = spec.devices if isinstance(spec.devices, int) else 1
    return max(1, (spec.hosts_count or 1) // tasks), devices * tasks


def host_memory(result: Result) -> int | None:
    return min(filter(None, (result.machine.memory, result.machine.memory_limit)), default=None)


def _tensor_parallel_across_hosts(result: Result) -> str | None:
    """Its waits are inside the blocks, where no clock sees them."""
    ranks, (hosts, devices) = result.spec.get("tensor_parallel", 1), hosts_and_devices(result)
    if hosts == 1 or devices % ranks == 0:
        return None
    return (
        "Tensor parallelism crosses hosts, so every layer waits for the network; "
        f"`--tensor-parallel {math.gcd(ranks, devices)}` with `--strategy sharded` should help, "
        "though the job's batch grows unless you lower `--batch-size`."
    )


def _for_recomputation(result: Result) -> str | None:
    level, gpu = result.spec.get("activation_checkpointing", "none"), result.machine.gpu
    used = result.value("gpu_peak_memory" if gpu else "peak_memory")
    memory = gpu.memory if gpu else host_memory(result)
    if level == "none" or not (used and memory) or used / memory > 1 - _PLENTY_OF_MEMORY:
        return None
    return (
        f"It recomputes activations, but used only {used / memory:.0%} of the memory; "
        f"`--activation-checkpointing {RECOMPUTATION[RECOMPUTATION.index(level) - 1]}` should "
        "help, if it fits."
    )


def loads_image_files(result: Result) -> bool:
    """Other data is held in memory, and needs neither a cache nor loader threads."""
    return result.data.format in _IMAGE_FILES


def _cost(result: Result, part: str, title: str, control: str | None = None) -> Cost:
    """A control run also sees what no wait shows, such as cores that the loader took."""
    share = result.diagnosis.time[part] or 0.0
    # A control may only have had the machine to itself.
    is_disturbed = any(doubt.kind in _DISTURBANCES for doubt in result.diagnosis.doubts)
    controls = [] if is_disturbed else result.diagnosis.controls
    ratios = {each.name: each.ratio for each in controls}
    if (ratio := ratios.get(control or "") or 0.0) >= _BEYOND_NOISE and 1 - 1 / ratio > share:
        return Cost(1 - 1 / ratio, f"With {control} it runs {ratio:.2f} times as fast")
    return Cost(share, f"{share:.0%} of the time waits for {title}")


def _cores_lost_to_loading(result: Result) -> Cost:
    """On a CPU a loader seldom makes the step wait: it takes the step's cores instead."""
    spec, loading = result.spec, result.diagnosis.loader_cores
    if not loading or spec.device != "cpu":
        return Cost(0.0, "")
    cores = cores_of_a_process(result)
    share = (loading - max(0, cores - spec["threads"])) / min(cores, spec["threads"])
    return Cost(share, f"Loading input takes {share:.0%} of the cores that the step computes on")


def cores_of_a_process(result: Result) -> int:
    spec = result.spec
    ranks = (spec["devices"] or 1) if spec.framework == "torch" else 1
    return max(1, int(_cores(result) // (ranks * spec["local_size"])))


def _cores(result: Result) -> int:
    return result.machine.usable_cores or 1


def _cores_used(result: Result) -> float | None:
    return measured_means(result.monitors, "cpu", "cores").get("")


def _has_spare_core(result: Result) -> bool:
    used = _cores_used(result)
    return used is not None and _cores(result) - used >= 0.5


def _for_input(result: Result) -> str:
    spec, each = result.spec, cores_of_a_process(result)
    if spec["dataset"] == "text":
        return "the tokens are memory-mapped already, so it takes faster storage or more memory"
    if not loads_image_files(result):
        return "the data is in memory already, and only a faster CPU would shorten that"
    if not spec["cache"]:
        return "`--cache` should help, since it decodes each image only once"
    if spec["prefetch"] == 0 and _has_spare_core(result):
        return "`--prefetch 2` should help, since a core is free to load during the step"
    if spec["loader_threads"] < each and _has_spare_core(result):
        return f"`--loader-threads {each}` should help, since cores are free"
    if spec["distortions"]:
        return "dropping `--distortions` should help, though it changes the work"
    return "the images are cached already, so it takes more cores or faster storage"


def _for_communication(result: Result) -> str:
    spec = result.spec
    if any(doubt.kind == STRAGGLER for doubt in result.diagnosis.doubts):
        return f"they wait for rank {result.value('slowest_rank')}, so look at its device and host"
    hosts, devices = hosts_and_devices(result)
    if spec["strategy"] == "sharded" and hosts > 1 and devices > 1:
        return "`--strategy hybrid_sharded` sends less between hosts, if the model fits on one host"
    if spec["strategy"] == "sharded" or (spec["strategy"] == "hybrid_sharded" and hosts == 1):
        return "`--strategy allreduce` sends less, if the model fits on one device"
    return (
        f"`--accumulate {4 * spec['accumulate']}` should help, since it exchanges gradients a "
        "quarter as often, though it changes the work"
    )


def _for_checkpoints(result: Result) -> str:
    flag = "--checkpoint-every" if result.spec["checkpoint_every"] else "--checkpoint-seconds"
    if result.spec["checkpoint_mode"] == "blocking" and _has_spare_core(result):
        return f"`--checkpoint-mode background` should help, and so would a longer `{flag}`"
    return f"a longer `{flag}` should help"


def _for_compute(result: Result) -> Iterator[str]:
    spec, gpu = result.spec, result.machine.gpu
    if not gpu:
        yield from _for_cpu(result)
        return
    busy = list(measured_means(result.monitors, "gpu", "utilization").values())
    if busy and (share := statistics.fmean(busy)) < _IDLE_GPU:
        idle = f"The GPU was busy for only {share:.0%} of the time"
        if result.diagnosis.time["compute"] is None:
            yield f"{idle}; `--explain` tells whether it waits for input or for other devices."
        else:
            yield f"{idle}; a larger `--batch-size` should help, though it changes the work."
    elif busy and spec.precision in ("fp32", "tf32") and (gpu.compute_capability or 0) >= 7:
        half = (
            "bf16" if (gpu.compute_capability or 0) >= 8 and spec.framework != "mxnet" else "fp16"
        )
        yield (
            f"The GPU was busy for {share:.0%} of the time, in {spec.precision}; "
            f"`--precision {half}` should help, though it changes the work."
        )


def _for_cpu(result: Result) -> Iterator[str]:
    spec, used, cores = result.spec, _cores_used(result) or 0.0, _cores(result)
    # Half of the cores may be the others' second threads, which add little.
    is_held_back = 0.8 * spec["threads"] <= used <= cores / 4
    is_alone = spec["devices"] in (None, 1) and spec["local_size"] == 1 and not spec["each_device"]
    if is_held_back and is_alone and (result.value("step_time_mean") or 0) >= _LONG_STEP:
        yield (
            f"Its {spec['threads']} thread(s) were always busy, on a machine with {cores} cores; "
            f"`--threads {cores // 2}` should help."
        )
