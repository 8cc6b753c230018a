"""nccl-tests: a sweep of sizes that ends in the average bus bandwidth."""

from trainmark.results.logs.run import COUNT, GAP, NUMBER, PAD, Match, Run, on


class NcclTests(Run):
    marks = ("Collective test starting", " minBytes ", "Avg bus bandwidth")
    benchmark = "allreduce"
    unit = "GB"

    def __init__(self) -> None:
        super().__init__()
        self._average: float | None = None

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

    def conclude(self) -> None:
        self.conclude_with(self._average, "Avg bus bandwidth")
        if self._average:
            self.metric("bus_bandwidth", self._average, "GB/s", "higher")
            self.notes.append("The throughput is the log's average bus bandwidth over all sizes.")
        if "collective" not in self.spec:
            self.notes.append("The log does not name its collective; all-reduce is assumed.")
