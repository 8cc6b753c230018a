"""HPCG: the reference code's report, and the output of NVIDIA's binary."""

import math
import re

from trainmark.interop.logs.run import COUNT, GAP, NUMBER, PAD, Match, Run, line_before, on


class Hpcg(Run):
    marks = ("HPCG-Benchmark", "HPCG result is", "start of application", " GB/s Effective)")
    benchmark = "hpcg"
    unit = "GFLOP"

    def __init__(self) -> None:
        super().__init__()
        self._rating: float | None = None
        self._each: float | None = None  # process's share of it
        self._processes: int | None = None

    @on(r"start of application \(\d+ OMP", begins_run=True)
    def nvidia_heading(self, _: Match) -> None:
        self.recognised = True

    @on(rf"HPCG-Benchmark(?:{PAD}$| version)", begins_run=True)
    def reference_heading(self, _: Match) -> None:
        self.recognised = True

    @on(" local domain")
    def nvidia_domain(self, match: Match) -> None:
        if grid := re.search(r"\d+x\d+x\d+$", line_before(match)[-40:]):
            self.spec["local_grid"] = grid[0]

    @on(" process grid")
    def nvidia_processes(self, match: Match) -> None:
        if grid := re.search(r"(\d+)x(\d+)x(\d+)$", line_before(match)[-40:]):
            self._processes = math.prod(map(int, grid.groups()))

    @on(rf"Global n([xyz])[=:]{PAD}({COUNT})")
    def reference_domain(self, match: Match) -> None:
        self.spec[f"global_n{match[1]}"] = int(match[2])

    @on(rf"final ={PAD}({NUMBER}){GAP}GF \((?:[^)\n]*\){GAP}({NUMBER}) GF_per)?")
    def nvidia_rating(self, match: Match) -> None:
        self._rating = self.only_total(self._rating, float(match[1]))
        self._each = float(match[2]) if match[2] else None

    @on(rf"HPCG result is VALID with a GFLOP/s rating of{PAD}[=:]?{PAD}({NUMBER})")
    def reference_rating(self, match: Match) -> None:
        self._rating = self.only_total(self._rating, float(match[1]))

    @on(rf"HPCG result is{PAD}[=:]?{PAD}INVALID")
    def invalid(self, _: Match) -> None:
        self.recognised = self.measured = True
        self.fail("invalid", "HPCG reports that its result is INVALID.")

    def conclude(self) -> None:
        self.conclude_with(self._rating, "rating")
        if self._each and (count := self._processes):
            self.check(self.rate, self._each * count, "its rating", "its processes", count * 0.05)
