"""From a Spec's timing options to the loop's Plan."""

import dataclasses
from typing import TypeVar

from trainmark.spec.base import Spec
from trainmark.timing.stopping import LoopOptions

S = TypeVar("S", bound=Spec)

MAX_TIME = 30.0
MIN_TIME = {"cpu": 3.0, "gpu": 10.0}  # a GPU slows as it heats


def with_time_limits(spec: S) -> S:
    """Fill in the default limits, which apply only where the length is open."""
    if spec.steps is not None:
        return spec
    max_time = spec.max_time or max(MAX_TIME, spec.min_time or 0)
    min_time = min(MIN_TIME[spec.device], max_time) if spec.min_time is None else spec.min_time
    return dataclasses.replace(spec, min_time=min_time, max_time=max_time)


def loop_options(spec: Spec, compile_steps: int = 1, total_steps: int | None = None) -> LoopOptions:
    costly = spec.device == "gpu" or getattr(spec, "needs_team", False)
    # Asynchronous workers drift apart only within a block, so theirs are long.
    seconds = (
        2.0
        if getattr(spec, "asynchronous", False)
        else 0.25
        if costly
        else LoopOptions.block_seconds
    )
    return LoopOptions(
        steps=spec.steps,
        total_steps=total_steps,
        warmup=spec.warmup,
        min_time=spec.min_time or 0.0,
        max_time=spec.max_time,
        compile_steps=compile_steps,
        block_seconds=seconds,
        costly_ends=costly,
    )
