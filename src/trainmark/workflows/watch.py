"""One run of a watched program: its output is passed on, and read for a throughput."""

import base64
import threading
from collections import defaultdict

from trainmark.core.events import Event
from trainmark.core.specs.watch import WatchSpec
from trainmark.launch.link import Listener, run_agent
from trainmark.results.logs import LogReader
from trainmark.results.logs.ranks import launched_ranks
from trainmark.workflows.paused_logs import without_pauses

_LONGEST_HELD = 2**16


def run_watched(
    spec: WatchSpec, repeat: int, listen: Listener, stop: threading.Event | None
) -> None:
    reader = LogReader(spec.pattern, launched_ranks(spec.command))
    unfinished: dict[str, bytes] = defaultdict(bytes)
    ended_well = False
    pauses: list[Event] = []

    def hear(event: Event) -> None:
        nonlocal ended_well
        ended_well |= event["event"] == "done"
        if event["event"] == "output":
            event["data"] = base64.b64decode(event["data"])
            # Whole lines only, or one stream could land in the middle of the other's number.
            text = unfinished[event["stream"]] + event["data"]
            cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            cut = len(text) if len(text) - cut > _LONGEST_HELD else cut
            reader.feed(text[:cut])
            unfinished[event["stream"]] = text[cut:]
        elif event["event"] == "pause":
            pauses.append(event)
        listen(event)

    try:
        run_agent(spec, repeat, hear, stop)
    finally:
        # A program that was stopped may have been in the middle of a number.
        for text in filter(None, unfinished.values() if ended_well else ()):
            reader.feed(text + b"\n")
        for event in without_pauses(_read(reader, spec), len(pauses)):
            listen(event | {"repeat": repeat, "from_log": True})


def _read(reader: LogReader, spec: WatchSpec) -> list[Event]:
    events = [event for event in reader.finish() if event["event"] != "done"]  # the agent's to say
    for event in events:
        if event["event"] == "facts":
            event.pop("machine", None)  # what the agent found is better than what a log says
    if events:
        return events
    if spec.pattern:
        message = "Nothing in the program's output matched --pattern."
        return [{"event": "failure", "status": "incomplete", "message": message}]
    return [{"event": "note", "text": "No throughput was recognised in the output."}]
