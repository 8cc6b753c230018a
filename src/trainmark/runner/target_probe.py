"""What a run would record of a machine and its software, without running one."""

import threading
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

from trainmark.agent.request import RunRequest
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import (
    Event,
    Failure,
    Listener,
    Note,
    ProcessStarted,
    ignore_event,
    of_type,
)
from trainmark.core.result import Machine, Software
from trainmark.core.serialization import Section
from trainmark.launchers import launch
from trainmark.results.finalize import merged_facts
from trainmark.results.process import Process
from trainmark.spec.base import InfoSpec, Spec
from trainmark.spec.plan import Plan
from trainmark.spec.watch import WatchSpec

_PLACE = ("host", "ssh_option", "image", "engine", "engine_option")
PROBED_OPTIONS = ("framework", "device", "python", "with", "env", *_PLACE)


class TargetInfo(Section):
    machine: Machine
    software: Software
    missing: list[str] = field(default_factory=list)
    error: str | None = None  # why the host or the image could not be looked at
    device: Literal["cpu", "gpu"] | None = None  # the kind that a run would use


def probed_options(spec: Spec, plan: Plan) -> dict[str, Any]:
    """Those of a run that say where it happens, once its machines are rented."""
    placed = {"host": plan.hosts, "ssh_option": plan.ssh_options, "with": plan.paths.requirements}
    options = spec.to_options() | placed
    return {key: options[key] for key in PROBED_OPTIONS if options[key]}


def probe_target(
    options: Mapping[str, Any],
    listener: Listener = ignore_event,
    stop: threading.Event | None = None,
) -> TargetInfo:
    """Of the first host. It takes any run's options, and uses the PROBED_OPTIONS."""
    used = {key.rstrip("_"): v for key, v in options.items() if key.rstrip("_") in PROBED_OPTIONS}
    if used.get("device") == "gpu":  # which would be refused where there is none
        used["device"] = "auto"
    hosts = used.get("host") or ()
    spec = InfoSpec.from_options(used | {"host": hosts if isinstance(hosts, str) else hosts[:1]})
    events = _events_of(spec, listener, stop)
    facts, failures = merged_facts(events), of_type(Failure, events)
    machine, software = facts.machine, facts.software
    no_engine = spec.image and not software.image_id
    is_unreachable = failures and (failures[0].status != "refused" or no_engine or not machine)
    if is_unreachable and not of_type(ProcessStarted, events):
        error = failures[0].message
        return TargetInfo(machine=machine, software=software, missing=[], error=error, device=None)
    if spec.image and not software.framework and not (spec.python or spec.with_):
        software = software.merged(_as_watch_finds(spec, used.get("framework"), listener, stop))
    missing = [note.text for note in of_type(Note, events)] + [each.message for each in failures]
    if machine.gpus_missing_because:
        missing.insert(0, f"An NVIDIA driver ({machine.gpus_missing_because}).")
    has_gpu = machine.gpu if "gpu" in machine else spec.device != "cpu" and machine.gpus
    device: Any = "gpu" if has_gpu else "cpu"
    return TargetInfo(
        machine=machine, software=software, missing=missing, error=None, device=device
    )


def worker_events(spec: Spec, listener: Listener) -> list[Event]:
    """Of a worker that stores no Result. Its failure is raised."""
    events = _events_of(spec, listener, None)
    if failure := Process(events).failure:
        if failure.status == "refused":
            raise UsageError(failure.message)
        raise RunError(f"{spec.framework}: {failure.message}")
    return events


def _events_of(
    spec: Spec, listener: Listener, stop: threading.Event | None, **more: Any
) -> list[Event]:
    events: list[Event] = []

    def listen(event: Event) -> None:
        events.append(event)
        listener(event)

    try:
        launch(RunRequest.create(spec, Plan.for_spec(spec), **more), listen, stop)
    except UsageError as error:
        events.append(Failure("refused", str(error)))
    return events


def _as_watch_finds(
    spec: Spec, wanted: str | None, listener: Listener, stop: threading.Event | None
) -> Software | None:
    """For an image whose Python is too old for a worker, or that has another framework."""
    options = {key: spec.to_options()[key] for key in _PLACE}
    watch = WatchSpec.from_options(options | {"command": ["true"], "no_monitors": True})
    found = merged_facts(_events_of(watch, listener, stop, runs_user_program=True)).software
    keys = ("python", "framework", "framework_version")
    is_wanted = found.framework and wanted in (None, found.framework)
    return Software.of({key: found.get(key) for key in keys}) if is_wanted else None
