"""The GPU that a CUDA program uses, asked of the driver. Its index means nothing to NVML."""

import ctypes
import uuid
from typing import NamedTuple

_COMPUTE_CAPABILITY_MAJOR = 75


class Gpu(NamedTuple):
    name: str
    uuid: str
    memory: int
    compute_capability: int  # the major number; bf16 and TF32 came with 8


def cuda_device(index: int = 0) -> Gpu:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if code := getattr(driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {code}.")

    device, major, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetUuid", identity, device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    call("cuDeviceGetAttribute", ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    return Gpu(
        name.value.decode(), f"GPU-{uuid.UUID(bytes=identity.raw)}", memory.value, major.value
    )
