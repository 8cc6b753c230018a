"""What a run would record of the machine and the software, without running one."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import REFUSED, Event
from trainmark.launchers.connection import Listener, run_agent
from trainmark.spec.base import InfoSpec, Spec
from trainmark.spec.options import as_items
from trainmark.spec.watch import WatchSpec

_PLACE = ("host", "ssh_option", "image", "engine", "engine_option")
SURVEYED = ("framework", "device", "python", "with", "env", *_PLACE)


def survey(
    options: Mapping[str, Any],
    show: Listener = lambda event: None,
    stop: threading.Event | None = None,
) -> dict[str, Any]:
    """Of the first host. It takes any run's options, and uses those in SURVEYED.

    `device` is the kind that a run would use. `error` says why the host or the image could not be
    looked at, and then `device` is None.
    """
    used = {key.rstrip("_"): v for key, v in options.items() if key.rstrip("_") in SURVEYED}
    if used.get("device") == "gpu":  # which would be refused where there is none
        used["device"] = "auto"
    spec = InfoSpec.from_options(used | {"host": as_items(used.get("host") or ())[:1]})
    found: dict[str, Any] = {"machine": {}, "software": {}, "missing": [], "error": None}
    hear = partial(_heard, show=show, stop=stop)
    heard = hear(spec)
    for event in heard:
        found["machine"] |= event.get("machine", {})
        found["software"] |= event.get("software", {})
        if event["event"] in ("note", "failure"):
            found["missing"].append(event.get("text") or event["message"])
    machine, software = found["machine"], found["software"]
    failure = next((event for event in heard if event["event"] == "failure"), None)
    started = any(event["event"] == "start" for event in heard)
    no_engine = spec.image and "image_id" not in software
    if failure and not started and (failure["status"] != REFUSED or no_engine or not machine):
        return found | {"error": failure["message"], "missing": [], "device": None}
    if spec.image and "framework" not in software and not (spec.python or spec.with_):
        software |= _as_watch_sees_it(spec, used.get("framework"), hear)
    if reason := machine.get("gpus_missing_because"):
        found["missing"].insert(0, f"An NVIDIA driver ({reason}).")
    has_gpu = machine["gpu"] if "gpu" in machine else _offers_gpu(machine, spec)
    return found | {"device": "gpu" if has_gpu else "cpu"}


def _offers_gpu(machine: Mapping[str, Any], spec: Spec) -> bool:
    return spec.device != "cpu" and bool(machine["gpus"])


def _heard(spec: Spec, show: Listener, stop: threading.Event | None) -> list[Event]:
    events: list[Event] = []

    def listen(event: Event) -> None:
        events.append(event)
        show(event)

    try:
        run_agent(spec, 0, listen, stop)
    except UsageError as error:
        events.append({"event": "failure", "status": REFUSED, "message": str(error)})
    return events


def _as_watch_sees_it(
    spec: Spec, wanted: str | None, hear: Callable[[Spec], list[Event]]
) -> dict[str, Any]:
    """For an image whose Python is too old for a worker, or that has another framework."""
    options = {key: spec.to_options()[key] for key in _PLACE}
    watch = WatchSpec.from_options(options | {"command": ["true"], "no_monitors": True})
    for event in hear(watch):
        software: dict[str, Any] = event.get("software", {})
        if software.get("framework") and wanted in (None, software["framework"]):
            return software
    return {}
