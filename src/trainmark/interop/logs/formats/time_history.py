"""The TimeHistory callback of TensorFlow's Model Garden: seconds and a rate for each window."""

import re

import numpy as np

from trainmark.interop.logs.run import AGREEMENT, COUNT, FIGURE
from trainmark.interop.logs.windows import WindowedRun, columns

ROUNDING = 0.005  # of seconds and rates, which have two decimals


class TimeHistory(WindowedRun):
    marks = ("TimeHistory: ",)
    row = re.compile(
        rf"TimeHistory: ({FIGURE}) seconds, ({FIGURE}) examples/second "
        rf"between steps ({COUNT}) and ({COUNT})"
    )
    unit = "examples"

    def __init__(self) -> None:
        super().__init__()
        self._batch = 0.0, np.inf  # the sizes that fit every window so far

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        self.spec["framework"] = "tensorflow"
        seconds, rates, starts, ends = columns(rows)
        new, count = self.progress.advance(starts, rates)
        steps, seconds, rates = np.maximum(ends - starts, 1)[new], seconds[new], rates[new]
        least, most = (
            (seconds + error) * (rates + error) / steps for error in (-ROUNDING, ROUNDING)
        )
        self._batch = least.max(initial=self._batch[0]), most.min(initial=self._batch[1])
        seconds = np.maximum(seconds, ROUNDING)
        self.windows.add(steps, seconds * rates, seconds)
        return count

    def conclude(self) -> None:
        self.refuse_several_ranks(r"(?P<rank_rate>[\d.]+) examples/second")
        super().conclude()
        least, most = self._batch
        if least > most * (1 + AGREEMENT):
            self.refuse(
                f"The log contradicts itself, so it gives no rate: its times and rates make a step "
                f"{most:,.0f} examples in one window, and {least:,.0f} in another."
            )
