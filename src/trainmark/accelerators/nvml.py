"""The machine's NVIDIA GPUs, as NVML reports them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pynvml

from trainmark.core.result import GpuInfo, Machine

_LINKS = {0: "internal", 10: "one switch", 20: "several switches", 30: "host bridge", 40: "node"}


def gpu_facts() -> Machine:
    """The GPU keys alone. A field that a card does not report is null."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Machine(gpus=[], gpus_missing_because=str(error))
    try:
        count = pynvml.nvmlDeviceGetCount()
        handles = [
            query_or_none(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)
        ]
        handles = [handle for handle in handles if handle is not None]
        cuda = query_or_none(pynvml.nvmlSystemGetCudaDriverVersion)
        undeclared = {
            "gpu_driver": query_or_none(pynvml.nvmlSystemGetDriverVersion),
            "gpu_driver_cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
            "gpu_topology": [[None if a is b else _link(a, b) for b in handles] for a in handles],
        }
        return Machine(gpus=[_gpu_info(handle) for handle in handles]).merged(undeclared)
    finally:
        pynvml.nvmlShutdown()


def offers_gpu(machine: Mapping[str, Any], environment: Mapping[str, str]) -> bool:
    """Whether a framework here ought to find a GPU. A card with a broken driver counts."""
    hidden = environment.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and (bool(machine["gpus"]) or any(Path("/dev").glob("nvidia[0-9]*")))


def query_or_none(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where NVML has no answer."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def used_share_of_memory(uuid: str) -> float | None:
    """By all processes. None where NVML has no answer."""
    try:
        pynvml.nvmlInit()
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return None
    finally:
        query_or_none(pynvml.nvmlShutdown)
    return float(1 - memory.free / memory.total)


def application_clocks(handle: Any) -> tuple[int, int]:
    """The memory and graphics clocks that the card is asked to compute at, in MHz."""
    read = pynvml.nvmlDeviceGetApplicationsClock
    return read(handle, pynvml.NVML_CLOCK_MEM), read(handle, pynvml.NVML_CLOCK_GRAPHICS)


def _gpu_info(handle: Any) -> GpuInfo:
    memory = query_or_none(pynvml.nvmlDeviceGetMemoryInfo, handle)
    milliwatts = query_or_none(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    clocks = {"sm": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}
    queries = {"": pynvml.nvmlDeviceGetClockInfo, "max_": pynvml.nvmlDeviceGetMaxClockInfo}
    boost = query_or_none(pynvml.nvmlDeviceGetAutoBoostedClocksEnabled, handle)
    memory_mhz, graphics_mhz = query_or_none(application_clocks, handle) or (None, None)
    gpu = GpuInfo(
        name=query_or_none(pynvml.nvmlDeviceGetName, handle),
        uuid=query_or_none(pynvml.nvmlDeviceGetUUID, handle),
        memory=memory and memory.total,
    )
    undeclared = {
        "power_limit_watts": milliwatts and milliwatts / 1000,
        **{
            f"{prefix}{name}_clock_mhz": query_or_none(query, handle, clock)
            for prefix, query in queries.items()
            for name, clock in clocks.items()
        },
        "application_memory_clock_mhz": memory_mhz,
        "application_graphics_clock_mhz": graphics_mhz,
        "autoboost": boost and bool(boost[0]),
        "autoboost_default": boost and bool(boost[1]),
    }
    return gpu.merged(undeclared)


def _link(first: Any, second: Any) -> dict[str, Any]:
    def supports(capability: int) -> bool | None:
        status = query_or_none(pynvml.nvmlDeviceGetP2PStatus, first, second, capability)
        return None if status is None else bool(status == pynvml.NVML_P2P_STATUS_OK)

    ancestor = query_or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, first, second)
    return {
        "path": None if ancestor is None else _LINKS.get(ancestor, "system"),
        "peer_to_peer": supports(pynvml.NVML_P2P_CAPS_INDEX_WRITE),
        "nvlink": supports(pynvml.NVML_P2P_CAPS_INDEX_NVLINK),
    }
