"""A run's `only:`, and whether its target meets it."""

import json
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from packaging.specifiers import SpecifierSet

from trainmark.agent.placement import visible_gpus
from trainmark.core.events import Listener, Progress
from trainmark.core.result import Software
from trainmark.core.yaml_document import Value, file_key
from trainmark.frameworks import FRAMEWORKS
from trainmark.gates.files import read_range
from trainmark.gates.model import in_range
from trainmark.launchers.multi_host import listeners_by_host, run_in_parallel
from trainmark.runner.cloud import provisioned
from trainmark.runner.target_probe import TargetInfo, probe_target, probed_options
from trainmark.spec.base import Spec


def _read_versions(value: Value) -> SpecifierSet:
    return read_range(value.text(), value)


@dataclass(frozen=True)
class Conditions:
    device: Literal["cpu", "gpu"] | None = file_key(None, "The kind of target.")
    framework: Literal[tuple(FRAMEWORKS)] | None = file_key(  # type: ignore[valid-type]
        None, "The framework that it measures."
    )
    framework_version: SpecifierSet | None = file_key(
        None, 'A range, such as ">=2.0,<2.13".', _read_versions
    )
    installed: bool = file_key(False, "Skip where the framework is missing.")
    enough_devices: bool = file_key(False, "Skip where `devices` are too few.")
    gpu_memory: float | None = file_key(None, "Skip where a GPU has fewer GiB than this.")

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value}
        return ", ".join(key if v is True else f"{key} {v}" for key, v in given.items())


class Admission(NamedTuple):
    hosts: tuple[str, ...] | None  # None skips the run; any that are named replace its own
    reasons: list[str]


class TargetProbe:
    """Probes each target once. What it cannot find out skips nothing: the run will say why."""

    def __init__(self) -> None:
        self._targets: dict[str, TargetInfo] = {}

    def admit(self, spec: Spec, only: Conditions, listener: Listener) -> Admission:
        if not str(only):
            return Admission((), [])
        framework = only.framework if spec.benchmark == "watch" else spec.framework
        if only.framework not in (None, framework):
            return Admission(None, [f"It is for {only.framework}, not {framework}."])
        with provisioned(spec, listener) as (plan, _):
            options = probed_options(spec, plan) | {"framework": framework, "device": "auto"}
            stop, listener_for = threading.Event(), listeners_by_host(listener)
            probes = [
                partial(self._probe, options | {"host": [host]}, listener_for(host), stop)
                for host in plan.hosts
            ]
            targets = run_in_parallel(
                probes or [partial(self._probe, options, listener, stop)], stop
            )
        unmet = [_unmet(spec, framework, only, target) for target in targets]
        if not plan.hosts:
            return Admission(None, [unmet[0]]) if unmet[0] else Admission((), [])
        by_host = dict(zip(plan.hosts, unmet, strict=True))
        reasons = [f"{host}: {why}" for host, why in by_host.items() if why]
        suitable = tuple(host for host, why in by_host.items() if not why)
        return Admission(suitable if suitable and (spec.each or not reasons) else None, reasons)

    def _probe(
        self, options: dict[str, Any], listener: Listener, stop: threading.Event
    ) -> TargetInfo:
        options = {key: value for key, value in options.items() if value}
        # A target that was down may be back, and must not then get the runs of other kinds.
        if (key := json.dumps(options)) not in self._targets or self._targets[key].error:
            listener(Progress("Checking the target"))
            self._targets[key] = probe_target(options, listener, stop)
        return self._targets[key]


def _unmet(spec: Spec, framework: str | None, only: Conditions, target: TargetInfo) -> str | None:
    if target.error:
        return None
    may_lack = only.installed or (spec.benchmark == "watch" and bool(framework))
    return _unmet_by_machine(spec, only, target) or _unmet_by_software(
        framework, may_lack, only.framework_version, target.software
    )


def _unmet_by_machine(spec: Spec, only: Conditions, target: TargetInfo) -> str | None:
    # By the cards, not by what the framework can use: one that cannot must fail, not be skipped.
    machine = target.machine
    visible = visible_gpus(machine, target.software.environment) if machine.gpus else []
    gpus = len(visible)
    on_gpu = bool(gpus) and spec.device != "cpu"
    if only.device == "gpu" and not on_gpu:
        return "It is for GPUs, and this target uses none."
    if only.device == "cpu" and on_gpu:
        return "It is for CPUs, and this target has a GPU."
    wanted, have = getattr(spec, "devices", None), gpus if on_gpu else machine.usable_cores
    if only.enough_devices and isinstance(wanted, int) and have is not None and wanted > have:
        return f"It needs {wanted} {'GPUs' if on_gpu else 'cores'}, and this target has {have}."
    cards = [card for card in machine.gpus if card.uuid in visible] or machine.gpus
    least = min((card.memory for card in cards if card.memory and on_gpu), default=None)
    if only.gpu_memory and least and least < only.gpu_memory * 2**30:
        return f"It needs GPUs of {only.gpu_memory} GiB, and one here has {least / 2**30:.1f}."
    return None


def _unmet_by_software(
    framework: str | None, may_lack: bool, versions: SpecifierSet | None, software: Software
) -> str | None:
    version = software.framework_version
    if version is None:
        # One that is there and does not load is a failure to be shown.
        is_known = "installed" in software or "image_id" in software
        lacks = may_lack and is_known and framework not in (software.installed or {})
        return f"This target has no {framework}." if lacks else None
    if versions and not in_range(version, versions):
        return f"It is for {software.framework} {versions}, and this target has {version}."
    return None
