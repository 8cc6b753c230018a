"""Run in a framework's own interpreter: train each case, and save what came of it.

Many cases share one process, since importing a framework costs more than training these.
"""

import json
import sys
import traceback
from pathlib import Path

import numpy as np

from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.job import prepare
from trainmark.benchmarks.train.steps import synthetic_batches_on_device
from trainmark.core.events import ignore_event
from trainmark.core.reporter import Reporter
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.training.optimizers import LOSS_SCALE


def train(options, rates, loss_scale=None, keep_state=True):
    spec, report = TrainSpec.from_options(options), Reporter(ignore_event)
    plan = Plan.for_spec(spec)
    job = prepare(spec, plan, Resolution(spec, plan, report), report)
    trainer, batches, accumulate = (
        job.trainer,
        synthetic_batches_on_device(job),
        job.spec.accumulate,
    )
    if loss_scale:
        trainer.assign(LOSS_SCALE, np.array(loss_scale, np.float32))
    found = {f"before/{key}": value for key, value in trainer.state().items()} if keep_state else {}
    losses, labels = [], []
    for rate in rates:
        for index in range(accumulate):
            batch = next(batches)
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
