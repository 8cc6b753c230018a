"""nccl-tests: a sweep of sizes that ends in the average bus bandwidth."""

import re

from trainmark.interop.logs.run import COUNT, GAP, NUMBER, PAD, Match, Run, on


class NcclTests(Run):
    marks = ("Collective test starting", " minBytes ", "Avg bus bandwidth")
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
        self._average = self.only_total(self._average, float(match[1]))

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
            self.check(self.rate, self._sum / self._rows, "its average", "its rows", rounding=0.01)
        if self._average:
            self.metric("bus_bandwidth", self._average, "GB/s", "higher")
            self.notes.append("The throughput is the log's average bus bandwidth over all sizes.")
        if not self.spec["collective"]:
            self.notes.append("The log does not name its collective.")
