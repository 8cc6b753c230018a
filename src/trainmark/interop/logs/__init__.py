"""Other programs' logs: bytes in, events out."""

import copy
import dataclasses
import functools
import pkgutil
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from trainmark.core.errors import UsageError
from trainmark.core.events import Event, Failure, Measurement, Note
from trainmark.interop.logs.formats import FORMATS
from trainmark.interop.logs.ranks import TORCHRUN_BANNER, RankEvidence
from trainmark.interop.logs.run import MAX_LINE_LENGTH, LogRun, Match, NewRunStarts, Rule

BATCH_BYTES = 1 << 18
MAX_RUNS = 200  # of one format in one log; memory must not grow with the log

_RETURN_ENDS_LINE = bytes.maketrans(b"\r", b"\n")
_CONTROL_CODES = bytes(set(range(32)) - set(b"\t\n\r\x1b")) + b"\x7f"
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\([A-Z0-9]|)")
_ENDS_IN_NUMBER = re.compile(r"\d(?:[.,]|[eE][-+]?)?\Z")
_WHOLE_TOTAL = re.compile(r"total images/sec: \d+\.\d\d\Z")  # it always has two decimals
_CUT = "The log ends with a number that may be truncated. If it is complete, add a final newline."


class LogReader:
    """Reads the registered formats, or else only the user's `pattern`, in constant memory.

    `launched` is as `launched_ranks` gives it for the command that printed the log.
    """

    def __init__(self, pattern: str | None = None, launched: int | None = 0) -> None:
        self._pattern = None if pattern is None else _compile(pattern)
        self._launched = launched
        self._batches = Batches()
        self._scanners: dict[str, Scanner] = {}

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes, cut anywhere."""
        for text in self._batches.feed(chunk):
            self._scan(text)

    def finish(self) -> list[Event]:
        """The events of the log's last run, or none if nothing was recognised."""
        runs = self.finish_runs()
        if len(runs) > 1:
            text = (
                f"The log holds {len(runs)} runs. This is the last; `trainmark import` reads all."
            )
            runs[-1].insert(-1, Note(text, time=runs[-1][0].time, rank=0, phase="measure"))
        return runs[-1] if runs else []

    def finish_runs(self) -> list[list[Event]]:
        """The events of each run in the log, in order."""
        rest = self._batches.rest()
        may_be_cut = _ENDS_IN_NUMBER.search(rest[-3:]) and not _WHOLE_TOTAL.search(rest[-64:])
        # The log may have been cut within a number. That matters if one more digit would.
        longer = copy.deepcopy(self)._ended_with(f"{rest}1") if may_be_cut else None
        runs = self._ended_with(rest)
        for figures, run in runs.items():
            if longer is not None and figures not in longer and not run.diverged:
                run.rate_withheld, run.failure = True, Failure("incomplete", _CUT)
        return [run.events() for run in runs.values()]

    def _ended_with(self, rest: str) -> dict[str, LogRun]:
        """Each run, by its figures."""
        if rest:
            self._scan(rest)
        if not self._scanners:
            return {}
        with _quiet_arithmetic():
            found = {name: scanner.finish() for name, scanner in self._scanners.items()}
        for own in list(found.values()):
            _absorb_wrapped(own, found)
        runs = sorted((run for own in found.values() for run in own), key=lambda run: run.position)
        return {_figures(run.events()): run for run in runs}

    def _scan(self, text: str) -> None:
        self._scanners = self._scanners or self._load_scanners()
        is_torchrun = self._launched == 0 and TORCHRUN_BANNER in text
        with _quiet_arithmetic():
            for scanner in self._scanners.values():
                if is_torchrun:
                    scanner.ranks.launched = None
                scanner.scan(text)

    def _load_scanners(self) -> dict[str, "Scanner"]:
        """Late, so that watching a silent command loads neither NumPy nor the formats."""
        from trainmark.interop.logs.pattern import UserPattern

        kinds = (
            {"pattern": functools.partial(UserPattern, self._pattern)}
            if self._pattern
            else {name: pkgutil.resolve_name(where) for name, where in FORMATS.items()}
        )
        return {
            name: Scanner(name, kind, RankEvidence(self._launched)) for name, kind in kinds.items()
        }


class Batches:
    """Whole plain lines, cut at places that depend on the content alone and not on its chunks."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> Iterator[str]:
        for start in range(0, len(chunk), BATCH_BYTES):
            piece = chunk[start : start + BATCH_BYTES]
            self._pending += piece.translate(_RETURN_ENDS_LINE, _CONTROL_CODES)
            while len(self._pending) >= BATCH_BYTES:
                if end := self._pending.rfind(b"\n", 0, BATCH_BYTES) + 1:
                    yield self._take(end)
                else:
                    del self._pending[: BATCH_BYTES - MAX_LINE_LENGTH]

    def rest(self) -> str:
        return self._take(len(self._pending))

    def _take(self, count: int) -> str:
        text = self._pending[:count].decode("utf-8", "ignore").replace("\N{NO-BREAK SPACE}", " ")
        del self._pending[:count]
        return _ESCAPES.sub("", text) if "\x1b" in text else text


class Scanner:
    """Follows one format through a log, and splits what it finds into runs."""

    def __init__(self, name: str, kind: Callable[[], LogRun], ranks: RankEvidence) -> None:
        self._name, self._kind, self.ranks = name, kind, ranks
        self._run = self._new_run()
        members = (getattr(type(self._run), member) for member in dir(type(self._run)))
        self._rules: list[Rule] = [member.rule for member in members if hasattr(member, "rule")]
        self._is_active = False
        self._offset = self._run_count = 0
        self._runs: deque[LogRun] = deque(maxlen=MAX_RUNS)

    def scan(self, text: str) -> None:
        self._is_active = self._is_active or any(mark in text for mark in self._run.markers)
        if self._is_active:
            matches = [
                (match, rule)
                for rule in self._rules
                if rule.literal in text
                for match in rule.pattern.finditer(text)
            ]
            done = 0
            for match, rule in sorted(matches, key=lambda pair: pair[0].start()):
                # Up to the line's start, so that a row on the same line stays whole.
                line = max(text.rfind("\n", done, match.start()), done)
                self._take_rows(text, done, line)
                self._take_line(match, rule)
                done = line
            self._take_rows(text, done, len(text))
        self._offset += len(text)

    def finish(self) -> list[LogRun]:
        """Runs conclude only now, since what looked like one may prove to be one rank's lines."""
        self._end_run()
        for run in self._runs:
            run.conclude()
            if self._run_count > MAX_RUNS:
                run.notes.append(f"Only the last {MAX_RUNS} of {self._run_count:,} runs were read.")
        return list(self._runs)

    def _new_run(self) -> LogRun:
        run = self._kind()
        run.format, run.ranks = self._name, self.ranks
        return run

    def _end_run(self) -> None:
        if self._run.recognised:
            self._run.close()
            self._runs.append(self._run)
            self._run_count += 1
        self._run = self._new_run()

    def _take_line(self, match: Match, rule: Rule) -> None:
        if rule.begins_run and self._run.measured:
            self._end_run()
        if not self._run.recognised:
            self._run.position = self._offset + match.start()
        try:
            rule.handle(self._run, match)
        except NewRunStarts:
            self._end_run()
            self._take_line(match, rule)

    def _take_rows(self, text: str, start: int, end: int) -> None:
        rows = self._run.find_rows(text, start, end)
        while rows:
            if not self._run.recognised:
                markers = (text.find(mark, start, end) for mark in self._run.markers)
                self._run.position = self._offset + max(start, *markers)
            self._run.recognised = self._run.measured = True
            if rows := rows[self._run.rows(rows) :]:
                self._end_run()


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}.") from None
    if compiled.groups <= ("step" in compiled.groupindex):
        raise UsageError(f"--pattern {pattern!r} needs a group, (...), around the rate.")
    return compiled


def _quiet_arithmetic() -> AbstractContextManager[object]:
    """A figure that is not finite makes its run invalid, so NumPy need not warn of it."""
    import numpy as np

    return np.errstate(all="ignore")


def _absorb_wrapped(wrappers: list[LogRun], found: dict[str, list[LogRun]]) -> None:
    """Remove from `found` the runs that only repeat those of a format with a rate of its own."""
    if not any(run.rate or run.rate_withheld for run in wrappers):
        return
    for name in wrappers[0].wraps:
        if len(found[name]) == len(wrappers):
            for wrapper, inner in zip(wrappers, found[name], strict=True):
                wrapper.absorb(inner)
            found[name] = []


def _figures(events: list[Event]) -> str:
    """What ranks that each print the whole run have in common."""
    return repr([dataclasses.replace(each, time=0) for each in events if not _is_per_rank(each)])


def _is_per_rank(event: Event) -> bool:
    return isinstance(event, Note) or (isinstance(event, Measurement) and event.name == "loss")
