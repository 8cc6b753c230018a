"""Reasons not to trust a run's number."""

import statistics
from collections.abc import Iterator

from trainmark.core.events import Block
from trainmark.core.result import Result
from trainmark.machine.doubts import THROTTLE_BITS, Doubt, cpu_doubts, gpu_doubts, timing_doubts
from trainmark.results.monitors import channels_of, measured_means
from trainmark.results.process import Process

STRAGGLER = "straggler"

_STRAGGLING = 1.15  # times the other ranks' median
_MIN_BLOCKS_FOR_STRAGGLER = 4


def doubts_about(result: Result, processes: list[Process]) -> Iterator[Doubt]:
    for each in processes:
        is_cold = any(b.steps for b in each.measured) and not any(b.steps for b in each.warmup)
        if each.reading:  # with several processes, they give the interval
            yield from timing_doubts(each.reading, len(result.repeats) == 1, not is_cold)
    yield from _cores(result)
    yield from _gpus(result)
    yield from _straggler(result, [block for each in processes for block in each.measured])
    yield from _over_peak(result)


def _cores(result: Result) -> Iterator[Doubt]:
    def mean(name: str, monitor: str = "contention") -> float:
        return sum(measured_means(result.monitors, monitor, name).values())

    has_other_tasks = result.spec.get("local_size", 1) > 1  # which would pass for neighbours
    others = 0.0 if has_other_tasks else mean("other_processes")
    allowed = result.machine.cpu_affinity or 1
    return cpu_doubts(allowed, mean("cores", "cpu"), others, mean("steal"), mean("throttled"))


def _gpus(result: Result) -> Iterator[Doubt]:
    for name in (*(f"throttled_{reason}" for reason in THROTTLE_BITS), "shared"):
        for device, share in measured_means(result.monitors, "gpu", name).items():
            yield from gpu_doubts(device, name.removeprefix("throttled_"), share)
    for kind in ("corrected", "uncorrected"):
        for device, channel in channels_of(result.monitors, "gpu", f"ecc_{kind}").items():
            if count := round(channel.total or 0):
                yield Doubt("gpu_ecc", f"{device} had {count:,} {kind} ECC error(s).")


def _over_peak(result: Result) -> Iterator[Doubt]:
    causes = {
        "mfu": "the FLOPs are overcounted, or the peak is too low: `run matmul` measures it again",
        "bandwidth_share": "the data fits in the caches or is mostly read, or the peak is too low: "
        "`run bandwidth` measures it again",
    }
    for share, cause in causes.items():
        names = (n for n in result.metrics if n.startswith(share) and n != "mfu_datasheet")
        found = {name: result.value(name) or 0 for name in names}
        if found and found[name := max(found, key=found.__getitem__)] > 1:
            text = f"`{name}` is {found[name]:.1%} of the measured peak. Either {cause}."
            yield Doubt("over_peak", text)
    if (published := result.value("mfu_datasheet") or 0) > 1:
        text = f"`mfu_datasheet` is {published:.1%}, so the FLOPs are probably overcounted."
        yield Doubt("over_peak", text)


def _straggler(result: Result, blocks: list[Block]) -> Iterator[Doubt]:
    """Some rank is always the slowest. A straggler is far behind in three blocks of four."""
    slowest = result.value("slowest_rank")
    if slowest is None or len(result.ranks) < 2 or len(blocks) < _MIN_BLOCKS_FOR_STRAGGLER:
        return
    ratios, rank = [], int(slowest)
    for block in blocks:
        times = block.rank_seconds or []
        waits = block.communication or [0.0] * len(times)
        busy = [own - wait for own, wait in zip(times, waits, strict=True)]
        ratios.append(busy.pop(rank) / max(statistics.median(busy), 1e-9))
    lower_quartile, median, _ = statistics.quantiles(ratios)
    if lower_quartile >= _STRAGGLING:
        who = f"Rank {rank} on {result.ranks[rank].host}"
        yield Doubt(STRAGGLER, f"{who} straggles: its steps take {median:.2f} times the others'.")
