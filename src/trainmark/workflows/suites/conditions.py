"""A run's `only:`, and whether its target meets it."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from trainmark.analysis.versions import in_range
from trainmark.core.documents import Value
from trainmark.core.errors import unknown_name
from trainmark.core.specs.base import Spec
from trainmark.frameworks import FRAMEWORKS
from trainmark.host.devices import _visible_gpus as visible_gpus
from trainmark.launch.link import Listener
from trainmark.workflows.cloud import provisioned
from trainmark.workflows.gate_files import _range as read_range
from trainmark.workflows.survey import SURVEYED, survey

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
    hosts: tuple[str, ...] | None  # those to run on, which are none for this machine; None: skip
    reasons: list[str]


class Scout:
    """Looks at each target once. What it cannot find out skips nothing: the run will say why."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, Any]] = {}

    def admit(self, spec: Spec, only: Conditions, show: Listener) -> Admission:
        with provisioned(spec, show) as (placed, _):
            if not str(only):
                return Admission(placed.host, [])
            groups: list[tuple[str, ...]] = [(host,) for host in placed.host] or [()]
            unmet = {hosts: self._unmet(placed, hosts, only, show) for hosts in groups}
        reasons = [
            " ".join([*(f"{h}:" for h in hosts), why]) for hosts, why in unmet.items() if why
        ]
        fit = [hosts for hosts, why in unmet.items() if not why]
        runs = fit if spec.each else not reasons
        return Admission(sum(fit, ()) if runs else None, reasons)

    def _unmet(
        self, spec: Spec, hosts: tuple[str, ...], only: Conditions, show: Listener
    ) -> str | None:
        is_command = spec.benchmark == "watch"
        framework = only.framework if is_command else spec.framework
        if only.framework not in (None, framework):
            return f"It is for {only.framework}, not {framework}."
        options = spec.to_options() | {"host": hosts, "framework": framework, "device": "auto"}
        options = {key: options[key] for key in SURVEYED if options[key]}
        if (key := json.dumps(options)) not in self._seen:
            text = "Looking at the target"
            show({"event": "progress", "repeat": 0, "text": text, "done": None, "total": None})
            self._seen[key] = survey(options)
        found = self._seen[key]
        if found["error"]:
            return None
        may_lack = only.installed or (is_command and bool(framework))
        return _unmet_by_machine(spec, only, found) or _unmet_by_software(
            framework, may_lack, only.framework_version, found["software"]
        )


def _unmet_by_machine(spec: Spec, only: Conditions, found: dict[str, Any]) -> str | None:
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
