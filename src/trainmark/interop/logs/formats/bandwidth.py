"""CUDA's bandwidthTest, as tables or as CSV."""

import re
from dataclasses import dataclass

from trainmark.interop.logs.run import (
    COUNT,
    GAP,
    NUMBER,
    PAD,
    AnotherRun,
    Match,
    Run,
    line_before,
    on,
)

DIRECTIONS = {"H2D": "host_to_device", "D2H": "device_to_host", "D2D": "device_to_device"}
# What each printed unit is, and its size in GB/s. The builds that print MB mean 2**20 bytes.
UNITS = {"MB/s": ("MiB/s", 2**20 / 1e9), "GB/s": ("GB/s", 1.0)}
SHORTEST_TIME = 1e-4  # seconds; a shorter one is printed with too few digits to check by


@dataclass
class Sweep:
    unit: str
    largest: int = 0
    sizes: int = 0
    total: float = 0.0
    peak: float = 0.0

    def add(self, size: int, bandwidth: float) -> None:
        if size > self.largest:  # sizes only grow, so any other row is printed again
            self.largest, self.sizes, self.total = size, self.sizes + 1, self.total + bandwidth
            self.peak = max(self.peak, bandwidth)


class BandwidthTest(Run):
    marks = ("CUDA Bandwidth Test", "bandwidthTest-", " Bandwidth, ")
    row = re.compile(rf"(?<![\d.])(\d{{4,15}}){GAP}({NUMBER}){PAD}$", re.M)
    benchmark = "bandwidth"
    unit = "GB"

    def __init__(self) -> None:
        super().__init__()
        self._sweeps: dict[str, Sweep] = {}
        self._direction: str | None = None
        self._table: Sweep | None = None
        self._ended = False

    @on(r"CUDA Bandwidth Test\]", begins_run=True)
    def heading(self, _: Match) -> None:
        self.recognised = True

    @on(r"Device \d{1,3}: (.{1,100})")
    def device(self, match: Match) -> None:
        self.spec.setdefault("device_name", match[1].strip())

    @on(rf" to (Host|Device) Bandwidth, ({COUNT}) Device")
    def direction(self, match: Match) -> None:
        source = "host" if line_before(match).endswith("Host") else "device"
        self._direction, self._table = f"{source}_to_{match[1].lower()}", None
        self._refuse_after_end()
        self.spec["devices"] = int(match[2])

    @on(r" Memory Transfers")
    def memory(self, match: Match) -> None:
        if not self._sweeps:
            self.spec["pinned"] = line_before(match).endswith("PINNED")

    @on(r"Bandwidth ?\(([MG]B/s)\)")
    def table(self, match: Match) -> None:
        if self._direction:
            self._table = self._sweeps.setdefault(self._direction, Sweep(match[1]))

    @on(
        rf"bandwidthTest-(H2D|D2H|D2D)([-\w]{{0,40}}), Bandwidth = ({NUMBER}) ([MG]B/s), "
        rf"Time = (?P<time>{NUMBER}) s, Size = (?P<size>{COUNT}) bytes, "
        rf"NumDevsUsed = (?P<devices>{COUNT})"
    )
    def csv_row(self, match: Match) -> None:
        self._refuse_after_end()
        self.recognised = self.measured = True
        self.spec["devices"] = int(match["devices"])
        if match[2]:
            self.spec["pinned"] = "Pinned" in match[2]
        sweep = self._sweeps.setdefault(DIRECTIONS[match[1]], Sweep(match[4]))
        size, seconds, bandwidth = int(match["size"]), float(match["time"]), float(match[3])
        sweep.add(size, bandwidth)
        if seconds >= SHORTEST_TIME:
            by_time = size / seconds / 1e9 / UNITS[match[4]][1]
            self.check(bandwidth, by_time, "a bandwidth", "its size and time", rounding=0.06)

    @on("Result = (PASS|FAIL)")
    def verdict(self, match: Match) -> None:
        self._ended, self._table = self.recognised, None
        if match[1] == "FAIL" and self.recognised:
            self.fail("invalid", "bandwidthTest reports FAIL.")

    def _refuse_after_end(self) -> None:
        if self._ended:
            raise AnotherRun

    def find_rows(self, text: str, start: int, end: int) -> list[tuple[str, str]]:
        return super().find_rows(text, start, end) if self._table else []

    def rows(self, rows: list[tuple[str, str]]) -> int:
        assert self._table
        for size, bandwidth in rows:
            self._table.add(int(size), float(bandwidth))
        return len(rows)

    def conclude(self) -> None:
        sweeps = {name: sweep for name, sweep in self._sweeps.items() if sweep.sizes}
        if not (self._ended and sweeps):
            self.fail("incomplete", "The log lacks its bandwidths or its `Result =` line.")
        for name, sweep in sweeps.items():
            unit, gigabytes = UNITS[sweep.unit]
            self.metric(name, sweep.peak, unit, "higher")
            if sweep.sizes > 1:
                self.metric(f"{name}_mean", sweep.total / sweep.sizes, unit, "higher")
            if "throughput" not in self.metrics:
                self.throughput(sweep.peak * gigabytes)
                self.metric("sizes", sweep.sizes, "sizes")
                self.spec["direction"] = name
                self.notes.append(f"The throughput is the peak {name.replace('_', ' ')} bandwidth.")
