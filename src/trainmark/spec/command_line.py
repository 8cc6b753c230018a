"""The command that asks for a run again."""

import shlex
from collections.abc import Mapping
from typing import Any

from trainmark.core.result import Result
from trainmark.spec import BENCHMARKS, spec_type
from trainmark.spec.options import options_of


def flags_for(benchmark: str, options: Mapping[str, Any]) -> list[str]:
    """For the options that are not at their defaults."""
    flags = []
    for each in options_of(spec_type(benchmark)):
        value = options.get(each.key)
        if each.hidden or value is None or value == each.default:
            continue
        if isinstance(value, bool):
            flags.append(each.flag if value else f"--no-{each.flag[2:]}")
            continue
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        for item in value if isinstance(value, list | tuple) else [value]:
            text = ",".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
            flags += [f"{each.flag}={text}"] if text.startswith("-") else [each.flag, text]
    return flags


def command_for(benchmark: str, options: Mapping[str, Any]) -> str:
    flags = flags_for(benchmark, options)
    if benchmark == "watch":
        return shlex.join(["trainmark", "watch", *flags, "--", *options["command"]])
    name = [] if benchmark == "train" else [benchmark]
    return shlex.join(["trainmark", "run", *name, *flags])


def reproducing(result: Result) -> str | None:
    """None where no command made the run: an imported log, monitored code or a layer graph."""
    asked: dict[str, Any] = result.requested
    if asked.get("ec2"):  # its hosts and their keys are gone
        asked = asked | {"host": None, "ssh_option": None}
    if result.benchmark == "watch" and "command" in asked:
        return command_for("watch", asked)
    is_ours = result.benchmark in BENCHMARKS and "preset" in asked and not asked.get("graph")
    return command_for(result.benchmark, asked) if is_ours else None
