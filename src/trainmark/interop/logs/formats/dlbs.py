"""HPE's Deep Learning Benchmarking Suite: lines of `__name__=value`."""

from trainmark.interop.logs.run import (
    NUMBER,
    PAD,
    PRECISIONS,
    AnotherRun,
    Match,
    TrainingRun,
    on,
    whole_number,
)

_TEXT = rf'__{PAD}={PAD}"?([^"\n]{{0,200}})'


class Dlbs(TrainingRun):
    marks = ("__exp.", "__results.")
    wraps = ("tf_cnn_benchmarks",)

    def __init__(self) -> None:
        super().__init__()
        self._total: float | None = None
        self._milliseconds: float | None = None
        self._given: dict[str, str] = {}

    @on(rf"__exp\.(model|framework|phase|dtype|replica_batch|effective_batch|num_gpus){_TEXT}")
    def parameter(self, match: Match) -> None:
        if self.measured and match[1] in self._given:
            raise AnotherRun
        self._given[match[1]] = match[2].strip()

    @on(rf"__results\.throughput__{PAD}={PAD}\"?({NUMBER})")
    def total(self, match: Match) -> None:
        self._total = self.only_total(self._total, float(match[1]))

    @on(rf"__results\.time__{PAD}={PAD}\"?({NUMBER})")
    def step_time(self, match: Match) -> None:
        if self.measured and self._milliseconds not in (None, float(match[1])):
            raise AnotherRun
        self._milliseconds = float(match[1])

    @on(rf"status(?:(?<=__exp\.status)|(?<=__results\.status)){_TEXT}")
    def status(self, match: Match) -> None:
        self.recognised = True
        if match[1].strip() == "failure":
            self.measured = True
            self.fail("invalid", "DLBS reports that the benchmark failed.")

    def conclude(self) -> None:
        given = self._given
        self.spec |= {
            "model": given.get("model"),
            "framework": given.get("framework"),
            "batch_size": whole_number(given.get("replica_batch")),
            "global_batch_size": whole_number(given.get("effective_batch")),
            "devices": whole_number(given.get("num_gpus")),
            "precision": PRECISIONS.get(given.get("dtype", "")),
            "forward_only": {"inference": True, "training": False}.get(given.get("phase", "")),
        }
        self.conclude_with(self._total, "__results.throughput__")
        if self._milliseconds and (batch := self.spec["global_batch_size"]):
            by_time = batch * 1000 / self._milliseconds
            self.check(self.rate, by_time, "its throughput", "its batch and step time", rounding=1)
