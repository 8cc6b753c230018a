"""MXNet's Speedometer callback: a rate for each window of batches."""

import re

import numpy as np

from trainmark.interop.logs.run import (
    COUNT,
    FIGURE,
    GAP,
    PAD,
    PRECISIONS,
    Match,
    arguments,
    on,
    whole_number,
)
from trainmark.interop.logs.windows import STEPS_PER_EPOCH, WindowedRun, columns


class Speedometer(WindowedRun):
    marks = ("start with arguments", " samples/sec")
    # Older versions print only where a window ends: `Batch [40]` for `Batch [20-40]`.
    row = re.compile(
        rf"\[({COUNT})\]{GAP}Batch{PAD}\[(?=({COUNT}))(?:{COUNT}-)?({COUNT})\]"
        rf"{GAP}Speed:{PAD}({FIGURE}) samples/sec"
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
        new, count = self.progress.advance(epochs * STEPS_PER_EPOCH + starts, rates)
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
        self.refuse_several_ranks(r"Speed: (?P<rank_rate>[\d.]+)", self._distributed)
        super().conclude()
