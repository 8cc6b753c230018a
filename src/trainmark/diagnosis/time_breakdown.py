"""Where the time of a training run went."""

from collections import defaultdict
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from trainmark.core.events import Event
from trainmark.core.result import Result
from trainmark.results.process import Process

if TYPE_CHECKING:
    from trainmark.timing.meter import Reading

Shares = dict[str, float | None]


class Measured(NamedTuple):
    """What one process measured."""

    reading: "Reading"
    warmup: list[Event]
    blocks: list[Event]
    evaluations: list[Event]


def measured_parts(events: list[Event]) -> list[Measured]:
    by_repeat = defaultdict(list)
    for event in events:
        if event["event"] in ("block", "stop", "evaluation"):
            by_repeat[event["repeat"]].append(event)
    parts = []
    for own in by_repeat.values():
        if reading := Process(own).reading:
            blocks, cut = [each for each in own if each["event"] == "block"], reading.warmup_blocks
            evaluations = [each for each in own if each["event"] == "evaluation"]
            parts.append(Measured(reading, blocks[:cut], blocks[cut:], evaluations))
    return parts


def communicates(result: Result) -> bool:
    spec = result.spec
    if spec["forward_only"] or spec["eval"] or spec["strategy"] == "independent":
        return False
    return spec["devices"] not in (None, 1) or spec["hosts_count"] > 1 or bool(spec["servers"])


def time_shares(result: Result, parts: list[Measured]) -> Shares:
    """Of the timed steps and the pauses for checkpoints between them."""
    if result.benchmark != "train" or "preset" not in result.spec or not parts:
        return {}
    blocks = [block for part in parts for block in part.blocks]
    stepping = sum(block["seconds"] for block in blocks)

    def feeding(key: str) -> float | None:
        known = all(key in block for block in blocks)
        return sum(block[key] for block in blocks) if known else None if result.spec["data"] else 0

    exposed = None if communicates(result) else 0.0
    if all("communication" in block for block in blocks):
        exposed = sum(sum(each["communication"]) / len(each["communication"]) for each in blocks)
    waits = [feeding("input_wait"), feeding("copy"), exposed]
    seconds = {
        "input_wait": waits[0],
        "copy": waits[1],
        "compute": None if None in waits else max(0.0, stepping - sum(filter(None, waits))),
        "exposed_communication": exposed,
        "checkpoints": _saving(result, parts),
    }
    whole = stepping + (seconds["checkpoints"] or 0)
    return {name: None if own is None else own / whole for name, own in seconds.items()}


def loader_cores(parts: list[Measured]) -> float | None:
    """How many the loader threads of one process kept busy."""
    blocks = [block for part in parts for block in part.blocks]
    if not blocks or not all("loader_cpu" in block for block in blocks):
        return None
    return float(sum(b["loader_cpu"] for b in blocks) / sum(b["seconds"] for b in blocks))


def _saving(result: Result, parts: list[Measured]) -> float:
    """Blocks touch, but for the evaluations and the checkpoints between them."""
    if not (result.spec["checkpoint_every"] or result.spec["checkpoint_seconds"]):
        return 0.0
    pauses = 0.0
    for part in parts:
        first, last = part.blocks[0]["time"], part.blocks[-1]["time"]
        pauses += sum(b["time"] - b["seconds"] - a["time"] for a, b in pairwise(part.blocks))
        pauses -= sum(each["seconds"] for each in part.evaluations if first < each["time"] < last)
    stall, saves = result.value("checkpoint_stall_time"), result.value("checkpoints")
    return max(0.0, min(pauses, stall * saves) if stall and saves else pauses)
