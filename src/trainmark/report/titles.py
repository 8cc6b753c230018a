"""What a Result measured and where, in a line each."""

import shlex

from trainmark.core.result import Options, Result
from trainmark.frameworks import FRAMEWORKS
from trainmark.report.text import number, plural

HARDWARE_BENCHMARKS = ("bandwidth", "matmul", "stencil2d", "hpcg")

_PRECISIONS: dict[object, str] = {"bf16": "mixed bf16", "fp16": "mixed fp16"}
_PRECISIONS["fp8"] = "fp8 with mixed bf16"
_OPTIMIZERS: dict[object, str] = {
    "momentum": "SGD with momentum",
    "sgd": "plain SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSProp",
    "lars": "LARS",
}


def is_foreign(result: Result) -> bool:
    """Whether another program did the work, so that the spec holds only what its output said."""
    return "preset" not in result.spec


def sizes(spec: Options) -> list[int]:
    """--size. The store checks the types of only those options that Options declares."""
    found = spec.get("size")
    return [each for each in found if isinstance(each, int)] if isinstance(found, list) else []


def _count(spec: Options, key: str) -> int:
    """0 if the option was left open, or is not a number."""
    return value if isinstance(value := spec.get(key), int) else 0


def device_count(spec: Options) -> int:
    """On all hosts."""
    return (_count(spec, "devices") or 1) * (spec.hosts_count or 1)


def device_name(result: Result) -> str | None:
    gpu = result.machine.gpu
    return (gpu.name if gpu else None) or result.machine.cpu_model


def _join(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def optimizer_name(result: Result) -> str | None:
    """None unless trainmark trained the model."""
    spec = result.spec
    trains = result.benchmark == "train" and not (spec.get("forward_only") or spec.get("eval"))
    name = spec.get("optimizer") if trains and not is_foreign(result) else None
    return _OPTIMIZERS.get(str(name), str(name)) if name else None


def _model_title(result: Result, *more: object) -> str:
    """With all that makes it another model than the one of that name."""
    spec, trained = result.spec, result.value("trainable_parameters")
    layers, rank = _count(spec, "layers"), _count(spec, "lora")
    details = _join(
        result.model.architecture,
        layers and f"cut to {plural(layers, 'layer')}",
        rank and f"LoRA rank {rank}" + (f" with {number(trained)} parameters" if trained else ""),
        *more,
    )
    return f"{spec.model} ({details})" if details else str(spec.model)


def _splitting(spec: Options) -> list[object]:
    ranks, level = _count(spec, "tensor_parallel"), spec.get("activation_checkpointing", "none")
    return [ranks > 1 and f"tensor parallel {ranks}", level != "none" and f"{level} recomputation"]


def subject(result: Result) -> str:
    """For a list of runs."""
    spec = result.spec
    if result.benchmark == "train" and spec.model:
        length = _count(spec, "sequence_length")
        more = [length and f"length {length:,}", *_splitting(spec)]
        return spec.model if is_foreign(result) else _model_title(result, *more)
    name = spec.command[0] if spec.command else spec.name or spec.format
    return f"({result.benchmark}: {name})" if name else f"({result.benchmark})"


def work(result: Result, whole_sweep: bool = False) -> str:
    spec = result.spec
    if is_foreign(result):
        return _join(
            shlex.join(spec.command) or spec.name or result.benchmark,
            spec.model,
            spec.batch_size and f"batch {spec.batch_size}",
            spec.get("forward_only") and "forward only",
            spec.format and f"read as {spec.format}",
        )
    if result.benchmark == "allreduce":
        tensors = f"{size[0]:,} bytes" if (size := sizes(spec)) else f"{spec.model}'s gradients"
        way = "hierarchical copy" if spec.get("hierarchical_copy") else spec.get("all_reduce_spec")
        what = "all-reduce" if whole_sweep else f"all-reduce of {tensors}"
        return _join(what, way or "collective", spec.get("transfer"))
    if result.benchmark in HARDWARE_BENCHMARKS:
        return _hardware_work(result, whole_sweep)
    if spec.get("data"):
        split = _join(spec.get("split") or "train", spec.get("cache") and "cached")
        data = f"{spec['data']} ({split})"
    else:
        data = f"synthetic {spec.get('dataset') or 'data'}"
    if result.benchmark == "input":
        what = _join(
            f"{spec.get('loader')} loader on {data}", spec.model and f"feeding {spec.model}"
        )
    else:
        mode = "inference" if spec.get("forward_only") else "training"
        mode = "evaluation" if spec.get("eval") else mode
        length = _count(spec, "sequence_length")
        what = _join(
            f"{_model_title(result)} {mode} on {data}",
            _PRECISIONS.get(spec.precision, spec.precision),
            length and optimizer_name(result),
            length and f"sequence length {length:,}",
        )
    batch = f"batch {spec.batch_size}"
    if (accumulate := _count(spec, "accumulate")) > 1:
        batch += f" × {accumulate} accumulated"
    devices, ranks = device_count(spec), _count(spec, "tensor_parallel")
    if devices > 1 and ranks <= 1:
        batch += f" × {devices} devices"
    elif devices > ranks > 1:
        batch += f" × {devices // ranks} groups of {ranks} devices"
    elif devices > 1:
        batch += f" shared by {devices} devices"
    return _join(what, spec.batch_size and batch)


def _hardware_work(result: Result, whole_sweep: bool) -> str:
    spec = result.spec
    size = 0 if whole_sweep else next(iter(sizes(spec)), 0)
    if result.benchmark == "bandwidth":
        kind = spec.get("memory") and f"host to device, {spec['memory']}"
        kind = "STREAM triad" if spec.device == "cpu" else kind
        return _join("bandwidth", kind, size and f"{size:,} bytes")
    if result.benchmark == "hpcg":
        grid = "×".join(map(str, sizes(spec)))
        return _join("HPCG", grid and f"{grid} per rank")
    if result.benchmark == "matmul":
        return _join("matrix multiplication", spec.precision, size and f"{size}×{size}")
    sweeps = f"{_count(spec, 'sweeps'):,} sweeps per pass"
    return _join("Stencil2D", spec.precision, size and f"{size}×{size} per rank", sweeps)


def where(result: Result) -> str:
    spec, software = result.spec, result.software
    if is_foreign(result):
        return device_name(result) or ""
    parts = []
    if name := software.framework:
        title = FRAMEWORKS[name].title if name in FRAMEWORKS else name
        style = _join(spec["preset"], spec.get("compile") and "compiled")
        parts.append(f"{title} {software.framework_version} ({style})")
    if result.machine:
        parts.append(_devices_text(result))
    is_distributed, hosts = (spec.devices or 1) != 1, spec.hosts_count or 1
    extras: list[object] = [hosts > 1 and f"on each of {hosts} hosts"]
    if (strategy := spec.get("strategy")) and (
        is_distributed or hosts > 1 or strategy != "allreduce"
    ):
        extras += [strategy, spec.get("servers") and f"{spec['servers']} server(s)"]
        extras += [mode for mode in ("asynchronous", "staged") if spec.get(mode)]
    return _join(" on ".join(parts), *extras, *_splitting(spec))


def _devices_text(result: Result) -> str:
    spec, machine, count = result.spec, result.machine, result.spec.devices or 1
    if machine.gpu:
        return f"{machine.gpu.name} ({count} of {len(machine.gpus) or count} GPUs)"
    details = [f"{count} ranks"] if count != 1 else []
    if threads := _count(spec, "threads") or _count(spec, "loader_threads"):
        details.append(plural(threads, "CPU thread"))
    framework = FRAMEWORKS.get(spec.framework or "")
    joint = " of " if framework and framework.threads_per_device else " on "
    return f"{machine.cpu_model} ({joint.join(details) or 'CPU'})"
