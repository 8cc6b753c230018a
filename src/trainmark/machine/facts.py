"""What a Result records of the machine, and of trainmark itself."""

import functools
import importlib.metadata
import platform
import re
import subprocess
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


@functools.cache
def trainmark_facts() -> dict[str, str | None]:
    version = importlib.metadata.version("trainmark")
    built_from = re.search(r"\+g([0-9a-f]+)", version)
    return {"trainmark": version, "commit": _checkout_commit() or (built_from and built_from[1])}


def _checkout_commit() -> str | None:
    """An editable install keeps the version that it was installed with, so ask git."""
    package = Path(__file__).parents[1]
    if package.parent.name != "src" or not (package.parents[1] / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=package, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return None


def _cpu_model() -> str:
    text = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    fields = dict(re.findall(r"^(model name|CPU implementer|CPU part)\s*: (.+)$", text, re.M))
    if "CPU part" in fields:  # Arm names no model
        return f"Arm {fields['CPU implementer']} part {fields['CPU part']}"
    return fields.get("model name") or platform.processor()
