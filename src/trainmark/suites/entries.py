"""A suite's runs, with the titles by which people know them and the keys by which --resume does."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainmark.core.secrets import masked_command
from trainmark.gates.model import Gate
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of
from trainmark.suites.conditions import Conditions
from trainmark.suites.matrix import Row
from trainmark.suites.values import REAL_DATA, SYNTHETIC

# What people change in order to resume, and what cannot alter a run that ended well.
_NOT_IN_A_KEY = ("timeout", "stall_timeout", "ec2_minutes", "ssh_from", "keep", "upload")


@dataclass(frozen=True)
class Entry:
    """One Spec of a suite."""

    title: str
    spec: Spec
    only: Conditions
    lacks_data: str | None  # the name of real data that nobody gave
    key: str = ""  # the same as long as the run is, for --resume


@dataclass(frozen=True)
class Suite:
    name: str
    entries: list[Entry]
    gates: list[Gate]


def title_of(run: Row, row: Row, spec: Spec, target: str | None) -> str:
    record = spec.to_record()  # which hides secrets
    what = record.get("model") or (record["command"][0] if "command" in record else spec.benchmark)
    if "name" in run or "model" in row:
        what = run["name"].text() if "name" in run else spec.benchmark
    shown = record | {REAL_DATA: spec.label.get(REAL_DATA, SYNTHETIC)}
    varied = [f"{key}={brief(shown.get(key))}" for key in row]
    return " ".join([what, *varied, *[f"on {target}"] * bool(target)])


def brief(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}:{item}" for key, item in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def with_keys(entries: list[Entry]) -> Iterator[Entry]:
    seen: Counter[str] = Counter()
    for entry in entries:
        spec = entry.spec
        # Without defaults, so that a new option in a later trainmark changes no key.
        options = {
            each.key: getattr(spec, each.name)
            for each in options_of(type(spec))
            if getattr(spec, each.name) != each.default and each.key not in _NOT_IN_A_KEY
        }
        # Without secrets, which could be guessed from their hash.
        record, variables = spec.to_record(), sorted(map("=".join, spec.env.items()))
        options = {key: record.get(key, value) for key, value in options.items()}
        text = json.dumps([spec.benchmark, options, masked_command(variables)], sort_keys=True)
        seen[text] += 1
        key = hashlib.sha256(f"{text}{seen[text]}".encode()).hexdigest()[:12]
        yield dataclasses.replace(entry, key=key)
