"""Run in a framework's own interpreter: train each case, and save what came of it.

Many cases share one process, since importing a framework costs more than training these.
"""

import io
import json
import sys
import traceback
from pathlib import Path

import numpy as np

from trainmark.benchmarks.train.feeds import synthetic_feed
from trainmark.benchmarks.train.job import prepare
from trainmark.core.events import Reporter
from trainmark.spec.train import TrainSpec
from trainmark.training.update import LOSS_SCALE


def train(options, rates, loss_scale=None, keep_state=True):
    job = prepare(TrainSpec.from_options(options), Reporter(io.StringIO()))
    trainer, feed, accumulate = job.trainer, synthetic_feed(job), job.spec.accumulate
    if loss_scale:
        trainer.assign(LOSS_SCALE, np.array(loss_scale, np.float32))
    found = {f"before/{key}": value for key, value in trainer.state().items()} if keep_state else {}
    losses, labels = [], []
    for rate in rates:
        for index in range(accumulate):
            batch = next(feed)
            loss, _ = trainer.train(
                batch.inputs, batch.labels, rate if index == accumulate - 1 else None
            )
            losses.append(trainer.read([loss]).item())
            labels.append(batch.host_labels)
    if keep_state:
        found |= {f"after/{key}": value for key, value in trainer.state().items()}
        found["inputs"] = trainer.read([batch.inputs])[0]
        found["logits"] = trainer.read([trainer.forward(batch.inputs)])[0]
    step = getattr(trainer, "_step", None)
    counter = getattr(step, "_cache_size", None) or getattr(
        step, "experimental_get_tracing_count", None
    )
    return found | {"losses": losses, "labels": labels, "compilations": counter() if counter else 0}


if __name__ == "__main__":
    for name, case in json.load(sys.stdin).items():
        try:
            outcome = train(**case)
        except Exception:
            outcome = {"error": traceback.format_exc()}
        np.savez(Path(sys.argv[1], name), **outcome)
