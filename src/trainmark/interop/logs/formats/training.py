"""Training logs with a rate for each window of steps: Horovod, PyTorch, MXNet and TensorFlow."""

import re
from collections.abc import Iterator

import numpy as np

from trainmark.core.events import Block
from trainmark.interop.logs.run import (
    AGREEMENT,
    COUNT,
    DECIMAL,
    GAP,
    NUMBER,
    PAD,
    PRECISIONS,
    Match,
    arguments,
    on,
    whole_number,
)
from trainmark.interop.logs.windows import STEPS_PER_EPOCH, WindowedRun, columns

ITERATION_RATE_ROUNDING = 0.05
EVEN_RATES = 0.01  # within this, the plain mean of the rates is as good as work over time

MEAN_TIME_ROUNDING = 0.0005  # seconds

TIME_HISTORY_ROUNDING = 0.005  # of seconds and rates, which have two decimals


class Horovod(WindowedRun):
    """Horovod's synthetic benchmark: one device's rate for each iteration, then the job's total."""

    markers = ("Model: ", " img/sec ")
    row = re.compile(rf"Iter #({COUNT}): ({DECIMAL}) img/sec per ")

    def __init__(self) -> None:
        super().__init__()
        self.windows.start_up = np.zeros(3)  # which the program has left out already
        self._total: float | None = None
        self._iterations, self._sum = 0, 0.0

    @on(rf"Model:{GAP}(\S{{1,100}})", begins_run=True)
    def model(self, match: Match) -> None:
        self.spec["model"] = match[1]

    @on(rf"Batch size: ({COUNT})[ \t]*$")
    def batch(self, match: Match) -> None:
        self.spec.setdefault("batch_size", int(match[1]))

    @on(rf"Number of ([GC]PU)s: ({COUNT})", begins_run=True)
    def devices(self, match: Match) -> None:
        self.spec |= {"device": match[1].lower(), "devices": int(match[2])}

    @on(rf"Total img/sec on ({COUNT}) (\w{{1,10}})\(s\): ({NUMBER})")
    def total(self, match: Match) -> None:
        self._total = self.single_total(self._total, float(match[3]))
        self.spec |= {"device": match[2].lower(), "devices": int(match[1])}

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        iterations, rates = columns(rows)
        new, count = self.step_tracker.advance(iterations, rates)
        self._iterations += len(new)
        self._sum += float(rates[new].sum())
        self.windows.add(np.ones(len(new)), np.ones(len(new)), 1 / rates[new])
        return count

    def conclude(self) -> None:
        devices, total = self.spec.get("devices"), self._total
        self.conclude_with(total, "Total img/sec")
        self.check_windows(self.windows)
        if not (devices and self.windows.rate):
            return
        rate, plain_mean = devices * self.windows.rate, devices * self._sum / self._iterations
        self.cross_check(
            total, plain_mean, "its total", "its iterations", devices * ITERATION_RATE_ROUNDING
        )
        if total is None:
            self.throughput(rate)
        # The total is a plain mean of rates. It can be put right if all of them are in the log.
        elif abs(plain_mean - total) <= total * EVEN_RATES and rate < total * (1 - EVEN_RATES):
            self.throughput(rate)
            self.notes.append(
                f"The log's total, {total:g}, is a plain mean of uneven rates. "
                "This is total work over total time."
            )

    def blocks(self) -> Iterator[Block]:
        return iter(())


class PyTorchImageNet(WindowedRun):
    """PyTorch's ImageNet example: some steps, each with the mean step time of its epoch so far.

    The means cover the steps that are not printed too, so each epoch is one window.
    """

    markers = ("Namespace(", "=> creating model", "Epoch: [")
    row = re.compile(
        rf"Epoch: \[({COUNT})\]\[{PAD}({COUNT})/{PAD}({COUNT})\]"
        rf"{GAP}Time{GAP}\S{{1,30}} \({PAD}({DECIMAL})\)"
    )

    def __init__(self) -> None:
        super().__init__()
        self._last = np.zeros(4)  # the latest row: epoch, steps done, steps in all, mean
        self._counted = np.zeros(2)  # the steps and seconds of its epoch that are in a window
        self._counts_from_zero = False
        self._given: dict[str, str] = {}
        self._rounding = self._seconds = 0.0

    @on(r"Namespace\((.*)")
    def heading(self, match: Match) -> None:
        given = arguments(match[1])
        if "arch" not in given:
            return
        self.start_new_run_if_measured()
        self.spec |= {"model": given["arch"], "batch_size": whole_number(given.get("batch_size"))}
        self._given = given

    @on(r"=> (?:creating|using pre-trained) model '(.{1,100}?)'", begins_run=True)
    def model(self, match: Match) -> None:
        self.spec["model"] = match[1]

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        table = columns(rows)
        first = self.step_tracker.first is None
        new, count = self.step_tracker.advance(table[0] * STEPS_PER_EPOCH + table[1], table[3])
        table = table[:, new]
        if first:
            self._counts_from_zero = table[1, 0] == 0
        table[1] += self._counts_from_zero
        if first:
            self._last = table[:, 0]
            self._close_window()
        if len(new):
            table = np.column_stack([self._last, table])
            for index in np.flatnonzero(np.diff(table[0])):
                self._last = table[:, index]
                self._close_window()
                self._counted = np.zeros(2)
            self._last = table[:, -1].copy()
        return count

    def _close_window(self) -> None:
        _, done, _, mean = self._last
        reached = np.array([done, done * mean])
        steps, seconds = (reached - self._counted)[:, None]
        self._counted = reached
        if steps[0]:
            self._rounding += MEAN_TIME_ROUNDING * done
            self._seconds += 0 if self.windows.start_up is None else seconds[0]
            self.windows.add(steps, steps, seconds)

    def close(self) -> None:
        self._close_window()
        super().close()

    def _job_batch(self) -> int | None:
        """Ranks step together, so any one's steps/s are the job's. Only the batch is in doubt."""
        batch, nodes = self.spec.get("batch_size"), whole_number(self._given.get("world_size"))
        if self._given.get("multiprocessing_distributed") == "True":  # the batch is a node's
            return batch and nodes and batch * nodes
        several = self.ranks.several_printed() or self.ranks.several_launched()
        from_environment = not nodes and self._given.get("dist_url") == "env://"
        return None if several or from_environment or (nodes or 1) > 1 else batch

    def conclude(self) -> None:
        self.spec["framework"] = "torch"
        if batch := self._job_batch():
            self.scale = batch
        else:
            self.unit = "steps"
            self.notes.append("The log does not give the job's batch, so the rate is in steps/s.")
        epoch, done, length, _ = self._last
        self.notes.append(
            f"The last step logged is {done:,.0f} of {length:,.0f} in epoch {epoch:.0f}."
        )
        if 0 < self._seconds < 100 * self._rounding:
            error = self._rounding / self._seconds
            warning = f"The log's rounded times may put the rate out by {error:.0%}."
            if error > AGREEMENT:
                self.withhold_rate(warning)
            else:
                self.notes.append(warning)
        super().conclude()


class Speedometer(WindowedRun):
    """MXNet's Speedometer callback: a rate for each window of batches."""

    markers = ("start with arguments", " samples/sec")
    # Older versions print only where a window ends: `Batch [40]` for `Batch [20-40]`.
    row = re.compile(
        rf"\[({COUNT})\]{GAP}Batch{PAD}\[(?=({COUNT}))(?:{COUNT}-)?({COUNT})\]"
        rf"{GAP}Speed:{PAD}({DECIMAL}) samples/sec"
    )
    unit = "samples"

    def __init__(self) -> None:
        super().__init__()
        self._batch: int | None = None
        self._lengths_known = True
        self._distributed: str | None = None

    @on(r"start with arguments Namespace\((.*)", begins_run=True)
    def heading(self, match: Match) -> None:
        given = arguments(match[1])
        self._batch = whole_number(given.get("batch_size"))
        devices = given.get("gpus", "").count(",") + 1
        self.spec |= {
            "framework": "mxnet",
            "model": given.get("network"),
            "batch_size": self._batch and self._batch // devices,
            "global_batch_size": self._batch,
            "devices": devices,
            "precision": PRECISIONS.get(given.get("dtype", "")),
        }
        if given.get("network", "").startswith(("res", "vgg")):  # the others ignore the depth
            self.spec["layers"] = whole_number(given.get("num_layers"))
        if given.get("kv_store", "").startswith(("dist", "horovod")):
            self._distributed = f"The job is distributed, with kv_store {given['kv_store'][:40]}."

    @on(r"entropy=-?(?:nan|inf)\b")
    def cross_entropy_not_finite(self, match: Match) -> None:
        self.loss_not_finite(match)

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        epochs, starts, ends, rates = columns(rows)
        new, count = self.step_tracker.advance(epochs * STEPS_PER_EPOCH + starts, rates)
        steps = (ends - starts)[new]
        if self.windows.start_up is None and steps[0] and starts[0]:
            self.windows.start_up = np.array([starts[0], 0, 0])  # that window is not in the log
        self._lengths_known &= bool(steps.all())
        steps = np.maximum(steps, 1)
        work = steps * (self._batch or 1)
        self.windows.add(steps, work, work / rates[new])
        return count

    def conclude(self) -> None:
        if not (self._batch and self._lengths_known):
            self.amounts_unknown()
        if not self._lengths_known:
            self.steps_unknown()
        self.require_single_rank(r"Speed: (?P<rank_rate>[\d.]+)", self._distributed)
        super().conclude()


class TimeHistory(WindowedRun):
    """The TimeHistory callback of TensorFlow's Model Garden: seconds and a rate for each window."""

    markers = ("TimeHistory: ",)
    row = re.compile(
        rf"TimeHistory: ({DECIMAL}) seconds, ({DECIMAL}) examples/second "
        rf"between steps ({COUNT}) and ({COUNT})"
    )
    unit = "examples"

    def __init__(self) -> None:
        super().__init__()
        self._batch = 0.0, np.inf  # the sizes that fit every window so far

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        self.spec["framework"] = "tensorflow"
        seconds, rates, starts, ends = columns(rows)
        new, count = self.step_tracker.advance(starts, rates)
        steps, seconds, rates = np.maximum(ends - starts, 1)[new], seconds[new], rates[new]
        least, most = (
            (seconds + error) * (rates + error) / steps
            for error in (-TIME_HISTORY_ROUNDING, TIME_HISTORY_ROUNDING)
        )
        self._batch = least.max(initial=self._batch[0]), most.min(initial=self._batch[1])
        seconds = np.maximum(seconds, TIME_HISTORY_ROUNDING)
        self.windows.add(steps, seconds * rates, seconds)
        return count

    def conclude(self) -> None:
        self.require_single_rank(r"(?P<rank_rate>[\d.]+) examples/second")
        super().conclude()
        least, most = self._batch
        if least > most * (1 + AGREEMENT):
            self.withhold_rate(
                f"The log contradicts itself, so no rate is reported: its times and rates imply "
                f"{most:,.0f} examples per step in one window, and {least:,.0f} in another."
            )
