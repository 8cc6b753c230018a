"""What a Result measured and where, in a line each."""

import shlex
from typing import Any

from trainmark.core.result import Result
from trainmark.frameworks import FRAMEWORKS
from trainmark.report.hardware import HARDWARE, hardware_work

PRECISIONS = {"bf16": "mixed bf16", "fp16": "mixed fp16"}


def is_foreign(result: Result) -> bool:
    """Whether another program did the work, so that any key may be missing from the spec."""
    return "preset" not in result.spec


def subject(result: Result) -> str:
    """For a list of runs."""
    spec = result.spec
    if result.benchmark == "train" and spec.get("model"):
        return str(spec["model"])
    own = spec["command"][0] if "command" in spec else spec.get("name") or spec.get("format")
    return f"({result.benchmark}: {own})" if own else f"({result.benchmark})"


def _foreign_work(result: Result) -> str:
    spec = result.spec
    parts = [
        shlex.join(spec.get("command", [])) or spec.get("name") or result.benchmark,
        spec.get("model"),
        spec.get("batch_size") and f"batch {spec['batch_size']}",
        spec.get("forward_only") and "forward only",
        spec.get("format") and f"read as {spec['format']}",
    ]
    return ", ".join(map(str, filter(None, parts)))


def work(result: Result, whole_sweep: bool = False) -> str:
    spec = result.spec
    if is_foreign(result):
        return _foreign_work(result)
    if result.benchmark == "allreduce":
        tensors = f"{spec['size'][0]:,} bytes" if spec["size"] else f"{spec['model']}'s gradients"
        way = "hierarchical copy" if spec["hierarchical_copy"] else spec["all_reduce_spec"]
        what = "all-reduce" if whole_sweep else f"all-reduce of {tensors}"
        return f"{what}, {way or 'collective'}, {spec['transfer']}"
    if result.benchmark in HARDWARE:
        return hardware_work(result, whole_sweep)
    if spec["data"]:
        data = f"{spec['data']} ({spec['split'] or 'train'}{', cached' if spec['cache'] else ''})"
    else:
        data = f"synthetic {spec['dataset'] or 'data'}"
    if result.benchmark == "input":
        parts = [f"{spec['loader']} loader on {data}", spec["model"] and f"feeding {spec['model']}"]
    else:
        mode = "evaluation" if spec["eval"] else "inference" if spec["forward_only"] else "training"
        parts = [
            f"{spec['model']} {mode} on {data}",
            PRECISIONS.get(spec["precision"], spec["precision"]),
        ]
    workers = (spec.get("devices") if isinstance(spec.get("devices"), int) else 1) * spec.get(
        "hosts_count", 1
    )
    batches = f" × {spec['accumulate']} accumulated" if spec.get("accumulate", 1) > 1 else ""
    batches += f" × {workers} devices" if workers > 1 else ""
    return ", ".join(
        filter(None, [*parts, spec["batch_size"] and f"batch {spec['batch_size']}{batches}"])
    )


def where(result: Result) -> str:
    spec, machine, software = result.spec, result.machine, result.software
    if is_foreign(result):
        return str((machine.get("gpu") or {}).get("name") or machine.get("cpu_model") or "")
    parts = []
    if "framework" in software:
        title = FRAMEWORKS[software["framework"]].title
        style = spec["preset"] + (", compiled" if spec.get("compile") else "")
        parts.append(f"{title} {software['framework_version']} ({style})")
    count, hosts = spec.get("devices") or 1, spec.get("hosts_count", 1)
    if machine.get("gpu"):
        parts.append(f"{machine['gpu']['name']} ({count} of {len(machine['gpus']) or count} GPUs)")
    elif machine:
        threads = spec["threads"] or spec.get("loader_threads")
        details: list[Any] = [
            count != 1 and f"{count} ranks",
            threads and f"{threads} CPU thread{'s' * (threads > 1)}",
        ]
        each = " of " if FRAMEWORKS[spec["framework"]].threads_per_device else " on "
        parts.append(f"{machine['cpu_model']} ({each.join(filter(None, details)) or 'CPU'})")
    extras: list[Any] = [hosts > 1 and f"on each of {hosts} hosts"]
    if spec.get("strategy") and (count != 1 or hosts > 1 or spec["strategy"] != "allreduce"):
        extras += [spec["strategy"], spec["servers"] and f"{spec['servers']} server(s)"]
        extras += [mode for mode in ("asynchronous", "staged") if spec[mode]]
    return ", ".join(filter(None, [" on ".join(parts), *extras]))
