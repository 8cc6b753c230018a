"""What `tune` tries next, and how it judges what it has tried."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from trainmark.core.events import Event
from trainmark.core.result import Result
from trainmark.diagnosis.advice import cores_of_a_process, loads_image_files
from trainmark.frameworks import FRAMEWORKS
from trainmark.spec.train import BATCH_SIZES, TrainSpec
from trainmark.timing.intervals import t_95
from trainmark.timing.meter import COMPILE, WARMUP

LEAST_GAIN = 1.03  # less is not worth a flag
CLEAR_GAIN = 1.15  # less may be one process's luck, so both sides run again
_HOPELESS = 0.8
_FEWEST_BLOCKS = 4
_MOST_MEMORY = 0.8


def _precisions(best: Result) -> list[Any]:
    """Narrower ones. Most CPUs only emulate fp16, a hundred times more slowly."""
    spec = best.spec
    offered = FRAMEWORKS[spec["framework"]].precisions[spec["device"]]
    narrower = offered[offered.index(spec["precision"]) + 1 :]
    return [each for each in narrower if spec["device"] == "gpu" or each != "fp16"]


def _batch_sizes(best: Result) -> list[Any]:
    batch, machine = best.spec["batch_size"], best.machine
    # A GPU that is full refuses at once, but a full host swaps or kills other programs.
    room = _MOST_MEMORY * min(filter(None, (machine["memory"], machine["memory_limit"])))
    fits = best.spec["device"] == "gpu" or 2 * (best.value("peak_memory") or 0) < room
    return _doubled_and_halved(batch, int(BATCH_SIZES.at_most or 0) if fits else batch)


def _layouts(best: Result) -> list[Any]:
    has_choice = best.spec["framework"] == "torch" and best.spec["image_size"]
    return ["channels_last", "channels_first"] if has_choice else []


def _threads(best: Result) -> list[Any]:
    on_cpu = best.spec["device"] == "cpu"
    return _doubled_and_halved(best.spec["threads"], cores_of_a_process(best)) if on_cpu else []


def _loader_threads(best: Result) -> list[Any]:
    if not loads_image_files(best):
        return []
    return _doubled_and_halved(best.spec["loader_threads"], 2 * cores_of_a_process(best))


def _compilation(best: Result) -> list[Any]:
    """JAX is never faster without, and MXNet has no choice."""
    return [True, False] if best.spec["framework"] in ("torch", "tensorflow") else []


def _doubled_and_halved(value: int, most: int) -> list[int]:
    return [min(2 * value, max(value, most)), max(1, value // 2)]


# In the order of the search. Compiling comes last, since it makes every later trial slow.
SETTINGS: dict[str, Callable[[Result], list[Any]]] = {
    "precision": _precisions,
    "batch_size": _batch_sizes,
    "threads": _threads,
    "loader_threads": _loader_threads,
    "layout": _layouts,
    "compile": _compilation,
}


def free_settings(asked: TrainSpec) -> list[str]:
    """Those that the user left open."""
    names_threads = asked.env.keys() & FRAMEWORKS[asked.framework].thread_variables
    free = [name for name in SETTINGS if getattr(asked, name) in (None, "auto")]
    return [name for name in free if not (name == "threads" and names_threads)]


def alternatives(setting: str, best: Result) -> list[Any]:
    return [value for value in SETTINGS[setting](best) if value != best.spec[setting]]


def hopeless_rate(blocks: Sequence[Event], to_beat: float, least_seconds: float) -> float | None:
    """A trial's recent rate, once that is plainly behind. Its slow start is left out."""
    timed = [block for block in blocks if block["phase"] not in (COMPILE, WARMUP)]
    if len(timed) < _FEWEST_BLOCKS or sum(block["seconds"] for block in timed) < least_seconds:
        return None
    recent = timed[len(timed) // 2 :]
    rate: float = sum(block["work"] for block in recent) / sum(block["seconds"] for block in recent)
    return rate if rate < _HOPELESS * to_beat else None


def speedup(start: Sequence[float], winner: Sequence[float]) -> dict[str, float | None]:
    """From as many processes a side: the ratio of their rates, and Student's 95% interval."""
    logs = [[math.log(rate) for rate in side] for side in (start, winner)]
    ratio = math.exp(statistics.fmean(logs[1]) - statistics.fmean(logs[0]))
    if len(start) < 2:
        return {"value": ratio, "low": None, "high": None}
    error = math.sqrt(sum(map(statistics.variance, logs)) / len(start))
    factor = math.exp(t_95(2 * len(start) - 2) * error)
    return {"value": ratio, "low": ratio / factor, "high": ratio * factor}
