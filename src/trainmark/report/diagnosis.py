"""The end of a summary: where the time went, what to change, and what to doubt."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainmark.core.result import Result
from trainmark.report.text import duration, number

Line = tuple[str, str, str]  # a name, a text and a style
_NOTABLE_CORES = 0.05


def diagnosis_lines(result: Result) -> Iterator[Line]:
    found = result.diagnosis
    if time := found.get("time"):
        yield "Time", _shares(time), ""
    if (cores := found.get("loader_cores") or 0) >= _NOTABLE_CORES:
        shared = ", which can slow the compute" if result.spec["device"] == "cpu" else ""
        yield "Loader", f"its threads kept {cores:.2f} cores busy{shared}", ""
    yield from _headed("Controls", map(_control, found.get("controls", [])))
    yield from _headed("Operators", map(_operator, found.get("operators", [])))
    yield from _headed("Doubt", (doubt["text"] for doubt in found.get("doubts", [])), "yellow")
    if advice := found.get("advice"):
        yield "Advice", advice, "bold"
    elif time and result.status == "ok":
        yield "Advice", _next_step(result), ""


def _next_step(result: Result) -> str:
    found = result.diagnosis
    if None in found["time"].values() and not (found["controls"] or result.spec["eval"]):
        return "`--explain` tells those parts apart."
    nothing = "Nothing else" if found["doubts"] else "Nothing"
    return f"{nothing} stands out. `trainmark tune` searches the settings."


def _headed(name: str, texts: Iterable[str], style: str = "") -> Iterator[Line]:
    return (("" if index else name, text, style) for index, text in enumerate(texts))


def _shares(time: dict[str, float | None]) -> str:
    """The largest first, without the parts that this run does not have."""
    titles = {name.replace("_", " "): share for name, share in time.items()}
    known = sorted(((share, name) for name, share in titles.items() if share), reverse=True)
    unknown = " + ".join(name for name, share in titles.items() if share is None)
    rest = f"{unknown} {1 - sum(share for share, _ in known):.1%} (not told apart here)"
    return ", ".join([rest] * bool(unknown) + [f"{name} {share:.1%}" for share, name in known])


def _control(control: dict[str, Any]) -> str:
    if not (rate := control["throughput"]):
        return f"{control['name']}: {control['text']}"
    return f"{control['name']}: {number(rate['value'])} {rate['unit']}. {control['text']}"


def _operator(operator: dict[str, Any]) -> str:
    calls = f"{operator['calls']:g}×"
    name = operator["name"] if len(operator["name"]) <= 80 else operator["name"][:79] + "…"
    return f"{operator['share']:>5.1%} {duration(operator['seconds']):>8} {calls:>5}  {name}"
