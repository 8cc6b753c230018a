"""Reasons not to trust a rate, for the diagnosis of a run and for a worker that keeps a peak."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from trainmark.timing.meter import Reading

# Below these, a disturbance is not worth a doubt.
NOTABLE_CORES, NOTABLE_SHARE = 0.25, 0.05
_CROWDED = 0.75  # of the allowed cores

# Bits of NVML's reasons. Idling and clocks that the user set are not throttling.
THROTTLE_BITS = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}
_GPU_TEXTS = {
    "power": "{} was throttled by its power cap",
    "thermal": "{} was thermally throttled",
    "hardware": "{} was throttled by a hardware slowdown",
    "shared": "Another process used {}",
}


class Doubt(NamedTuple):
    kind: str
    text: str


def timing_doubts(reading: "Reading", needs_interval: bool, has_warmup: bool) -> Iterator[Doubt]:
    from trainmark.timing.intervals import MIN_BLOCKS  # late: it loads NumPy

    if reading.margin is None and needs_interval:
        text = f"Too few steps for a confidence interval, which needs {MIN_BLOCKS} timed blocks."
        yield Doubt("too_short", text)
    if drift := reading.drift:
        change = f"{'rose' if drift > 0 else 'fell'} by {abs(drift):.0%}"
        yield Doubt("unsteady", f"Not steady: the speed {change} during measurement.")
    if not has_warmup:
        text = "There was no warm-up, so the rate includes the first step and any compilation."
        yield Doubt("no_warmup", text)


def is_crowded(used: float, allowed: int) -> bool:
    return used >= _CROWDED * allowed


def cpu_doubts(
    allowed: int, own: float, others: float, steal: float, throttled: float
) -> Iterator[Doubt]:
    """From mean numbers of cores."""
    # On a large machine with cores to spare, a little else going on takes nothing from the run.
    matters = is_crowded(own + others, allowed) or others >= NOTABLE_SHARE * allowed
    if others >= NOTABLE_CORES and matters:
        text = f"Other processes used {others:.1f} of the {allowed} core(s) allowed, on average."
        yield Doubt("neighbour", text)
    if steal >= NOTABLE_SHARE * max(1.0, own / 2):
        yield Doubt("steal", f"CPU steal time averaged {steal:.2f} cores.")
    if throttled >= NOTABLE_SHARE:
        text = f"The CPU quota throttled threads for {throttled:.2f} s per second."
        yield Doubt("quota", text)


def gpu_doubts(device: str, reason: str, share: float) -> Iterator[Doubt]:
    """`reason` is `shared` or a kind of throttling, which lasted for this share of the time."""
    if share >= NOTABLE_SHARE:
        text = f"{_GPU_TEXTS[reason].format(device)} for {share:.0%} of the time."
        yield Doubt(f"gpu_{reason}", text)
