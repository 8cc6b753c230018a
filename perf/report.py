"""How long a report on 1,000 runs takes to write and to open, and how large it is.

The runs are copies of real ones, with their figures and curves disturbed so that they do not
compress better than real runs. One in fifty is twenty times as long as the others.
"""

import dataclasses
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from harness import alternate, print_header, print_row
from playwright.sync_api import sync_playwright

import trainmark
from trainmark.store import EVENTS_FILE, new_id

RUNS, ROUNDS, LONG_EVERY = 1000, 3, 50
MODELS, BATCHES = ("lenet", "resnet50", "vgg16", "gpt2", "vit_s16"), (16, 32, 64, 128)
REAL = {"model": "lenet", "dataset": "mnist", "batch_size": 64, "steps": 300, "quiet": True}
ONLY_PARSING = """
import json, pathlib, sys
for run in pathlib.Path(sys.argv[1]).iterdir():
    json.loads((run / "result.json").read_bytes())
    [json.loads(line) for line in (run / "events.jsonl").open()]
"""


def add_noise(value, noise):
    """A few per cent, to every measurement in it. Times and counts stay."""
    if isinstance(value, dict):
        kept = ("time", "start", "end", "steps", "work", "repeat", "rank", "warmup_steps")
        return {k: v if k in kept else add_noise(v, noise) for k, v in value.items()}
    if isinstance(value, list):
        return [add_noise(item, noise) for item in value]
    is_measured = isinstance(value, float) or (type(value) is int and value > 10_000)
    return type(value)(value * noise.gauss(1, 0.02)) if is_measured else value


def lengthen(events):
    """The events are plain JSON here, so that noise can be added to every field."""
    blocks = [event for event in events if event["event"] == "block"]
    length, end = blocks[-1]["time"] - blocks[0]["time"], events.index(blocks[-1]) + 1
    later = [b | {"time": b["time"] + n * length} for n in range(1, 20) for b in blocks[10:]]
    return events[:end] + later + events[end:]


def fill(store, scratch):
    real = trainmark.run(results=scratch, **REAL)
    assert real.status == "ok", real.error
    lines = (scratch / real.id / EVENTS_FILE).read_text().splitlines()
    events, noise = list(map(json.loads, lines)), random.Random(0)
    for index in range(RUNS):
        now, is_late = datetime(2026, 1, 1) + timedelta(hours=index), index > 0.6 * RUNS
        rate = real.metrics["throughput"]
        factor = noise.gauss(0.9 if is_late else 1, 0.015)
        rates = {name: value * factor for name, value in vars(rate).items() if type(value) is float}
        result = dataclasses.replace(
            real,
            id=new_id(now),
            started=f"{now.isoformat()}.000Z",
            spec=real.spec | {"model": MODELS[index % 5], "batch_size": BATCHES[index % 4]},
            software=real.software | {"framework_version": "2.1" if is_late else "2.0"},
            metrics=real.metrics | {"throughput": dataclasses.replace(rate, **rates)},
            **{name: add_noise(getattr(real, name), noise) for name in ("monitors", "repeats")},
        )
        own = add_noise(lengthen(events) if index % LONG_EVERY == 0 else events, noise)
        (folder := store / result.id).mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(result.to_dict(), indent=2))
        lines = [json.dumps(event, separators=(",", ":")) + "\n" for event in own]
        (folder / EVENTS_FILE).write_text("".join(lines))


def seconds(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def python(*arguments):
    command = [sys.executable, *arguments]
    return lambda: [seconds(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)]


def time_to_open(browser, address, shown):
    def load(page):
        page.goto(address, wait_until="commit")
        page.wait_for_selector(shown)

    times = []
    for _ in range(ROUNDS):
        with browser.new_context(offline=True) as context:
            times.append(seconds(load, context.new_page()))
    return statistics.median(times)


def main(folder):
    store, file = folder / "store", folder / "report.html"
    fill(store, folder / "real")
    stored = sum(each.stat().st_size for each in store.glob("*/*"))
    report = python("-m", "trainmark", "report", "--results", store, "--output", file)
    found = alternate({"ours": report, "parsing": python("-c", ONLY_PARSING, store)}, ROUNDS)
    (ours,), (parsing,) = found.values()
    print_header(f"{RUNS:,} runs, {stored / 1e6:.0f} MB stored", "Measured")
    against = f"{ours / parsing:.1f}x only parsing the store with `json`"
    print_row("Writing the report", f"{ours:.1f} s, {against}")
    print_row("Its size", f"{file.stat().st_size / 1e6:.1f} MB")
    views = {
        "the overview": ("", "#runs"),
        "the history, to its first chart": ("#history", ".chart[data-drawn]"),
        "a long run, to its timeline": (f"#run/{min(store.iterdir()).name}", ".chart[data-drawn]"),
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path="/usr/bin/chromium", args=["--disable-background-networking"]
        )
        for name, (view, shown) in views.items():
            taken = time_to_open(browser, file.as_uri() + view, shown)
            print_row(f"Opening it at {name}", f"{taken:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
