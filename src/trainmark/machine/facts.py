"""What a Result records of the machine."""

import platform

import psutil

from trainmark.accelerators.nvml import gpu_facts
from trainmark.core.result import Machine
from trainmark.machine import limits


def machine_facts() -> Machine:
    host = Machine(
        hostname=platform.node(),
        os=platform.platform(),
        cpu_model=limits.cpu_model(),
        cpu_count=psutil.cpu_count(),
        cpu_affinity=len(limits.allowed_cpus()),
        cpu_quota=limits.cpu_quota(),
        usable_cores=limits.usable_cores(),
        memory=psutil.virtual_memory().total,
        memory_limit=limits.memory_limit(),
    )
    return host.merged(gpu_facts())
