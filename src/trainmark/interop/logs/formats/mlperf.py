"""MLPerf Training: `:::MLLOG {json}`, and the older `:::MLL seconds key: {json}`."""

import json
import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

from trainmark.interop.logs.run import (
    GAP,
    LogRun,
    Match,
    NewRunStarts,
    line_before,
    on,
    whole_number,
)
from trainmark.interop.logs.windows import WindowedRun, Windows

_KEYS = (
    "(?:run|epoch|block)_(?:start|stop)|train_samples|(?:global|local)_batch_size"
    "|gradient_accumulation_steps|submission_benchmark|eval_accuracy|tracked_stats"
)
AGREEMENT = 0.15  # `tracked_stats` may leave out what an epoch spends between its steps
# These log the length of their loader as `train_samples`. Their data has over a million images.
_COUNT_BATCHES, _MAX_BATCHES = ("retinanet", "ssd"), 100_000


@dataclass
class _Line:
    key: str
    time_ms: float | str
    value: Any = None
    metadata: dict[str, Any] | None = None


class MlPerf(WindowedRun):
    markers = (":::MLL",)
    wraps = ("mxnet_speedometer", "time_history", "pytorch_imagenet")
    unit = "samples"

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Any] = {}
        self._start: float | None = None
        self._stop: float | None = None
        self._epoch: tuple[Any, float] | None = None  # the open epoch's number and start
        self._finished: tuple[Any, float] | None = None  # the latest epoch's number and seconds
        self._block: tuple[int, float] | None = None  # the open block's sample count and start
        self._block_windows = Windows()
        self._tracked: deque[float] = deque(maxlen=1024)

    @on(rf'"key": ?"(?:{_KEYS})".*')
    def json_line(self, match: Match) -> None:
        _, tag, beginning = line_before(match).rpartition(":::MLLOG")
        if tag:
            self._take(beginning.lstrip() + match[0])

    @on(rf":::MLL{GAP}(\d{{1,15}}\.?\d{{0,9}}){GAP}({_KEYS}):{GAP}(\{{.*)")
    def older_line(self, match: Match) -> None:
        self._take(match[3], key=match[2], time_ms=float(match[1]) * 1000)

    def _take(self, text: str, **outside: object) -> None:
        from trainmark.store.decoding import checked  # other logs need no msgspec

        try:
            found = json.JSONDecoder().raw_decode(text)[0]
            line = checked(_Line, found | outside if isinstance(found, dict) else found)
            key, milliseconds, metadata = line.key, float(line.time_ms), line.metadata or {}
        except (ValueError, RecursionError):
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
        elif key in ("block_start", "block_stop"):
            self._mark_block(key, metadata.get("samples_count"), milliseconds)
        elif key == "tracked_stats":
            self._track(line.value)
        elif self._stop is not None and key != "eval_accuracy":
            raise NewRunStarts
        else:
            self._values[key] = line.value

    def _begin(self, milliseconds: float) -> None:
        self.start_new_run_if_measured()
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
            self.windows.add(1, samples, before[1])
        self._finished = number, (milliseconds - self._epoch[1]) / 1000

    def _mark_block(self, key: str, count: object, milliseconds: float) -> None:
        samples = 0 if count == 0 else whole_number(count)
        if key == "block_start":
            self._block = None if samples is None else (samples, milliseconds)
        elif self._block and samples:
            # Some logs count all samples so far, and others give the block's own at both ends.
            (before, start), self._block = self._block, None
            self._block_windows.add(1, samples - before or samples, (milliseconds - start) / 1000)

    def _track(self, stats: object) -> None:
        rate = stats.get("throughput", stats.get("imgs_sec")) if isinstance(stats, dict) else None
        if isinstance(rate, int | float) and 0 < rate < 1e300:
            self._tracked.append(rate)

    def close(self) -> None:
        self._block_windows.close()
        super().close()

    def withhold_rate(self, message: str) -> None:
        """The time to train is MLPerf's figure, and stands without a rate."""
        self.rate_withheld = True
        self.notes.append(message)

    def check_inner(self, inner: LogRun) -> None:
        """Its lines may be one rank's, so they can be slower than the job but never faster."""
        if self.rate and inner.rate and inner.rate > self.rate * (1 + 2 * AGREEMENT):
            self.report_contradiction(
                self.rate, inner.rate, "its MLPerf lines", f"its {inner.format} lines"
            )

    def _check_rate(self, rate: float, source: str) -> None:
        """`train_samples` may count batches, and `tracked_stats` may be one device's."""
        batch, samples = self.spec["global_batch_size"], self._values.get("train_samples")
        if not self._tracked:
            if self.spec["model"] in _COUNT_BATCHES and (whole_number(samples) or 0) < _MAX_BATCHES:
                self.withhold_rate("`train_samples` may count batches, so no rate is reported.")
            return
        tracked, stated = statistics.median(self._tracked), [1.0]
        if batch and (local := whole_number(self._values.get("local_batch_size"))):
            accumulated = whole_number(self._values.get("gradient_accumulation_steps")) or 1
            stated.append(batch / local / accumulated)
        for scale in (1, batch) if batch and source == "epoch" else (1,):
            if any(math.isclose(rate * scale, tracked * n, rel_tol=AGREEMENT) for n in stated):
                self.scale = scale
                if scale > 1:
                    self.notes.append("`train_samples` counts batches, as `tracked_stats` show.")
                return
        self.report_contradiction(rate, tracked, f"its {source}s", "its `tracked_stats`")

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
        source, omitted = "epoch", "the first and the last"
        if not self.windows.count and self._tracked:  # which alone show what a block's count means
            self.windows, source, omitted = self._block_windows, "block", "the first"
        if not (rate := self.windows.rate):
            self.windows.start_up = None
            return
        self.steps_unknown()
        super().conclude()
        self._check_rate(rate, source)
        if self.rate:
            self.notes.append(
                f"The rate is that of {self.windows.count:,} whole {source}(s), without {omitted}."
            )
