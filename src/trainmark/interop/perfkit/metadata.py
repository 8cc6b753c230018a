"""A Result's facts under PerfKit's metadata keys. What is unknown is left out."""

import re
from collections.abc import Callable
from typing import Any

from trainmark.core.result import Result
from trainmark.interop.perfkit.facts import as_read
from trainmark.interop.perfkit.names import FIXED_KEYS, PRECISIONS
from trainmark.spec.command_line import reproducing

Facts = dict[str, Any]

# PerfKit's, and matched as whole words: an L40S is no L4.
_GPU_TYPES = ("k80", "p4", "p100", "v100", "t4", "l4", "a100", "a10", "h100", "h200", "b200")
_UPDATES = {"allreduce": "replicated", "replicated_server": "distributed_replicated"}


def metadata(result: Result) -> Facts:
    facts = _everywhere(result) | _gpus(result)
    if own := _BY_BENCHMARK.get(result.benchmark):
        facts |= own(result)
    facts = {
        k: v for source in (as_read(result), facts) for k, v in source.items() if v is not None
    }
    for key, value in result.labels.items():  # a label never passes for a fact
        taken = key in facts or key in FIXED_KEYS or key.startswith(("trainmark_", "label_"))
        facts[f"label_{key}" if taken else key] = value
    return facts


def _devices(result: Result) -> int | None:
    """On each host."""
    count = result.spec.get("devices")
    return count if isinstance(count, int) else None


def _ranks(result: Result) -> int | None:
    hosts = result.spec.get("hosts_count", 1) - result.spec.get("server_hosts", 0)
    return (devices := _devices(result)) and devices * hosts


def _everywhere(result: Result) -> Facts:
    spec, machine, software = result.spec, result.machine, result.software
    command = "command_line" if result.benchmark == "train" else "run_command"
    return {
        "trainmark_benchmark": result.benchmark,
        "trainmark_version": software.get("trainmark"),
        "commit": software.get("commit"),
        command: reproducing(result),
        "device": spec.get("device"),
        "cloud": machine.get("cloud", "Static" if machine.get("hostname") else None),
        "zone": machine.get("zone"),
        "machine_type": machine.get("instance_type"),
        "vm_name": machine.get("hostname"),
        "vm_count": spec.get("hosts_count"),
    }


def _gpus(result: Result) -> Facts:
    machine = result.machine
    if not (cards := machine.get("gpus")) or result.spec.get("device") == "cpu":
        return {}
    used = machine.get("gpu") or cards[0]
    card: Facts = next((each for each in cards if each.get("uuid") == used.get("uuid")), {})
    words = re.findall(r"[a-z0-9]+", name := str(used.get("name") or "").lower())
    asked = [card.get(f"application_{clock}_clock_mhz") for clock in ("memory", "graphics")]
    if clocks := result.spec.get("gpu_clocks"):
        asked = list(map(int, clocks.split(",")))
    return {
        "gpu_type": next((kind for kind in _GPU_TYPES if kind in words), name or None),
        "num_gpus": _devices(result),
        "gpu_memory_clock": asked[0],
        "gpu_graphics_clock": asked[1],
        "gpu_autoboost": card.get("autoboost"),
        "gpu_autoboost_default": card.get("autoboost_default"),
        "nvidia_driver_version": machine.get("gpu_driver"),
        "cuda_toolkit_version": result.software.get("cuda"),
        "peer_to_peer_gpu_topology": _topology(machine.get("gpu_topology") or []),
    }


def _topology(links: list[list[Facts | None]]) -> str | None:
    peers = [[True if link is None else link["peer_to_peer"] for link in row] for row in links]
    if not peers or any(None in row for row in peers):
        return None
    return ";".join(" ".join("Y" if peer else "N" for peer in row) for row in peers)


def _training(result: Result) -> Facts:
    spec, software = result.spec, result.software
    framework, strategy, size = spec.get("framework"), spec.get("strategy"), spec.get("image_size")
    layers = re.match(r"(?:resnet|vgg|densenet)(\d+)", str(spec.get("model")))
    facts = {
        "model": spec.get("model"),
        "num_layers": int(layers[1]) if layers else spec.get("layers"),
        "batch_size": spec.get("batch_size"),
        "num_epochs": spec.get("epochs"),
        "precision": PRECISIONS.get(spec.get("precision", ""), spec.get("precision")),
        "forward_only": spec.get("forward_only"),
        "data_name": spec.get("dataset"),
        "data_dir": spec.get("data"),
        "distortions": spec.get("distortions"),
        "data_format": {"channels_last": "NHWC", "channels_first": "NCHW"}.get(
            spec.get("layout", "")
        ),
        "image_shape": size and f"{1 if spec.get('dataset') == 'mnist' else 3},{size},{size}",
        f"{framework}_version": software.get("framework_version"),
        "benchmarks_commit_hash": software.get("commit"),
    }
    if framework == "mxnet" and spec.get("batch_size"):  # it counts all devices' together
        facts["batch_size"] = spec["batch_size"] * (_devices(result) or 1)
    if not strategy:  # another program's run
        return facts
    serves = strategy.endswith("server")
    if framework == "mxnet":
        facts["key_value_store"] = "device" if spec["device"] == "gpu" else "local"
    parameters = spec["parameter_device"] if serves else "devices"
    return facts | {
        "variable_update": _UPDATES.get(strategy, strategy),
        "local_parameter_device": "cpu" if parameters == "cpu" else spec["device"],
        "distributed": spec["hosts_count"] > 1,
        "use_local_data": bool(spec["data"]),
        "use_nccl": _uses_nccl(result),
    }


def _uses_nccl(result: Result) -> bool:
    spec = result.spec
    together = (_ranks(result) or 1) > 1 and spec["strategy"] in ("allreduce", "sharded")
    by_hand = spec["hierarchical_copy"] or not re.search(
        "nccl|collective", spec["all_reduce_spec"] or "nccl"
    )
    return bool(
        together and not by_hand and spec["device"] == "gpu" and spec["framework"] != "mxnet"
    )


def _hardware(result: Result) -> Facts:
    return {
        "benchmark_version": result.software.get("trainmark"),  # the kernels are ours
        "num_nodes": result.spec.get("hosts_count"),
        "num_iterations": result.spec.get("iterations"),
    }


def _stencil(result: Result) -> Facts:
    size = result.spec.get("size")
    return _hardware(result) | {
        "num_processes": _ranks(result),
        "problem_size": size and f"{size[0]},{size[0]}",
    }


def _hpcg(result: Result) -> Facts:
    spec = result.spec
    return _hardware(result) | {
        "cpus_per_rank": spec.get("threads"),
        "total_gpus": {"gpu": _ranks(result), "cpu": 0}.get(spec.get("device", "")),
        "runtime": spec.get("runtime"),
        "problem_size": spec.get("size") and ",".join(map(str, spec["size"])),
    }


def _bandwidth(result: Result) -> Facts:
    cards, sizes = result.machine.get("gpus") or [], result.spec.get("size")
    return _hardware(result) | {
        "device_info": {str(index): card["name"] for index, card in enumerate(cards)} or None,
        "mode": ("range" if result.spec.get("largest_size") else "quick") if sizes else None,
        "transfer_size": sizes[0] if sizes else None,  # a range is a run for each size
        "memory": result.spec.get("memory"),
    }


_BY_BENCHMARK: dict[str, Callable[[Result], Facts]] = {
    "train": _training,
    "stencil2d": _stencil,
    "hpcg": _hpcg,
    "bandwidth": _bandwidth,
}
