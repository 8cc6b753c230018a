"""Hardware benchmarks' logs: bandwidthTest, HPCG, nccl-tests and SHOC's Stencil2D."""

import math
import re
from dataclasses import dataclass

from trainmark.interop.logs.run import (
    COUNT,
    GAP,
    NUMBER,
    PAD,
    LogRun,
    Match,
    NewRunStarts,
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


class BandwidthTest(LogRun):
    """CUDA's bandwidthTest, as tables or as CSV."""

    markers = ("CUDA Bandwidth Test", "bandwidthTest-", " Bandwidth, ")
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
        self._start_new_run_if_ended()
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
        self._start_new_run_if_ended()
        self.recognised = self.measured = True
        self.spec["devices"] = int(match["devices"])
        if match[2]:
            self.spec["pinned"] = "Pinned" in match[2]
        sweep = self._sweeps.setdefault(DIRECTIONS[match[1]], Sweep(match[4]))
        size, seconds, bandwidth = int(match["size"]), float(match["time"]), float(match[3])
        sweep.add(size, bandwidth)
        if seconds >= SHORTEST_TIME:
            by_time = size / seconds / 1e9 / UNITS[match[4]][1]
            self.cross_check(bandwidth, by_time, "a bandwidth", "its size and time", rounding=0.06)

    @on("Result = (PASS|FAIL)")
    def verdict(self, match: Match) -> None:
        self._ended, self._table = self.recognised, None
        if match[1] == "FAIL" and self.recognised:
            self.fail("invalid", "bandwidthTest reports FAIL.")

    def _start_new_run_if_ended(self) -> None:
        if self._ended:
            raise NewRunStarts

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


class Hpcg(LogRun):
    """HPCG: the reference code's report, and the output of NVIDIA's binary."""

    markers = ("HPCG-Benchmark", "HPCG result is", "start of application", " GB/s Effective)")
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
        self._rating = self.single_total(self._rating, float(match[1]))
        self._each = float(match[2]) if match[2] else None

    @on(rf"HPCG result is VALID with a GFLOP/s rating of{PAD}[=:]?{PAD}({NUMBER})")
    def reference_rating(self, match: Match) -> None:
        self._rating = self.single_total(self._rating, float(match[1]))

    @on(rf"HPCG result is{PAD}[=:]?{PAD}INVALID")
    def invalid(self, _: Match) -> None:
        self.recognised = self.measured = True
        self.fail("invalid", "HPCG reports that its result is INVALID.")

    def conclude(self) -> None:
        self.conclude_with(self._rating, "rating")
        if self._each and (count := self._processes):
            self.cross_check(
                self.rate, self._each * count, "its rating", "its processes", count * 0.05
            )


class NcclTests(LogRun):
    """nccl-tests: a sweep of sizes that ends in the average bus bandwidth."""

    markers = ("Collective test starting", " minBytes ", "Avg bus bandwidth")
    # A size's time, algbw, busbw and errors, out of place and then in place.
    row = re.compile(
        rf"(?<![^\s:])({COUNT}){GAP}{COUNT}{GAP}[a-z]\w+(?:{GAP}[a-z]+)?(?:{GAP}-?\d+)?"
        + rf"{GAP}{NUMBER}{GAP}\d+\.\d+{GAP}(\d+\.\d+){GAP}\S+" * 2
    )
    benchmark = "collective"
    unit = "GB"

    def __init__(self) -> None:
        super().__init__()
        self.spec["collective"] = None
        self._average: float | None = None
        self._sizes: set[int] = set()
        self._rows, self._sum = 0, 0.0

    @on(r"Collective test starting: (?:\S*/)?(\w{1,40}?)_perf", begins_run=True)
    def collective(self, match: Match) -> None:
        self.spec["collective"] = match[1]
        self.benchmark = match[1].replace("_", "")

    @on(rf"nGpus {COUNT} minBytes ({COUNT}) maxBytes ({COUNT})", begins_run=True)
    def heading(self, match: Match) -> None:
        self.recognised = True
        self.spec |= {"min_bytes": int(match[1]), "max_bytes": int(match[2])}

    @on(rf"Rank{GAP}({COUNT}){GAP}(?:Group{GAP}\d+{GAP})?Pid")
    def rank(self, match: Match) -> None:
        self.spec["devices"] = max(self.spec.get("devices", 0), int(match[1]) + 1)

    @on(rf"Out of bounds values{PAD}:{PAD}({COUNT})")
    def wrong_values(self, match: Match) -> None:
        if int(match[1]):
            self.fail("invalid", f"nccl-tests found {match[1]} wrong value(s).")

    @on(rf"Avg bus bandwidth{PAD}:{PAD}({NUMBER})")
    def average(self, match: Match) -> None:
        self._average = self.single_total(self._average, float(match[1]))

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        if self._average is not None:
            return 0
        sizes = self._sizes | {int(size) for size, _, _ in rows}
        self._sizes = {min(sizes), max(sizes)}
        self._rows += len(rows)
        self._sum += sum(float(first) + float(second) for _, first, second in rows) / 2
        return len(rows)

    def _has_every_size(self) -> bool:
        """An excerpt's rows need not have the whole sweep's average."""
        least, most = self.spec.get("min_bytes", -1), self.spec.get("max_bytes", 0)
        return bool(self._sizes) and min(self._sizes) <= least and max(self._sizes) * 2 > most

    def conclude(self) -> None:
        self.conclude_with(self._average, "Avg bus bandwidth")
        if self._has_every_size():
            self.cross_check(
                self.rate, self._sum / self._rows, "its average", "its rows", rounding=0.01
            )
        if self._average:
            self.metric("bus_bandwidth", self._average, "GB/s", "higher")
            self.notes.append("The throughput is the log's average bus bandwidth over all sizes.")
        if not self.spec["collective"]:
            self.notes.append("The log does not name its collective.")


class Stencil2D(LogRun):
    """SHOC's Stencil2D: a table with a median for each precision."""

    markers = ("Running single precision test", "Performing stencil operation", "P_Sten2D")
    benchmark = "stencil2d"
    unit = "GFLOP"

    def __init__(self) -> None:
        super().__init__()
        self._medians: dict[str, float] = {}

    @on("Performing stencil operation", begins_run=True)
    def heading(self, _: Match) -> None:
        self.recognised = True

    @on(r" validation error(?<!\b0 validation error)(?<=\d validation error)")
    def errors(self, _: Match) -> None:
        self.fail("invalid", "Stencil2D reports validation errors.")

    # Under MPI the row of medians is one of five; alone, it is the only one.
    @on(
        rf"P_Sten2D(?<=([SD])P_Sten2D)(?:\(median\))?(?:\(\*\))?{GAP}"
        rf"({COUNT}):({COUNT}x{COUNT})\S*{GAP}GFLOPS{GAP}({NUMBER})"
    )
    def median(self, match: Match) -> None:
        precision = "fp64" if match[1] == "D" else "fp32"
        self._medians[precision] = self.single_total(self._medians.get(precision), float(match[4]))
        self.spec |= {"sweeps": int(match[2]), "grid": match[3]}

    def conclude(self) -> None:
        for precision, median in self._medians.items():
            self.metric(f"throughput_{precision}", median, "GFLOP/s", "higher")
        self.spec["precision"] = max(self._medians, default=None)
        self.conclude_with(self._medians.get(self.spec["precision"]), "Sten2D")
