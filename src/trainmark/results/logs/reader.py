"""A log's bytes in, events out."""

import copy
import functools
import pkgutil
import re
from typing import TYPE_CHECKING

from trainmark.core.errors import UsageError
from trainmark.core.events import Event
from trainmark.results.logs.batches import Batches
from trainmark.results.logs.formats import FORMATS

if TYPE_CHECKING:
    from trainmark.results.logs.scanner import Finding, Scanner

_ENDS_IN_NUMBER = re.compile(r"\d\.?\Z")
_WHOLE_TOTAL = re.compile(r"total images/sec: \d+\.\d\d\Z")  # it always has two decimals
_CUT = "The log ends within a figure, which may be cut short. If it is whole, add a line break."


class LogReader:
    """Reads the registered formats, or else only the user's `pattern`, in constant memory."""

    def __init__(self, pattern: str | None = None) -> None:
        self._pattern = None if pattern is None else _compile(pattern)
        self._batches = Batches()
        self._scanners: list[Scanner] = []

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes, cut anywhere."""
        for text in self._batches.feed(chunk):
            self._scan(text)

    def finish(self) -> list[Event]:
        """The events of the log's last run, or none if nothing was recognised."""
        runs = self.finish_runs()
        if len(runs) > 1:
            _note(
                runs[-1],
                f"The log holds {len(runs)} runs. This is the last; `trainmark import` reads all.",
            )
        return runs[-1] if runs else []

    def finish_runs(self) -> list[list[Event]]:
        """The events of each run in the log, in order."""
        rest = self._batches.rest()
        if not _ENDS_IN_NUMBER.search(rest[-2:]) or _WHOLE_TOTAL.search(rest[-64:]):
            return list(self._ended_with(rest).values())
        # The log may have been cut within a number. That matters if one more digit would.
        longer = copy.deepcopy(self)._ended_with(f"{rest}1")
        runs = self._ended_with(rest)
        for figures, events in runs.items():
            if figures not in longer and events[-1]["event"] == "done":
                events[-1] |= {"event": "failure", "status": "incomplete", "message": _CUT}
        return list(runs.values())

    def _ended_with(self, rest: str) -> dict[str, list[Event]]:
        """Each run's events, by its figures."""
        if rest:
            self._scan(rest)
        for scanner in self._scanners:
            scanner.end_run()
        findings = sorted(self._own_findings(), key=lambda finding: finding.position)
        return {_figures(finding.events): finding.events for finding in findings}

    def _scan(self, text: str) -> None:
        from trainmark.results.logs.haystack import Haystack

        self._scanners = self._scanners or _load_scanners(self._pattern)
        haystack = Haystack(text)
        for scanner in self._scanners:
            scanner.scan(haystack)

    def _own_findings(self) -> list["Finding"]:
        """Without those that only retell a run which a wrapping format has a rate for."""
        found = {scanner.name: list(scanner.findings) for scanner in self._scanners}
        for scanner in self._scanners:
            own = found[scanner.name]
            rated = [finding for finding in own if _has_rate(finding.events)]
            for name in scanner.wraps:
                if rated and len(found[name]) == len(own):
                    found[name] = []
                    for finding, inner in zip(own, self._findings_of(name), strict=True):
                        _absorb(finding.events, inner)
            for finding in own if scanner.runs_seen > len(own) else ():
                _note(
                    finding.events,
                    f"Only the last {len(own)} of {scanner.runs_seen:,} runs were read.",
                )
        return [finding for own in found.values() for finding in own]

    def _findings_of(self, name: str) -> list["Finding"]:
        return [each for one in self._scanners if one.name == name for each in one.findings]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}.") from None
    if not compiled.groups:
        raise UsageError(f"--pattern {pattern!r} needs a group, (...), around the rate.")
    return compiled


def _load_scanners(pattern: re.Pattern[str] | None) -> list["Scanner"]:
    """Late, so that watching a silent command compiles no patterns."""
    from trainmark.results.logs.pattern import UserPattern
    from trainmark.results.logs.scanner import Scanner

    if pattern:
        return [Scanner("pattern", functools.partial(UserPattern, pattern))]
    return [Scanner(name, pkgutil.resolve_name(where)) for name, where in FORMATS.items()]


def _note(events: list[Event], text: str) -> None:
    header = {key: events[-1][key] for key in ("time", "rank", "repeat", "phase")}
    events.insert(-1, header | {"event": "note", "text": text})


def _absorb(events: list[Event], inner: "Finding") -> None:
    """The wrapper's figures stand, but it may not have noticed a loss that is NaN."""
    _note(events, f"The log's {inner.format} lines were taken to describe this same run.")
    if inner.events[-1].get("status") == "invalid":
        events[-1] = inner.events[-1]


def _has_rate(events: list[Event]) -> bool:
    return any(
        event["event"] == "block" or (event.get("name") == "throughput" and event["value"])
        for event in events
    )


def _figures(events: list[Event]) -> str:
    """What ranks that each print the whole run have in common."""
    shared = [event for event in events if event["event"] != "note" and event.get("name") != "loss"]
    return repr([event | {"time": None} for event in shared])
