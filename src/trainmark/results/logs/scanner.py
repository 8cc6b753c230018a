"""Follows one format through a log, and splits what it finds into runs."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainmark.core.events import Event
from trainmark.results.logs.haystack import Haystack
from trainmark.results.logs.run import AnotherRun, Match, Rule, Run

MOST_RUNS = 200  # of one format in one log; memory must not grow with the log


@dataclass(frozen=True)
class Finding:
    format: str
    position: int  # in the log, of the line by which the run was recognised
    events: list[Event]


class Scanner:
    def __init__(self, name: str, new_run: Callable[[], Run]) -> None:
        self.name, self._new_run, self._run = name, new_run, new_run()
        kind = type(self._run)
        self.wraps = kind.wraps
        members = (getattr(kind, member) for member in dir(kind))
        self._rules: list[Rule] = [member.rule for member in members if hasattr(member, "rule")]
        self._awake = False
        self._offset = self._position = 0
        self.findings: deque[Finding] = deque(maxlen=MOST_RUNS)
        self.runs_seen = 0

    def scan(self, haystack: Haystack) -> None:
        with np.errstate(all="ignore"):  # a figure that is not finite makes its run invalid
            self._scan(haystack)

    def _scan(self, haystack: Haystack) -> None:
        text = haystack.text
        self._awake = self._awake or any(mark in haystack for mark in self._run.marks)
        if self._awake:
            matches = [
                (match, rule)
                for rule in self._rules
                if rule.literal in haystack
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

    def end_run(self) -> None:
        if self._run.recognised:
            with np.errstate(all="ignore"):
                events = self._run.events(self.name)
            self.findings.append(Finding(self.name, self._position, events))
            self.runs_seen += 1
        self._run = self._new_run()

    def _take_line(self, match: Match, rule: Rule) -> None:
        if rule.begins_run and self._run.measured:
            self.end_run()
        if not self._run.recognised:
            self._position = self._offset + match.start()
        try:
            rule.handle(self._run, match)
        except AnotherRun:
            self.end_run()
            self._take_line(match, rule)

    def _take_rows(self, text: str, start: int, end: int) -> None:
        rows = self._run.find_rows(text, start, end)
        while rows:
            if not self._run.recognised:
                marks = (text.find(mark, start, end) for mark in self._run.marks)
                self._position = self._offset + max(start, *marks)
            self._run.recognised = self._run.measured = True
            if rows := rows[self._run.rows(rows) :]:
                self.end_run()
