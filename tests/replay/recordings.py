"""The stores that record.py wrote, and ways to use them without starting a process."""

import contextlib
import dataclasses
import io
import json
import math
from pathlib import Path
from types import SimpleNamespace

from trainmark.cli.main import app
from trainmark.core.events import Block, RunCreated
from trainmark.core.result import Options
from trainmark.results.finalize import finalize
from trainmark.store import Store, read_events

CURRENT = Path(__file__).with_name("store")
RELEASED = Path(__file__).parents[1] / "released" / "store"


def stored_json(folder):
    return json.loads((folder / "result.json").read_text())


def folders_by_case(store):
    """An imported log has the label `log`, and PerfKit's run has none."""
    labels = {folder: stored_json(folder)["labels"] for folder in sorted(store.iterdir())}
    return {own.get("case", "log" if own else "perfkit"): folder for folder, own in labels.items()}


def lost(stored, found, path="", tolerance=0):
    """The paths at which `found` lacks a key of `stored`, or has another value."""
    if isinstance(stored, dict) and isinstance(found, dict):
        missing = [f"{path}/{key}" for key in stored.keys() - found.keys()]
        pairs = [(key, stored[key], found[key]) for key in stored.keys() & found.keys()]
    elif isinstance(stored, list) and isinstance(found, list) and len(stored) == len(found):
        missing, pairs = [], zip(range(len(stored)), stored, found, strict=True)
    elif isinstance(stored, float) and isinstance(found, float):
        return [] if math.isclose(stored, found, rel_tol=tolerance) else [path]
    else:
        return [] if stored == found else [path]
    return missing + [
        each for key, a, b in pairs for each in lost(a, b, f"{path}/{key}", tolerance)
    ]


def without_wording(data):
    """Whether there is a message, and not its wording, which may change after a recording."""
    if isinstance(data, list):
        return list(map(without_wording, data))
    if not isinstance(data, dict):
        return data
    texts = ("notes", "advice", "text", "missing_because")
    return {k: bool(v) if k in texts else without_wording(v) for k, v in data.items()}


def events_of_released(folder):
    """The release stored no RunCreated, so its facts come from the Result."""
    stored = stored_json(folder)
    keys = ("id", "started", "benchmark", "labels", "invocation")
    created = RunCreated(**{k: stored[k] for k in keys}, requested=Options.of(stored["requested"]))
    return [created, *read_events(folder)]


def steady(events, seconds_per_step):
    """The same run without this machine's noise: one step time for each repeat."""
    return [
        dataclasses.replace(each, seconds=each.steps * seconds_per_step[each.repeat])
        if isinstance(each, Block)
        else each
        for each in events
    ]


def add_to_store(events, number=None):
    """Finalize and store a run. With a number, it is a later command's than any recorded one."""
    if number is not None:
        name = f"21000101-000000-{number:09x}"
        events = [dataclasses.replace(events[0], id=name, invocation=name), *events[1:]]
    result, store = finalize(events), Store()
    store.create()
    with store.staging() as staging:
        store.add(result, staging, events)
    return result


def command(*arguments):
    """Run a command of trainmark in this process."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        call, bound, _ = app.parse_args(list(map(str, arguments)), exit_on_error=False)
        status = call(*bound.args, **bound.kwargs) or 0
    printed = out.buffer.getvalue().decode(), err.buffer.getvalue().decode()
    return SimpleNamespace(status=status, out=printed[0], err=printed[1])


def check(folder, run, *gates):
    """The exit status and the verdicts of `trainmark check` on one run."""
    (file := folder / "gates.yaml").write_text(json.dumps({"gates": gates}))
    done = command("check", run, "--gates", file, "--json")
    return done.status, [each["verdict"] for each in json.loads(done.out)["gates"]]
