"""Where the time of a training run went."""

import statistics
from itertools import pairwise

from trainmark.core.events import Evaluation
from trainmark.core.result import Result
from trainmark.results.process import Process, total_if_known


def communicates(result: Result) -> bool:
    spec = result.spec
    if spec["forward_only"] or spec["eval"] or spec["strategy"] == "independent":
        return False
    return spec.devices not in (None, 1) or spec.hosts_count != 1 or bool(spec["servers"])


def time_shares(result: Result, processes: list[Process]) -> dict[str, float | None]:
    """Of the timed steps and the pauses for checkpoints between them."""
    if result.benchmark != "train" or "preset" not in result.spec or not processes:
        return {}
    blocks = [block for process in processes for block in process.measured]
    stepping = sum(block.seconds for block in blocks)
    input_wait = total_if_known(block.input_wait for block in blocks)
    copy = total_if_known(block.copy for block in blocks)
    if not result.spec["data"]:  # synthetic data stays on the device
        input_wait, copy = input_wait or 0, copy or 0
    waits = (statistics.fmean(b.communication) if b.communication else None for b in blocks)
    if (exposed := total_if_known(waits)) is None and not communicates(result):
        exposed = 0.0
    waiting, saving = total_if_known([input_wait, copy, exposed]), _saving(result, processes)
    seconds = {
        "input_wait": input_wait,
        "copy": copy,
        "compute": None if waiting is None else max(0.0, stepping - waiting),
        "exposed_communication": exposed,
        "checkpoints": saving,
    }
    whole = stepping + saving
    return {name: None if own is None else own / whole for name, own in seconds.items()}


def loader_cores(processes: list[Process]) -> float | None:
    """How many the loader threads of one process kept busy."""
    blocks = [block for process in processes for block in process.measured]
    used = total_if_known(block.loader_cpu for block in blocks)
    return used / sum(block.seconds for block in blocks) if blocks and used is not None else None


def _saving(result: Result, processes: list[Process]) -> float:
    """Blocks touch, but for the evaluations and the checkpoints between them."""
    if not (result.spec["checkpoint_every"] or result.spec["checkpoint_seconds"]):
        return 0.0
    gaps = 0.0
    for process in processes:
        first, last = process.measured[0].time, process.measured[-1].time
        gaps += sum(b.time - b.seconds - a.time for a, b in pairwise(process.measured))
        gaps -= sum(each.seconds for each in process.all(Evaluation) if first < each.time < last)
    stall, saves = result.value("checkpoint_stall_time"), result.value("checkpoints")
    return max(0.0, min(gaps, stall * saves) if stall and saves else gaps)
