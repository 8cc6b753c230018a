"""Reasons not to trust a run's number."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from trainmark.analysis.diagnosis_time import Measured
from trainmark.core.events import Event
from trainmark.core.result import Result
from trainmark.results.monitors import channels_of, measured_means

STRAGGLER = "straggler"

# Below these, a disturbance is not worth a doubt.
_NOTABLE_CORES, _NOTABLE_SHARE = 0.25, 0.05
_CROWDED = 0.75  # of the allowed cores
_STRAGGLING = 1.15  # times the other ranks' median
_FEWEST_BLOCKS_TO_STRAGGLE = 4

_THROTTLES = {
    "power": "held at its power cap",
    "thermal": "slowed because it was hot",
    "hardware": "slowed by its hardware's protection",
}


class Doubt(NamedTuple):
    kind: str
    text: str


def doubts_about(result: Result, parts: list[Measured]) -> Iterator[Doubt]:
    for part in parts:
        yield from _timing(part, alone=len(result.repeats) == 1)
    yield from _cores(result)
    yield from _gpus(result)
    yield from _straggler(result, [block for part in parts for block in part.blocks])


def _timing(part: Measured, alone: bool) -> Iterator[Doubt]:
    """Unless the process is `alone`, repeats give the interval."""
    from trainmark.timing.intervals import MIN_BLOCKS  # late: it loads NumPy

    if part.reading.margin is None and alone:
        text = f"Too few steps for an interval, which needs {MIN_BLOCKS} timed blocks."
        yield Doubt("too_short", text)
    if drift := part.reading.drift:
        change = f"{'rose' if drift > 0 else 'fell'} by {abs(drift):.0%}"
        yield Doubt("unsteady", f"Not steady: the speed {change} while measured.")
    if any(each["steps"] for each in part.blocks) and not any(b["steps"] for b in part.warmup):
        text = "There was no warm-up, so the rate includes the first step and any compilation."
        yield Doubt("no_warmup", text)


def _cores(result: Result) -> Iterator[Doubt]:
    def mean(monitor: str, name: str) -> float:
        return sum(measured_means(result.monitors, monitor, name).values())

    allowed = result.machine.get("cpu_affinity", 1)
    others, stolen = mean("contention", "other_processes"), mean("contention", "steal")
    # On a large machine with cores to spare, a little else going on takes nothing from the run.
    crowded = others + mean("cpu", "cores") >= _CROWDED * allowed
    notable = others >= _NOTABLE_CORES and (crowded or others >= _NOTABLE_SHARE * allowed)
    if notable and result.spec.get("local_size", 1) == 1:  # or they are the job's other tasks
        text = f"Other processes used {others:.1f} of the {allowed} core(s) allowed, on average."
        yield Doubt("neighbour", text)
    if stolen >= _NOTABLE_SHARE * max(1.0, mean("cpu", "cores") / 2):
        yield Doubt("steal", f"The hypervisor took {stolen:.2f} cores away, on average.")
    if (held := mean("contention", "throttled")) >= _NOTABLE_SHARE:
        yield Doubt("quota", f"The CPU quota held threads back for {held:.2f} s in each second.")


def _gpus(result: Result) -> Iterator[Doubt]:
    def shares(name: str) -> list[tuple[str, float]]:
        means = measured_means(result.monitors, "gpu", name)
        return [(device, share) for device, share in means.items() if share >= _NOTABLE_SHARE]

    for reason, how in _THROTTLES.items():
        for device, share in shares(f"throttled_{reason}"):
            yield Doubt(f"gpu_{reason}", f"{device} was {how} for {share:.0%} of the time.")
    for device, share in shares("shared"):
        yield Doubt("gpu_shared", f"Another process was on {device} for {share:.0%} of the time.")
    for kind in ("corrected", "uncorrected"):
        for device, channel in channels_of(result.monitors, "gpu", f"ecc_{kind}").items():
            if count := round(channel.get("total", 0)):
                yield Doubt("gpu_ecc", f"{device} had {count:,} {kind} ECC error(s).")


def _straggler(result: Result, blocks: list[Event]) -> Iterator[Doubt]:
    """Some rank is always the slowest. A straggler is far behind in three blocks of four."""
    slowest = result.value("slowest_rank")
    if slowest is None or len(result.ranks) < 2 or len(blocks) < _FEWEST_BLOCKS_TO_STRAGGLE:
        return
    ratios, rank = [], int(slowest)
    for block in blocks:
        waits = block.get("communication", [0.0] * len(block["rank_seconds"]))
        busy = [own - wait for own, wait in zip(block["rank_seconds"], waits, strict=True)]
        ratios.append(busy.pop(rank) / max(statistics.median(busy), 1e-9))
    lower_quartile, median, _ = statistics.quantiles(ratios)
    if lower_quartile >= _STRAGGLING:
        who = f"Rank {rank} on {result.ranks[rank]['host']}"
        yield Doubt(STRAGGLER, f"{who} straggles: its steps take {median:.2f} times the others'.")
