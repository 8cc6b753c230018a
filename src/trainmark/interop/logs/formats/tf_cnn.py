"""The logs of tf_cnn_benchmarks, and of DLBS, which wraps it."""

import re
import statistics

import numpy as np

from trainmark.core.serialization import to_json
from trainmark.interop.logs.run import (
    COUNT,
    GAP,
    NUMBER,
    PAD,
    PRECISIONS,
    Match,
    NewRunStarts,
    TrainingRun,
    line_before,
    on,
    whole_number,
)
from trainmark.interop.logs.windows import StepTracker

MAX_TOTALS = 4096
SAME_TOTAL = 0.01  # ranks time the same steps with their own clocks
# The running mean leaves out checkpoints, which the total counts, and the last few steps.
SLOWEST_TOTAL, FASTEST_TOTAL, UNPRINTED_STEPS = 0.5, 1.25, 9
# `10 images/sec: 215.0 +/-` in reverse. The step comes before the words that can be found fast.
_ROW_REVERSED = re.compile(r"-/\+ (\S{1,30}) :ces/segami[ \t]+(\d{1,15})")
_LOSS = re.compile(rf"jitter = [^)\n]{{0,40}}\){GAP}({NUMBER})")

_TEXT = rf'__{PAD}={PAD}"?([^"\n]{{0,200}})'


class TfCnn(TrainingRun):
    """tf_cnn_benchmarks: a heading, running means, and a total that every worker prints."""

    markers = ("TensorFlow:  ", "images/sec:")

    def __init__(self) -> None:
        super().__init__()
        self._totals: list[float] = []
        self._running: float | None = None
        self._last_loss: Match | None = None
        self._several_workers = self._is_horovod = False
        self._ends_without_total = False
        self._progress = StepTracker()

    @on(rf"TensorFlow:{GAP}(\d[\w.]*)", begins_run=True)
    def version(self, match: Match) -> None:
        self.spec["framework"] = "tensorflow"
        self.software["tensorflow"] = match[1]

    def _heading(self, **values: object) -> None:
        if not self.measured:  # later, such a line is some other program's
            self.spec |= values

    @on(rf"Model:{GAP}(\S{{1,100}})")
    def model(self, match: Match) -> None:
        self._heading(model=match[1])

    @on(rf"Dataset:{GAP}(\w{{1,100}})( \(synthetic\))?")
    def dataset(self, match: Match) -> None:
        self._heading(dataset=match[1], synthetic=bool(match[2]))

    @on(rf"Mode:{GAP}(?:BenchmarkMode\.)?(?i:(forward|eval)|train)")
    def mode(self, match: Match) -> None:
        self._heading(forward_only=bool(match[1]))

    @on(rf"Batch size:{GAP}({COUNT}) global")
    def global_batch(self, match: Match) -> None:
        self._heading(global_batch_size=int(match[1]))

    @on(" per device")
    def batch(self, match: Match) -> None:
        if size := re.search(rf"({COUNT})(?:\.0)?$", line_before(match)[-20:]):
            self._heading(batch_size=int(size[1]))

    @on(rf"Devices:{GAP}\[(.*)\]")
    def devices(self, match: Match) -> None:
        self._heading(
            device="gpu" if "gpu" in match[1].lower() else "cpu", devices=match[1].count(",") + 1
        )
        self._is_horovod |= "horovod" in match[1]
        self._several_workers |= "job:" in match[1] or self._is_horovod

    @on(rf"Data format:{GAP}(N[CHW]{{3}})")
    def layout(self, match: Match) -> None:
        self._heading(layout=match[1].lower())
        self.recognised = True

    @on(rf"Optimizer:{GAP}(\w{{1,100}})")
    def optimizer(self, match: Match) -> None:
        self._heading(optimizer=match[1])

    @on("Done with training")
    def trained_with_evaluations(self, _: Match) -> None:
        self._ends_without_total = True

    @on(rf"total images/sec:{PAD}({NUMBER})")
    def total(self, match: Match) -> None:
        total = float(match[1])
        one_job = self._several_workers or self._progress.repeats
        if self._totals and not one_job and abs(total - self._totals[0]) > SAME_TOTAL * total:
            raise NewRunStarts
        self.recognised = self.measured = True
        if len(self._totals) < MAX_TOTALS:
            self._totals.append(total)

    @on(rf"jitter = [^)\n]{{0,40}}\){GAP}-?(?i:nan|inf)\b")
    def step_loss_not_finite(self, match: Match) -> None:
        self.loss_not_finite(match)

    def find_rows(self, text: str, start: int, end: int) -> list[tuple[str, str]]:
        last = text.rfind("jitter = ", start, end)
        self._last_loss = _LOSS.match(text, last) if last >= 0 else None
        return _ROW_REVERSED.findall(text[start:end][::-1])[::-1]

    def rows(self, rows: list[tuple[str, str]]) -> int:
        steps = np.array([float(step[::-1]) for _, step in rows])
        _, count = self._progress.advance(steps, np.array([hash(rate) for rate, _ in rows], float))
        if self._several_workers:  # one may lag behind; another run would have its own heading
            count = len(rows)
        if count and re.fullmatch(NUMBER, rate := rows[count - 1][0][::-1]):
            self._running = float(rate)
        if count == len(rows) and self._last_loss and not self.spec.get("forward_only"):
            self.metric("loss", to_json(float(self._last_loss[1])), "nats", "lower")
        elif count:
            self.metrics.pop("loss", None)
        return count

    def _workers(self) -> int | None:
        """How many share the job's batch. A running figure is one worker's."""
        job, each, devices = map(self.spec.get, ("global_batch_size", "batch_size", "devices"))
        if not (job and each and devices):
            return None
        return max(1, int(job // (each if self._is_horovod else each * devices)))

    def conclude(self) -> None:
        workers = self._workers()
        if workers == 1 and not self._several_workers and self._progress.several_printed:
            self.withhold_rate(
                "Several independent copies of the benchmark printed these lines, so no total is "
                "the job's. Save each copy's output in a file of its own."
            )
        totals = [total for total in self._totals if not 0 < total < np.inf][:1] or self._totals
        if len(set(totals)) > 1:
            self.throughput(statistics.harmonic_mean(totals))
            self.cross_check(min(totals), max(totals), "one worker's total", "another's")
            self.notes.append(f"The workers' totals are {', '.join(map(str, totals[:64]))}.")
        elif totals:
            self.throughput(totals[0])
            if len(totals) > 1:
                self.notes.append(f"{len(totals)} ranks print the job's total; it counts once.")
        else:
            if not self._ends_without_total:
                self.fail("incomplete", "The log ends without its `total images/sec` line.")
            if self._running is not None and not workers and self._progress.repeats:
                self.withhold_rate(
                    "Several workers printed rates, and the log does not say how many."
                )
            elif self._running is not None:
                self.throughput(self._running * (workers or 1))
                times = f", times {workers} workers" if workers and workers > 1 else ""
                self.notes.append(f"The rate is the last running figure{times}.")
        if totals and workers:
            self._check_total(workers)

    def _check_total(self, workers: int) -> None:
        step = self._progress.furthest
        if self.rate and self._running and step > UNPRINTED_STEPS:
            running = self._running * workers
            slack = 1 + UNPRINTED_STEPS / step
            if not SLOWEST_TOTAL / slack < self.rate / running < FASTEST_TOTAL * slack:
                self.report_contradiction(self.rate, running, "its total", "its running figure")


class Dlbs(TrainingRun):
    """HPE's Deep Learning Benchmarking Suite: lines of `__name__=value`."""

    markers = ("__exp.", "__results.")
    wraps = ("tf_cnn_benchmarks",)

    def __init__(self) -> None:
        super().__init__()
        self._total: float | None = None
        self._milliseconds: float | None = None
        self._given: dict[str, str] = {}

    @on(rf"__exp\.(model|framework|phase|dtype|replica_batch|effective_batch|num_gpus){_TEXT}")
    def parameter(self, match: Match) -> None:
        if self.measured and match[1] in self._given:
            raise NewRunStarts
        self._given[match[1]] = match[2].strip()

    @on(rf"__results\.throughput__{PAD}={PAD}\"?({NUMBER})")
    def total(self, match: Match) -> None:
        self._total = self.single_total(self._total, float(match[1]))

    @on(rf"__results\.time__{PAD}={PAD}\"?({NUMBER})")
    def step_time(self, match: Match) -> None:
        if self.measured and self._milliseconds not in (None, float(match[1])):
            raise NewRunStarts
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
            self.cross_check(
                self.rate, by_time, "its throughput", "its batch and step time", rounding=1
            )
