"""What a run would record of the machine and the software, without running one."""

from collections.abc import Mapping
from typing import Any

from trainmark.core.events import Event
from trainmark.core.specs.info import InfoSpec
from trainmark.launch.link import run_agent


def survey(options: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"machine": {}, "software": {}, "missing": []}

    def listen(event: Event) -> None:
        if event["event"] == "facts":
            found["machine"] |= event.get("machine", {})
            found["software"] |= event.get("software", {})
        elif event["event"] in ("note", "failure"):
            found["missing"].append(event.get("text") or event["message"])

    run_agent(InfoSpec.from_options(options), 0, listen)
    if reason := found["machine"].get("gpus_missing_because"):
        found["missing"].insert(0, f"An NVIDIA driver ({reason}).")
    return found
