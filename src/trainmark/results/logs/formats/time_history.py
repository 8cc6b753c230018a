"""The TimeHistory callback of TensorFlow's Model Garden: seconds and a rate for each window."""

import re

import numpy as np

from trainmark.results.logs.run import COUNT, FIGURE
from trainmark.results.logs.windows import WindowedRun, columns

SHORTEST_WINDOW = 0.005  # seconds; a shorter one is printed as 0.00


class TimeHistory(WindowedRun):
    marks = ("TimeHistory: ",)
    row = re.compile(
        rf"TimeHistory: ({FIGURE}) seconds, ({FIGURE}) examples/second "
        rf"between steps ({COUNT}) and ({COUNT})"
    )
    unit = "examples"

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        self.spec["framework"] = "tensorflow"
        seconds, rates, starts, ends = columns(rows)
        new, count = self.progress.advance(starts)
        seconds = np.maximum(seconds[new], SHORTEST_WINDOW)
        self.add_windows(np.maximum(ends - starts, 1)[new], seconds * rates[new], seconds)
        return count
