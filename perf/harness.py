"""Run contenders as fresh processes, in turn, and print their medians as a Markdown table."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import trainmark

BASELINES = Path(__file__).with_name("baselines.py")


def ours(**options):
    """The rate and the peak memory of one trainmark run."""
    with tempfile.TemporaryDirectory() as store:
        result = trainmark.run(results=store, quiet=True, **options)
    assert result.status == "ok", result.error
    return result.value("throughput"), result.value("peak_memory")


def baseline(name, *arguments, python=sys.executable, launcher=(), environment=None):
    """The rate and the peak memory of a function in baselines.py."""
    command = [python, *launcher, BASELINES, name, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | (environment or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def alternate(contenders, rounds):
    """Each contender's median of each figure. Every other round runs in reverse."""
    found = {name: [] for name in contenders}
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            found[name].append(contenders[name]())
            print(name, found[name][-1], file=sys.stderr)
    return {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in found.items()
    }


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
