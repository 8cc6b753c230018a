"""MLPerf Training: `:::MLLOG {json}`, and the older `:::MLL seconds key: {json}`."""

import json
from typing import Any

import numpy as np

from trainmark.results.logs.run import GAP, AnotherRun, Match, line_before, on, whole_number
from trainmark.results.logs.windows import WindowedRun

_KEYS = (
    "(?:run|epoch)_(?:start|stop)|train_samples|global_batch_size|submission_benchmark"
    "|eval_accuracy"
)


class MlPerf(WindowedRun):
    marks = (":::MLL",)
    wraps = ("mxnet_speedometer", "time_history", "pytorch_imagenet")
    unit = "samples"

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Any] = {}
        self._start: float | None = None
        self._stop: float | None = None
        self._epoch: tuple[Any, float] | None = None  # the open epoch's number and start
        self._finished: tuple[Any, float] | None = None  # the latest epoch's number and seconds

    @on(rf'"key": ?"(?:{_KEYS})".*')
    def entry(self, match: Match) -> None:
        _, tag, beginning = line_before(match).rpartition(":::MLLOG")
        if tag:
            self._take(beginning.lstrip() + match[0])

    @on(rf":::MLL{GAP}(\d{{1,15}}\.?\d{{0,9}}){GAP}({_KEYS}):{GAP}(\{{.*)")
    def older_entry(self, match: Match) -> None:
        self._take(match[3], key=match[2], time_ms=float(match[1]) * 1000)

    def _take(self, text: str, **outside: object) -> None:
        try:
            entry = json.JSONDecoder().raw_decode(text)[0] | outside
            key, milliseconds = entry["key"], float(entry["time_ms"])
            metadata = dict(entry.get("metadata") or {})
        except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
            self.notes = ["Damaged MLPerf lines were skipped."]
            return
        if key == "run_start":
            self._begin(milliseconds)
        elif key == "run_stop":
            self._end(milliseconds, metadata.get("status"))
        elif key == "epoch_start":
            if not self._epoch or self._epoch[0] != metadata.get("epoch_num"):
                self._epoch = metadata.get("epoch_num"), milliseconds
        elif key == "epoch_stop":
            self._end_epoch(metadata.get("epoch_num"), milliseconds)
        elif self._stop is not None and key != "eval_accuracy":
            raise AnotherRun
        else:
            self._values[key] = entry.get("value")

    def _begin(self, milliseconds: float) -> None:
        self.begin_again()
        self.recognised = True
        self._start = milliseconds if self._start is None else min(self._start, milliseconds)

    def _end(self, milliseconds: float, status: object) -> None:
        self.recognised = self.measured = True
        self._stop = max(self._stop or 0, milliseconds)
        if status not in ("success", None):
            self.fail("incomplete", f"The run stopped with the status {str(status)[:40]!r}.")

    def _end_epoch(self, number: object, milliseconds: float) -> None:
        """An epoch counts once another has followed it, since the last may stop part-way."""
        if not self._epoch or self._epoch[0] != number:
            return
        self.measured = True
        samples, before = whole_number(self._values.get("train_samples")), self._finished
        if before and before[0] == number:
            return
        if before and samples:
            self.add_windows(np.ones(1), np.array([samples], float), np.array([before[1]]))
        self._finished = number, (milliseconds - self._epoch[1]) / 1000

    def conclude(self) -> None:
        model = self._values.get("submission_benchmark")
        self.spec["model"] = None if model is None else str(model)
        self.spec["global_batch_size"] = whole_number(self._values.get("global_batch_size"))
        if isinstance(accuracy := self._values.get("eval_accuracy"), float):
            self.metric("eval_accuracy", accuracy, "score")
        if self._start is None or self._stop is None:
            missing = "run_start" if self._start is None else "run_stop"
            self.fail("incomplete", f"The log has no `{missing}`.")
        else:
            self.metric("time_to_train", (self._stop - self._start) / 1000, "s", "lower")
        if self.windows:
            self.steps_unknown()
            self.notes.append(
                f"The rate is that of {self.windows:,} whole epoch(s), "
                "without the first and the last."
            )
            super().conclude()
        else:
            self.start_up = None
