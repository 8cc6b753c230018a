"""One run of a watched program: its output is passed on, and read for a throughput."""

import base64
import dataclasses
import math
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from trainmark.core.events import Event, encode
from trainmark.core.result import Metric, Result
from trainmark.interop.logs import LogReader
from trainmark.interop.logs.ranks import launched_ranks
from trainmark.launchers.connection import Listener, run_agent
from trainmark.results.finalize import build_result
from trainmark.spec.watch import WatchSpec
from trainmark.store import EVENTS_FILE, Store, read_events

_TOLERANCE = 0.05

PostProcess = Callable[[str], Mapping[str, float | Metric | None]]

_LONGEST_HELD = 2**16


def without_pauses(events: list[Event], count: int) -> list[Event]:
    """The events read from its output, less the times and rates that `count` pauses touched.

    Output may be buffered, so the order of arrival cannot tell which window held a pause. It is
    the slowest; and if the others then disagree, as running averages would, there is no rate.
    """
    timed = [e for e in events if e["event"] == "block" and e["phase"] != "warmup" and e["work"]]
    stated = [e for e in events if _is_timing(e)]
    if not (count and (timed or stated)):
        return events
    kept = sorted(timed, key=_pace)[:-count]
    if kept:
        mean = sum(e["seconds"] for e in kept) / sum(e["work"] for e in kept)
        kept = kept if mean <= statistics.median(map(_pace, kept)) * (1 + _TOLERANCE) else []
    dropped = {id(e) for e in timed + stated} - {id(e) for e in kept}
    text = (
        f"The program's clock ran on while it was paused, so its {count} slowest window(s) and "
        "its own totals are left out."
        if kept
        else "There is no rate: the program's clock ran on while it was paused."
    )
    return [e for e in events if id(e) not in dropped] + [{"event": "note", "text": text}]


def _pace(block: Event) -> float:
    return float(block["seconds"] / block["work"])


def _is_timing(event: Event) -> bool:
    is_figure = event["event"] == "metric" and event["value"] is not None
    return is_figure and (event["unit"] in ("s", "ms", "us") or event["unit"].endswith("/s"))


def post_processed(result: Result, read: PostProcess, store: Store) -> Result:
    """If the function finds nothing or raises, the stored run is `incomplete`."""
    folder, added = store.path / result.id, list[Event]()
    try:
        for repeat in range(len(result.repeats)):
            log = folder / f"worker-{repeat}.log"
            metrics = read(log.read_text("utf-8", "replace") if log.exists() else "")
            added += [event | {"repeat": repeat} for event in _events(metrics)]
    except Exception as error:
        cause = f"post_process raised {type(error).__name__}: {error}"
        store.rewrite(dataclasses.replace(result, status="incomplete", error=cause))
        raise
    with (folder / EVENTS_FILE).open("a") as file:
        file.writelines(map(encode, added))
    built = build_result(result, read_events(folder))
    notes = [note for note in result.notes if not note.startswith("No throughput")]
    result = dataclasses.replace(
        result,
        status=built.status,
        error=built.error,
        metrics=result.metrics | built.metrics,
        repeats=built.repeats,
        notes=notes if built.value("throughput") else result.notes,
    )
    store.rewrite(result)
    return result


def _events(metrics: Mapping[str, float | Metric | None] | None) -> Iterator[Event]:
    if not metrics:
        yield _failure("post_process found no metrics in the log.")
    for key, given in (metrics or {}).items():
        name = key.lower()
        usual = Metric(None, "samples/s", "higher") if name == "throughput" else Metric(None, "")
        metric = given if isinstance(given, Metric) else dataclasses.replace(usual, value=given)
        value = math.nan if metric.value is None else float(metric.value)
        if not math.isfinite(value) or (name == "throughput" and value <= 0):
            yield _failure(f"post_process gave {metric.value} for {key}.")
        else:
            yield {"event": "metric", "name": name, "value": value} | {
                "unit": metric.unit,
                "better": metric.better,
            }


def _failure(message: str) -> Event:
    return {"event": "failure", "status": "incomplete", "message": message}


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
