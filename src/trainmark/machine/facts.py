"""What a Result records of the machine."""

import platform
import re
from pathlib import Path
from typing import Any

import psutil

from trainmark.machine import limits
from trainmark.machine.nvml import gpu_facts


def machine_facts() -> dict[str, Any]:
    return {
        "hostname": platform.node(),
        "os": platform.platform(),
        "cpu_model": _cpu_model(),
        "cpu_count": psutil.cpu_count(),
        "cpu_affinity": len(limits.allowed_cpus()),
        "cpu_quota": limits.cpu_quota(),
        "usable_cores": limits.usable_cores(),
        "memory": psutil.virtual_memory().total,
        "memory_limit": limits.memory_limit(),
        **gpu_facts(),
    }


def _cpu_model() -> str:
    text = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    fields = dict(re.findall(r"^(model name|CPU implementer|CPU part)\s*: (.+)$", text, re.M))
    if "CPU part" in fields:  # Arm names no model
        return f"Arm {fields['CPU implementer']} part {fields['CPU part']}"
    return fields.get("model name") or platform.processor()
