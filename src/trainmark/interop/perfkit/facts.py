"""PerfKit's metadata, sorted into the sections of a Result."""

import re
from typing import Any

from trainmark.core.result import Result
from trainmark.interop.perfkit.names import PRECISIONS
from trainmark.interop.perfkit.samples import Sample


def _keys(section: str, same: str, **renamed: str) -> dict[str, tuple[str, str]]:
    names = {key: key for key in same.split()} | renamed
    return {theirs: (section, ours) for theirs, ours in names.items()}


# Any other key is a label.
_PLACES = (
    _keys(
        "spec",
        """model batch_size forward_only precision device distortions use_local_data use_nccl
        variable_update local_parameter_device data_format distributed image_shape key_value_store
        problem_size num_processes mode range_start range_stop range_step runtime cpus_per_rank
        total_gpus transfer_size memory gpu_memory_clock gpu_graphics_clock""",
        data_name="dataset",
        data_dir="data",
        num_epochs="epochs",
        num_layers="layers",
        num_iterations="iterations",
        num_gpus="devices",
        num_nodes="hosts_count",
    )
    | _keys(
        "machine",
        """cloud zone vm_count gpu_type gpu_autoboost gpu_autoboost_default device_info
        peer_to_peer_gpu_topology""",
        machine_type="instance_type",
        vm_name="hostname",
        nvidia_driver_version="gpu_driver",
    )
    | _keys(
        "software",
        """commit benchmarks_commit_hash benchmark_version perfkitbenchmarker_version
        cnn_benchmarks_branch tensorflow_cpu_pip_package tensorflow_gpu_pip_package""",
        cuda_toolkit_version="cuda",
        trainmark_version="trainmark",
    )
    | _keys("settings", "command_line run_command run_as_root cuda_toolkit_home")
)
_READ_ELSEWHERE = ("trainmark_benchmark", "trainmark_status", "error_message")
_PRECISIONS = {theirs: ours for ours, theirs in PRECISIONS.items()}


def typed(text: str | None) -> Any:
    """Undo `str`, for numbers and truth values."""
    if text is None or not re.fullmatch(r"True|False|-?\d{1,18}(\.\d{1,25})?(e[-+]\d{1,3})?", text):
        return text
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def sort_metadata(sample: Sample, framework: str | None) -> dict[str, Any]:
    """A Result's `spec`, `machine`, `software`, `settings` and `labels`."""
    found: dict[str, Any] = {name: {} for name in ("machine", "software", "settings", "labels")}
    spec = found["spec"] = {"format": "perfkit", "test": sample.test}
    for key, text in sample.shared.items():
        if key == f"{framework}_version":
            found["software"] |= {"framework": framework, "framework_version": text}
        elif key in _PLACES:
            section, name = _PLACES[key]  # a version such as 2.10 stays text
            is_text = section == "software" or name in ("gpu_driver", "hostname", "data")
            found[section][name] = text if is_text else typed(text)
        elif key not in _READ_ELSEWHERE:
            found["labels"][key.removeprefix("label_") if sample.is_ours else key] = text
    # Also where our own runs have them, since they decide which runs are comparable.
    if isinstance(hosts := found["machine"].get("vm_count"), int):
        spec["hosts_count"] = hosts
    if not sample.is_ours and isinstance(cpus := typed(sample.shared.get("num_cpus")), int):
        found["machine"]["usable_cores"] = cpus
    if framework:
        spec["framework"] = framework
    if "precision" in spec:
        spec["precision"] = _PRECISIONS.get(spec["precision"], spec["precision"])
    if "gpu_type" in found["machine"]:
        found["machine"]["gpu"] = {"name": str(found["machine"].pop("gpu_type"))}
    if framework == "mxnet":
        _as_other_frameworks(spec)
    return found


def as_read(result: Result) -> dict[str, Any]:
    """The metadata of a Result that came from PerfKit's file, under PerfKit's keys again."""
    if result.spec.get("format") != "perfkit":
        return {}
    found = {key: getattr(result, section).get(name) for key, (section, name) in _PLACES.items()}
    return found | {"gpu_type": (result.machine.get("gpu") or {}).get("name")}


def _as_other_frameworks(spec: dict[str, Any]) -> None:
    """MXNet's script names a model's depth apart, and counts the batch of all devices together."""
    if spec.get("model") in ("resnet", "vgg") and "layers" in spec:
        spec["model"] += str(spec["layers"])
    batch, devices = spec.get("batch_size"), spec.get("devices")
    if isinstance(batch, int) and isinstance(devices, int) and devices > 1:
        spec["batch_size"] = batch / devices if batch % devices else batch // devices
