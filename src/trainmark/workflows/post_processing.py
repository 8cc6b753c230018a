"""Metrics that a user's own function reads from a watched program's logs."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

from trainmark.core.events import Event, encode
from trainmark.core.result import Metric, Result
from trainmark.results.build import build_result
from trainmark.results.store import EVENTS_FILE, Store, read_events

PostProcess = Callable[[str], Mapping[str, float | Metric | None]]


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
