"""A run's `only:`, and whether its target meets it."""

import json
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from trainmark.agent.placement import visible_gpus
from trainmark.core.errors import unknown_name
from trainmark.core.events import Listener, Progress
from trainmark.core.yaml_document import Value
from trainmark.frameworks import FRAMEWORKS
from trainmark.gates.files import read_range
from trainmark.gates.model import in_range
from trainmark.launchers.multi_host import listeners_by_host, run_in_parallel
from trainmark.runner.cloud import provisioned
from trainmark.runner.target_probe import probe_target, probed_options
from trainmark.spec.base import Spec

Found = dict[str, Any]  # by a survey

CONDITIONS_SCHEMA: dict[str, dict[str, Any]] = {
    "device": {"enum": ["cpu", "gpu"], "description": "The kind of target."},
    "framework": {"enum": list(FRAMEWORKS), "description": "The framework that it measures."},
    "framework_version": {"type": "string", "description": 'A range, such as ">=2.0,<2.13".'},
    "installed": {"type": "boolean", "description": "Skip where the framework is missing."},
    "enough_devices": {"type": "boolean", "description": "Skip where `devices` are too few."},
}


@dataclass(frozen=True)
class Conditions:
    device: str | None = None
    framework: str | None = None
    framework_version: SpecifierSet | None = None
    installed: bool = False
    enough_devices: bool = False

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value}
        return ", ".join(key if v is True else f"{key} {v}" for key, v in given.items())


def read_conditions(value: Value | None) -> Conditions:
    found: dict[str, Any] = {}
    for key, item in (value.mapping(CONDITIONS_SCHEMA) if value else {}).items():
        if choices := CONDITIONS_SCHEMA[key].get("enum"):
            if (choice := item.text().lower()) not in choices:
                raise item.error(unknown_name(key, item.text(), choices))
            found[key] = choice
        else:
            is_range = key == "framework_version"
            found[key] = read_range(item.text(), item) if is_range else item.boolean()
    return Conditions(**found)


class Admission(NamedTuple):
    hosts: tuple[str, ...] | None  # None skips the run; any that are named replace its own
    reasons: list[str]


class TargetProbe:
    """Looks at each target once. What it cannot find out skips nothing: the run will say why."""

    def __init__(self) -> None:
        self._seen: dict[str, Found] = {}

    def admit(self, spec: Spec, only: Conditions, show: Listener) -> Admission:
        if not str(only):
            return Admission((), [])
        framework = only.framework if spec.benchmark == "watch" else spec.framework
        if only.framework not in (None, framework):
            return Admission(None, [f"It is for {only.framework}, not {framework}."])
        with provisioned(spec, show) as (plan, _):
            options = probed_options(spec, plan) | {"framework": framework, "device": "auto"}
            stop, show_for = threading.Event(), listeners_by_host(show)
            looks = [
                partial(self._look, options | {"host": [host]}, show_for(host), stop)
                for host in plan.hosts
            ]
            seen = run_in_parallel(looks or [partial(self._look, options, show, stop)], stop)
        unmet = [_unmet(spec, framework, only, found) for found in seen]
        if not plan.hosts:
            return Admission(None, [unmet[0]]) if unmet[0] else Admission((), [])
        by_host = dict(zip(plan.hosts, unmet, strict=True))
        reasons = [f"{host}: {why}" for host, why in by_host.items() if why]
        fit = tuple(host for host, why in by_host.items() if not why)
        return Admission(fit if fit and (spec.each or not reasons) else None, reasons)

    def _look(self, options: dict[str, Any], show: Listener, stop: threading.Event) -> Found:
        options = {key: value for key, value in options.items() if value}
        # A target that was down may be back, and must not then get the runs of other kinds.
        if (key := json.dumps(options)) not in self._seen or self._seen[key]["error"]:
            show(Progress("Looking at the target"))
            self._seen[key] = probe_target(options, show, stop)
        return self._seen[key]


def _unmet(spec: Spec, framework: str | None, only: Conditions, found: Found) -> str | None:
    if found["error"]:
        return None
    may_lack = only.installed or (spec.benchmark == "watch" and bool(framework))
    return _unmet_by_machine(spec, only, found) or _unmet_by_software(
        framework, may_lack, only.framework_version, found["software"]
    )


def _unmet_by_machine(spec: Spec, only: Conditions, found: Found) -> str | None:
    # By the cards, not by what the framework can use: one that cannot must fail, not be skipped.
    machine, variables = found["machine"], found["software"].get("environment", {})
    gpus = len(visible_gpus(machine, variables)) if machine["gpus"] else 0
    on_gpu = bool(gpus) and spec.device != "cpu"
    if only.device == "gpu" and not on_gpu:
        return "It is for GPUs, and this target uses none."
    if only.device == "cpu" and on_gpu:
        return "It is for CPUs, and this target has a GPU."
    wanted, have = getattr(spec, "devices", None), gpus if on_gpu else machine["usable_cores"]
    if only.enough_devices and isinstance(wanted, int) and wanted > have:
        return f"It needs {wanted} {'GPUs' if on_gpu else 'cores'}, and this target has {have}."
    return None


def _unmet_by_software(
    framework: str | None, may_lack: bool, versions: SpecifierSet | None, software: dict[str, Any]
) -> str | None:
    version = software.get("framework_version")
    if version is None:
        # One that is there and does not load is a failure to be shown.
        is_known = "installed" in software or "image_id" in software
        lacks = may_lack and is_known and framework not in software.get("installed", [])
        return f"This target has no {framework}." if lacks else None
    if versions and not in_range(version, versions):
        return f"It is for {software['framework']} {versions}, and this target has {version}."
    return None
