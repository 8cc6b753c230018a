"""A format of the user's own: each line that matches is one window of equal work."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainmark.interop.logs.line_kind import IS_A_TIME, LineKind, line_kind
from trainmark.interop.logs.ranks import rank_label
from trainmark.interop.logs.run import MAX_LINE_LENGTH, Match, first_and_last
from trainmark.interop.logs.windows import OUTLIER, START_UP, WindowedRun, Windows

_RATE_GROUPS = ("job_rate", "rank_rate", "rate")
_MAX_STALL_SHARE = 0.2  # of the lines; more are likelier to be another kind of line
_FIRST_LINES = 1024  # whose step numbers show whether one process printed them

# All that may be one number, however it is written.
_DIGITS = re.compile(
    r"(?:(?<![\w)\]-])[-+])?(?:(?<![\w.])\.)?\d+(?:[.,_'\u2019\u202f]\d+)*"
    r"(?:[eE][-+]?\d+)?(?:[kKMG]\b)?"
)
_NUMBER = re.compile(
    r"([-+]?(?:[1-9]\d{0,2}(?:[,_'\u2019\u202f]\d{3})+|\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)([kKMG]?)"
)
# Nearly every capture is this: a whole plain number, with no unit of time after it.
_PLAIN = re.compile(
    r"(?<![\d.,_'\u2019\u202feE+-])(?:\d+\.\d+|\d+(?! \d))(?=$|, | (?![mnuµ]?s\b|sec))"
)
_MULTIPLES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_TIME_UNIT = re.compile(r" ?(?:[mnuµ]?s|secs?|seconds?)\b(?![:=])")
_TQDM_SLOW = re.compile(r"(?<![\d.])([1-9]\d*\.\d+)s/( ?\w+)(?=[,\]])")
_BARE_STEP = re.compile(r" *(\d{1,9})[ \t](?!\d+:)")  # not a date or a Unix time
_EPOCH = re.compile(r"epoch[\s:=#\[]*(\d{1,15})(?!\.?\d)", re.I)
_STEP = re.compile(
    r"(?<![a-z/])(?:steps?|iter(?:ation)?|batch)[\s:=#\[]*(\d{1,15})(?!\.?\d)"
    r"|(?<![\d/.])(\d{1,15})/ *\d+(?![\d/.])",
    re.I,
)


class Position(NamedTuple):
    """How far the program says that it has come. Either part may be empty."""

    epoch: tuple[int, ...]
    step: tuple[int, ...]


def _position(found: Match) -> Position:
    line = found.string
    epoch = tuple(map(int, _EPOCH.findall(line)))
    if "step" in found.re.groupindex:
        return Position(epoch, tuple(map(int, re.findall(r"\d{1,15}", found["step"] or ""))))
    steps = _STEP.findall(_EPOCH.sub("", line))
    if not steps and (bare := _BARE_STEP.match(line)) and bare.span(1) not in found.regs[1:]:
        return Position(epoch, (int(bare[1]),))
    return Position(epoch, tuple(int(named or counted) for named, counted in steps))


@dataclass
class Lines:
    """The matching lines of one process, or of all whose lines look alike."""

    windows: Windows = field(default_factory=lambda: Windows(long_start_up=True))
    first: list[tuple[Position, float]] = field(default_factory=list)
    _endings: list[int] = field(default_factory=list)  # hashes of what follows `first`'s rates
    start_ups: int = 0  # of later epochs
    last: list[tuple[Match, float]] = field(default_factory=list)

    def add(self, rows: list[tuple[Match, float]]) -> None:
        for found, rate in rows[: _FIRST_LINES - len(self.first)]:
            self.first.append((_position(found), rate))
            self._endings.append(hash(found.string[found.end(found.lastindex or 0) :]))
        known, rows = len(self.last), self.last + rows
        self.last = rows[-2:]
        rates = np.array([rate for _, rate in rows])
        halved = (rates[1:] * START_UP < rates[:-1]) & (rates[1:] > 0)
        slower: list[int] = (1 + np.flatnonzero(halved)).tolist()
        start_ups = [i for i in slower if i >= known and _starts_epoch(rows[max(i - 2, 0) : i + 1])]
        self.start_ups += len(start_ups)
        rates = np.delete(rates, start_ups)[known:]
        self.windows.add(np.ones(len(rates)), np.ones(len(rates)), 1 / rates)

    @property
    def always_advance(self) -> bool:
        """Which several ranks' lines cannot do."""
        if len(self.first) == 1:  # unless one wrote before the other had ended its line
            found, _ = self.last[0]
            return len(found.re.findall(found.string)) == 1
        return all(a < b for (a, _), (b, _) in pairwise(self.first))

    @property
    def steps_repeat(self) -> bool:
        """Two log handlers repeat steps too, but each time with the same, changing figures."""
        lines = [(*line, ending) for line, ending in zip(self.first, self._endings, strict=True)]
        pairs = [(a, b) for a, b in pairwise(lines) if a[0].step and a[0] == b[0]]
        copies = all(a == b for a, b in pairs) and len({rate for _, rate in self.first}) > 1
        return len(self.first) / 3 < len(pairs) < len(self.first) - 1 and not copies

    @property
    def slow_period(self) -> int | None:
        """If the first line is slow, and so is every nth, and no step number explains it."""
        slow, rate = [index + 1 for index in self.windows.first_slow], self.windows.rate
        position, first = self.first[0]
        if position.step or not (slow and rate and first < rate):
            return None
        recurs = len(slow) > 1 or len(self.first) == 2 * slow[0]
        return slow[0] if recurs and slow == [slow[0] * (n + 1) for n in range(len(slow))] else None


def _wording(line: str) -> str:
    return re.sub(r"[\d\s.,]+", "", line)


def _starts_epoch(rows: list[tuple[Match, float]]) -> bool:
    """Of the last row. Where an epoch is a single line, that line is no start-up."""
    *earlier, before, now = (_position(found) for found, _ in rows)
    new_epoch = any(each.epoch == before.epoch != now.epoch for each in earlier)
    return new_epoch or (bool(now.step) and now.step < before.step)


class UserPattern(WindowedRun):
    markers = ("",)
    unit = "samples"

    def __init__(self, pattern: re.Pattern[str]) -> None:
        super().__init__()
        self._pattern, names = pattern, pattern.groupindex
        self._group = next(
            (name for name in _RATE_GROUPS if name in names),
            2 if names.get("step") == 1 and pattern.groups > 1 else 1,
        )
        self._kinds: dict[LineKind, dict[str, Lines]] = {}
        self._lines: dict[str, Lines] = {}  # by rank, of the kind that is measured
        self._commas_group_digits = bool(re.search(r"\[(?!\^)[^\]]*,[^\]]*\]", pattern.pattern))
        self._ambiguous: str | None = None
        self.spec["pattern"] = pattern.pattern

    def find_rows(self, text: str, start: int, end: int) -> list[Match]:
        lines = [line[-MAX_LINE_LENGTH:] for line in text[start:end].split("\n") if line]
        search = self._search_tqdm if re.search(r"\.\d+s/", text) else self._pattern.search
        rows = [found for found in map(search, lines) if found and found[self._group]]
        if rows and rank_label(self._without_figures(rows[0])):
            # A pattern that picks one rank's lines does not make them the job's.
            wording = _wording(rows[0].string)
            for line in lines[: _FIRST_LINES // 4]:
                if not self._pattern.search(line) and _wording(line) == wording:
                    self.ranks.record(line)
        return rows

    def _search_tqdm(self, line: str) -> Match | None:
        """Below 1 it/s, tqdm prints s/it, which a pattern for it/s would pass over."""
        as_rate = _TQDM_SLOW.sub(lambda slow: f"{1 / float(slow[1]):.9f}{slow[2]}/s", line)
        return self._pattern.search(as_rate) or self._pattern.search(line)

    def rows(self, rows: list[Match]) -> int:
        by_kind = defaultdict(list)
        for found in rows:
            by_kind[line_kind(found, self._group)].append(found)
        for kind, own in by_kind.items():
            self._add(own, self._kinds.setdefault(kind, defaultdict(Lines)))
        return len(rows)

    def _add(self, rows: list[Match], lines: dict[str, Lines]) -> None:
        by_rank = defaultdict(list)
        if self._group in ("job_rate", "rank_rate"):
            for found in rows:
                rank = self.ranks.record(self._without_figures(found))
                by_rank[rank].append((found, self._rate(found)))
        else:
            by_rank[""] = [(found, self._rate(found)) for found in rows]
            for found in first_and_last(rows):
                self.ranks.record(self._without_figures(found))
        for rank, own in by_rank.items():
            lines[rank].add(own)

    def _without_figures(self, found: Match) -> str:
        """The line without its rate and any named step, so that neither is taken for a rank."""
        line, groups = found.string, {self._group, *found.re.groupindex.keys() & {"step"}}
        for start, end in map(found.span, groups):
            line = line[:start] + "?" * (end - start) + line[end:] if start >= 0 else line
        return line

    def _rate(self, found: Match) -> float:
        start, end = found.span(self._group)
        if (plain := _PLAIN.match(found.string, start)) and plain.end() == end:
            return float(plain[0])
        try:
            return self._whole_number(found.string, start, end)
        except ValueError as cause:
            self.withhold_rate(f"--pattern captured {found[self._group][:40]!r}, {cause}.")
            return math.nan

    def _whole_number(self, line: str, start: int, end: int) -> float:
        """The number that the capture lies in. ValueError says why there is none."""
        capture, source = line[start:end], self._pattern.pattern
        start, end = end - len(capture.lstrip()), start + len(capture.rstrip(" \t.,;"))
        digits = next((each for each in _DIGITS.finditer(line) if each.end() >= end), None)
        if not digits or not digits.start() <= start < end:
            raise ValueError("which is not a number")
        left, right = digits.span()
        # Commas that no single number can have are those of a CSV, as is one put before the group.
        is_number = re.fullmatch(r"[\d.]+,\d+", digits[0]) or _NUMBER.fullmatch(digits[0])
        is_csv = "," in source and not is_number
        if is_csv or ",(" in source:
            left = max(left, line.rfind(",", left, start) + 1)
        if is_csv and "," in line[end:right]:
            right = line.index(",", end)
        text = line[left:right]
        number = _NUMBER.fullmatch(text)
        if not number or (line[end:right].startswith(",") and ")," in source):
            raise ValueError(f"but {text[:40]!r} can be read in several ways. Print it as 1234.5")
        if _TIME_UNIT.match(line, right):
            raise ValueError(IS_A_TIME)
        if re.fullmatch(r"\d{1,3} \d{3}[.,]\d", line[left : right + 6]):
            raise ValueError("which a space may have cut short. Print the rate as 1234.5")
        if not self._commas_group_digits and "," in text:
            # A decimal point on the line, or a second comma, shows that it is no decimal comma.
            self._commas_group_digits = text.count(",") > 1 or bool(re.search(r"\d\.\d", line))
            self._ambiguous = self._ambiguous or text
        return float(re.sub(r"[^\d.eE+-]", "", number[1])) * _MULTIPLES[number[2]]

    def _choose_kind(self) -> None:
        training = [kind for kind in self._kinds if not kind.is_evaluation]
        if 0 < len(training) < len(self._kinds):
            self.notes.append("Validation and test lines were left out.")
        kind, *others = training or self._kinds
        self.unit, self._lines = kind.unit, self._kinds[kind]
        if kind.problem:
            self.withhold_rate(f"--pattern captured {self._example(kind)}, {kind.problem}.")
        elif others:
            self.withhold_rate(
                f"--pattern matches different kinds of figure: {self._example(kind)} and "
                f"{self._example(others[0])}. Add words to it, so that it matches only one kind."
            )
        elif kind.per_device and self._group not in ("job_rate", "rank_rate"):
            self.withhold_rate(
                f"--pattern captured {self._example(kind)}, which is not the whole job's rate. "
                r"Name its group (?P<rank_rate>[\d.]+) if it is one rank's whole rate, or "
                r"(?P<job_rate>[\d.]+) if the job has one device. Otherwise print the job's rate."
            )

    def _example(self, kind: LineKind) -> str:
        found, _ = next(iter(self._kinds[kind].values())).last[-1]
        start = found.string.rfind(" ", 0, max(found.start(self._group) - 30, 0)) + 1
        return repr(found.string[start : found.end()][-80:])

    def close(self) -> None:
        self._choose_kind()
        for lines in self._lines.values():
            if len(lines.first) == 1:  # a total
                lines.windows.start_up = np.zeros(3)
                lines.windows.add(1, 1, np.divide(1, lines.first[0][1]))
            lines.windows.close()
            self.ranks.steps_repeat |= lines.steps_repeat

    def conclude(self) -> None:
        self.amounts_unknown()
        self.steps_unknown()
        if self._ambiguous and not self._commas_group_digits:
            self.withhold_rate(
                f"The comma in {self._ambiguous!r} may mark thousands or decimals. "
                r"If it marks thousands, capture the rate with ([\d,]+)."
            )
        lines, *others = self._lines.values()
        self.windows = lines.windows
        if others and self.ranks.labelled <= len(others):
            self.withhold_rate(
                "It is not clear which rank printed each line. Make --pattern match only lines "
                r"that name their rank, and capture any step that starts a line with (?P<step>\d+)."
            )
        if self._group == "rank_rate":
            self._add_up_ranks()
        elif self._group != "job_rate":
            self._require_one_process(lines)
        for each in (lines, *others):
            self._check_slow_lines(each)
        for each in others:
            self.check_windows(each.windows)
        if self._group == "job_rate":
            for each in others:
                self.cross_check(self.rate, each.windows.rate, "one rank's lines", "another's")
        super().conclude()
        if len(lines.first) == 1:
            self.notes.append("One line matched, so its rate is taken as the run's total.")
        elif self.rate:
            self.notes.append(f"Measured over {self.windows.count:,} window(s) after the start-up.")

    def _require_one_process(self, lines: Lines) -> None:
        evidence = self.ranks.several_printed()
        if not (evidence or lines.always_advance or self.ranks.labelled):
            evidence = self.ranks.several_launched()
        if evidence:
            self.withhold_rate(
                f"{evidence} Say whose rate a line gives, by naming the pattern's group: "
                r"(?P<rank_rate>[\d.]+) for one rank's, or (?P<job_rate>[\d.]+) for the job's."
            )

    def _add_up_ranks(self) -> None:
        ranks, rates = self.ranks, [lines.windows.rate for lines in self._lines.values()]
        count = max(ranks.launched or 0, ranks.labelled if ranks.labelled > 1 else 0)
        # Steps that repeat under one label show that it is a host's, with several ranks.
        if not count or (ranks.steps_repeat and (count == 1 or count != ranks.launched)):
            self.withhold_rate(
                "rank_rate needs the number of ranks, and neither the command nor the lines give "
                "it. Start each line with its rank, as `[rank3]`, `srun --label` and "
                "`mpirun --tag-output` do, or print the job's rate."
            )
        elif known := [rate for rate in rates if rate]:
            self.scale = count * sum(known) / len(known) / known[0]
            self.notes.append(f"The rate is that of {count:,} rank(s) together.")

    def _check_slow_lines(self, lines: Lines) -> None:
        windows = lines.windows
        if windows.slow > max(1, windows.count * _MAX_STALL_SHARE):
            self.withhold_rate(
                f"{windows.slow:,} of {windows.count:,} lines are over {OUTLIER} times as slow as "
                "the rest. Make --pattern match only one kind of line."
            )
        elif period := lines.slow_period:
            self.withhold_rate(
                f"One line in every {period:,} is slow, as the first is. They may be each epoch's "
                "start-up, or stalls. Print the step on each line, or name it with "
                r"(?P<step>\d+) in --pattern."
            )
        if lines.start_ups:
            self.notes.append(f"{lines.start_ups:,} later epochs' start-up line(s) were left out.")
