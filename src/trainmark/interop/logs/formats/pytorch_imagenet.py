"""PyTorch's ImageNet example: some steps, each with the mean step time of its epoch so far."""

import re

import numpy as np

from trainmark.interop.logs.run import (
    AGREEMENT,
    COUNT,
    FIGURE,
    GAP,
    PAD,
    Match,
    arguments,
    on,
    whole_number,
)
from trainmark.interop.logs.windows import STEPS_PER_EPOCH, WindowedRun, columns

ROUNDING = 0.0005  # seconds, in a printed mean


class PyTorchImageNet(WindowedRun):
    """The means cover the steps that are not printed too, so each epoch is one window."""

    marks = ("Namespace(", "=> creating model", "Epoch: [")
    row = re.compile(
        rf"Epoch: \[({COUNT})\]\[{PAD}({COUNT})/{PAD}({COUNT})\]"
        rf"{GAP}Time{GAP}\S{{1,30}} \({PAD}({FIGURE})\)"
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
        self.begin_again()
        self.spec |= {"model": given["arch"], "batch_size": whole_number(given.get("batch_size"))}
        self._given = given

    @on(r"=> (?:creating|using pre-trained) model '(.{1,100}?)'", begins_run=True)
    def model(self, match: Match) -> None:
        self.spec["model"] = match[1]

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        table = columns(rows)
        first = self.progress.first is None
        new, count = self.progress.advance(table[0] * STEPS_PER_EPOCH + table[1], table[3])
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
            self._rounding += ROUNDING * done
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
            doubt = f"The log's rounded times may put the rate out by {error:.0%}."
            if error > AGREEMENT:
                self.refuse(doubt)
            else:
                self.notes.append(doubt)
        super().conclude()
