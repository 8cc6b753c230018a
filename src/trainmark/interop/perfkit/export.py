"""Results as PerfKit Benchmarker's samples, in JSON lines and in CSV."""

import getpass
import json
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import IO, Any

from trainmark.core.errors import UsageError
from trainmark.core.result import GpuInfo, Metric, Options, Result
from trainmark.interop.perfkit import names
from trainmark.interop.tables import write_table
from trainmark.spec.command_line import reproducing
from trainmark.store.decoding import checked

Metadata = dict[str, Any]

# PerfKit's, and matched as whole words: an L40S is no L4.
_GPU_TYPES = ("k80", "p4", "p100", "v100", "t4", "l4", "a100", "a10", "h100", "h200", "b200")
_UPDATES = {"allreduce": "replicated", "replicated_server": "distributed_replicated"}

_THEIRS = {(name.benchmark, name.ours): name for name in names.NAMES}
_IMAGE_UNITS = {"tensorflow": "images/sec", "mxnet": "samples/sec"}
_DETAILS = ("unit", "better", "low", "high", "interval")


def _metadata(result: Result) -> Metadata:
    facts = _common_metadata(result) | _gpus(result)
    if own := _BY_BENCHMARK.get(result.benchmark):
        facts |= own(result)
    facts = {
        k: v
        for source in (_imported_metadata(result), facts)
        for k, v in source.items()
        if v is not None
    }
    for key, value in result.labels.items():  # a label never passes for a fact
        taken = key in facts or key in names.FIXED_KEYS or key.startswith(("trainmark_", "label_"))
        facts[f"label_{key}" if taken else key] = value
    return facts


def _devices(result: Result) -> int | None:
    """On each host."""
    count = result.spec.devices
    return count if isinstance(count, int) else None


def _ranks(result: Result) -> int | None:
    hosts = (result.spec.hosts_count or 1) - (result.spec.get("server_hosts") or 0)
    return (devices := _devices(result)) and devices * hosts


def _common_metadata(result: Result) -> Metadata:
    spec, machine, software = result.spec, result.machine, result.software
    command = "command_line" if result.benchmark == "train" else "run_command"
    return {
        "trainmark_benchmark": result.benchmark,
        "trainmark_version": software.trainmark,
        "commit": software.commit,
        command: reproducing(result),
        "device": spec.device,
        "cloud": machine.get("cloud", "Static" if machine.hostname else None),
        "zone": machine.get("zone"),
        "machine_type": machine.instance_type,
        "vm_name": machine.hostname,
        "vm_count": spec.hosts_count,
    }


def _gpus(result: Result) -> Metadata:
    machine = result.machine
    if not (cards := machine.gpus) or result.spec.device == "cpu":
        return {}
    used = machine.gpu or cards[0]
    card = next((each for each in cards if each.uuid == used.uuid), GpuInfo())
    words = re.findall(r"[a-z0-9]+", name := str(used.name or "").lower())
    memory_clock, graphics_clock = [
        card.get(f"application_{clock}_clock_mhz") for clock in ("memory", "graphics")
    ]
    if clocks := result.spec.get("gpu_clocks"):
        memory_clock, graphics_clock = map(int, clocks.split(","))
    return {
        "gpu_type": next((kind for kind in _GPU_TYPES if kind in words), name or None),
        "num_gpus": _devices(result),
        "gpu_memory_clock": memory_clock,
        "gpu_graphics_clock": graphics_clock,
        "gpu_autoboost": card.get("autoboost"),
        "gpu_autoboost_default": card.get("autoboost_default"),
        "nvidia_driver_version": machine.get("gpu_driver"),
        "cuda_toolkit_version": result.software.get("cuda"),
        "peer_to_peer_gpu_topology": _topology(machine.get("gpu_topology") or []),
    }


def _topology(links: list[list[Metadata | None]]) -> str | None:
    peers = [[True if link is None else link.get("peer_to_peer") for link in row] for row in links]
    if not peers or any(None in row for row in peers):
        return None
    return ";".join(" ".join("Y" if peer else "N" for peer in row) for row in peers)


def _training(result: Result) -> Metadata:
    spec, software = result.spec, result.software
    framework, strategy, size = spec.framework, spec.get("strategy"), spec.get("image_size")
    layers = re.match(r"(?:resnet|vgg|densenet)(\d+)", str(spec.model))
    facts = {
        "model": spec.model,
        "num_layers": int(layers[1]) if layers else spec.get("layers"),
        "batch_size": spec.batch_size,
        "num_epochs": spec.get("epochs"),
        "precision": names.PRECISIONS.get(str(spec.precision), spec.precision),
        "forward_only": spec.get("forward_only"),
        "data_name": spec.get("dataset"),
        "data_dir": spec.get("data"),
        "distortions": spec.get("distortions"),
        "data_format": {"channels_last": "NHWC", "channels_first": "NCHW"}.get(
            spec.get("layout", "")
        ),
        "image_shape": size and f"{1 if spec.get('dataset') == 'mnist' else 3},{size},{size}",
        f"{framework}_version": software.framework_version,
        "benchmarks_commit_hash": software.commit,
    }
    if framework == "mxnet" and spec.batch_size:  # it counts all devices' all_reduces
        facts["batch_size"] = spec.batch_size * (_devices(result) or 1)
    if not strategy:  # another program's run
        return facts
    has_servers = strategy.endswith("server")
    if framework == "mxnet":
        facts["key_value_store"] = "device" if spec.device == "gpu" else "local"
    parameters = spec.get("parameter_device") if has_servers else "devices"
    return facts | {
        "variable_update": _UPDATES.get(strategy, strategy),
        "local_parameter_device": "cpu" if parameters == "cpu" else spec.device,
        "distributed": (spec.hosts_count or 1) > 1,
        "use_local_data": bool(spec.get("data")),
        "use_nccl": _uses_nccl(result),
    }


def _uses_nccl(result: Result) -> bool:
    spec = result.spec
    all_reduces = (_ranks(result) or 1) > 1 and spec.get("strategy") in (
        "allreduce",
        "sharded",
        "hybrid_sharded",
    )
    has_own_reduction = spec.get("hierarchical_copy") or not re.search(
        "nccl|collective", spec.get("all_reduce_spec") or "nccl"
    )
    return bool(
        all_reduces and not has_own_reduction and spec.device == "gpu" and spec.framework != "mxnet"
    )


def _hardware(result: Result) -> Metadata:
    return {
        "benchmark_version": result.software.trainmark,  # the kernels are ours
        "num_nodes": result.spec.hosts_count,
        "num_iterations": result.spec.get("iterations"),
    }


def _stencil(result: Result) -> Metadata:
    size = result.spec.get("size")
    return _hardware(result) | {
        "num_processes": _ranks(result),
        "problem_size": size and f"{size[0]},{size[0]}",
    }


def _hpcg(result: Result) -> Metadata:
    spec = result.spec
    return _hardware(result) | {
        "cpus_per_rank": spec.get("threads"),
        "total_gpus": {"gpu": _ranks(result), "cpu": 0}.get(spec.device or ""),
        "runtime": spec.get("runtime"),
        "problem_size": spec.get("size") and ",".join(map(str, spec["size"])),
    }


def _bandwidth(result: Result) -> Metadata:
    cards, sizes = result.machine.gpus, result.spec.get("size")
    return _hardware(result) | {
        "device_info": {str(index): card.name for index, card in enumerate(cards)} or None,
        "mode": ("range" if result.spec.get("largest_size") else "quick") if sizes else None,
        "transfer_size": sizes[0] if sizes else None,  # a range is a run for each size
        "memory": result.spec.get("memory"),
    }


_BY_BENCHMARK: dict[str, Callable[[Result], Metadata]] = {
    "train": _training,
    "stencil2d": _stencil,
    "hpcg": _hpcg,
    "bandwidth": _bandwidth,
}


def _imported_metadata(result: Result) -> Metadata:
    """Of a Result that came from PerfKit's file, under PerfKit's keys again."""
    if result.spec.format != "perfkit":
        return {}
    places = names.METADATA_KEYS.items()
    found = {key: getattr(result, section).get(name) for key, (section, name) in places}
    return found | {"gpu_type": result.machine.gpu.name if result.machine.gpu else None}


# The store checks only the keys that a Result declares, and the export computes with these too.
@dataclass
class _UsedOptions:
    server_hosts: int | None = None
    strategy: str | None = None
    all_reduce_spec: str | None = None
    layout: str | None = None
    gpu_clocks: str | None = None
    size: list[Any] | None = None


@dataclass
class _UsedMachineFacts:
    gpu_topology: list[list[dict[str, Any] | None]] | None = None


def write_lines(out: IO[str], results: Sequence[Result]) -> None:
    for result in results:
        shared, samples = _samples(result)
        labels = _labels(shared)
        for sample, own in samples:
            ordered = (text for _, text in sorted((labels | _labels(own)).items()))
            out.write(json.dumps(sample | {"labels": ",".join(ordered)}) + "\n")


def write_csv(out: IO[str], results: Sequence[Result]) -> None:
    def rows() -> Iterator[Metadata]:
        for shared, samples in map(_samples, results):
            yield from (shared | own | sample for sample, own in samples)

    write_table(out, rows, names.FIXED_KEYS)


def _labels(facts: Metadata) -> dict[str, str]:
    """The form has no escapes, so look-alikes stand in for what would end a key or a value."""
    pairs = {key: f"{key.replace(':', ';')}:{value}" for key, value in facts.items()}
    return {key: f"|{pair.replace('|', '¦')}|" for key, pair in pairs.items()}


def _samples(result: Result) -> tuple[Metadata, list[tuple[Metadata, Metadata]]]:
    """The run's metadata, and each sample with the metadata that is its alone."""
    try:
        checked(_UsedOptions, result.spec)
        checked(_UsedMachineFacts, result.machine)
        return _metadata(result), list(_own_samples(result))
    except (ValueError, OverflowError) as error:
        raise UsageError(f"Run {result.id} is damaged: {error}") from None


def _own_samples(result: Result) -> Iterator[tuple[Metadata, Metadata]]:
    run = {
        "timestamp": datetime.fromisoformat(result.started.replace("Z", "+00:00")).timestamp(),
        "test": _test(result),
        "product_name": names.PRODUCT,
        "official": False,
        "owner": getpass.getuser(),
        "run_uri": result.id,
    }
    for metric, value, unit, own in _figures(result):
        sample_uri = uuid.uuid5(uuid.NAMESPACE_OID, ascii((result.id, metric)))
        figure = {"metric": metric, "value": float(value), "unit": unit}
        yield figure | run | {"sample_uri": str(sample_uri)}, own


def _test(result: Result) -> str:
    if "test" in result.spec:  # it was read from PerfKit's file
        return str(result.spec["test"])
    if result.benchmark == "train":
        return names.FRAMEWORK_TESTS.get(result.spec.framework or "", "train")
    if result.benchmark == "bandwidth" and result.spec.device == "cpu":
        return "bandwidth"
    return names.TESTS.get(result.benchmark, result.benchmark)


def _figures(result: Result) -> Iterator[tuple[str, float, str, Metadata]]:
    if result.status != "ok":  # a sample has no status, so its figures would pass for good ones
        why = {"trainmark_status": result.status, "error_message": result.error or ""}
        yield names.RUN_FAILED, 1, names.RUN_FAILED, why
        return
    for name, metric in result.metrics.items():
        if metric.value is not None:
            own = {key: getattr(metric, key) for key in _DETAILS} | {"metric": name}
            theirs, value, unit = _translated(result, name, metric, metric.value)
            if repr(float(value)) != repr(metric.value):  # safe from rounding, and still whole
                own["value"] = metric.value
            yield (
                theirs,
                value,
                unit,
                {f"trainmark_{k}": v for k, v in own.items() if v is not None},
            )


def _translated(result: Result, name: str, metric: Metric, value: float) -> tuple[str, float, str]:
    if result.benchmark == "stencil2d" and f"{name}_median" in result.metrics:
        return name, value, metric.unit  # a log's figure is the median, but ours is not
    plain = name.removesuffix("_median") if result.benchmark == "stencil2d" else name
    if known := _THEIRS.get((result.benchmark, plain)):
        ours, size = names.UNITS[known.unit]
        return known.theirs, value / size if metric.unit == ours else value, known.unit
    if (result.benchmark, name) != ("train", "throughput"):
        return name, value, metric.unit
    unit = metric.unit + "ec"
    if unit in ("images/sec", "samples/sec", "examples/sec"):
        unit = _IMAGE_UNITS.get(result.spec.framework or "", unit)
    return _training_metric(result.spec), value, unit


def _training_metric(spec: Options) -> str:
    """PerfKit calls them all `Training synthetic data`."""
    mode = "Inference" if spec.get("forward_only") else "Training"
    if spec.get("eval"):
        mode = "Evaluation"
    data = "unknown" if "data" not in spec else "real" if spec["data"] else "synthetic"
    return f"{mode} {data} data"
