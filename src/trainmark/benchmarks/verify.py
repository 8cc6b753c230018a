"""One framework's part in `trainmark verify`: write the reference arrays, or compare with them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.job import Job, prepare
from trainmark.benchmarks.train.steps import DeviceBatch, synthetic_batches_on_device
from trainmark.core.errors import UsageError
from trainmark.core.events import LayerErrors
from trainmark.core.reporter import Reporter
from trainmark.models import Graph
from trainmark.spec.plan import Plan
from trainmark.spec.train import VerifySpec

SAMPLE_SIZE = 2**16
# Some true gradients are zero, such as that of a bias before batch norm. So a tensor's error is
# set against at least this share of the typical tensor's size.
SMALLEST_SCALE = 0.01

Samples = dict[str, NDArray[Any]]  # by "quantity/name", in the graph's order


def run(spec: VerifySpec, plan: Plan, report: Reporter) -> None:
    with Resolution(spec, plan, report) as resolved:
        job = prepare(spec, plan, resolved, report, dropout=False)
    graph, trainer = job.model, job.trainer
    if not isinstance(graph, Graph):
        raise UsageError(f"{spec.model} is not a layer graph, so only PyTorch can run it.")
    assert spec.steps
    for step, batch in zip(
        range(1, spec.steps + 1), synthetic_batches_on_device(job), strict=False
    ):
        report.progress(f"Step on {spec.framework}", step - 1, spec.steps)
        start, found = (Path(spec.exchange, f"{name}-{step}.npz") for name in ("start", "found"))
        if step > 1 and spec.reference:
            weights: Any = {name: trainer.export(name) for name in graph.parameters}
            np.savez(start, **weights)
        elif step > 1:
            trainer.load_state(dict(np.load(start)))
        ours: Any = _take_step(job, graph, batch)
        if spec.reference:
            np.savez(found, **ours)
        errors = [] if spec.reference else list(_errors(ours, dict(np.load(found))))
        report.emit(LayerErrors(step=step, loss=ours["loss/loss"].item(), errors=dict(errors)))


def _take_step(job: Job, graph: Graph, batch: DeviceBatch) -> Samples:
    trainer = job.trainer
    statistics = {n: trainer.export(n) for n in graph.parameters if n not in graph.trainable}
    outputs = zip(graph.layers, trainer.layer_outputs(batch.inputs), strict=True)
    found = {f"output/{layer.name}": _sample(output) for layer, output in outputs}
    trainer.load_state(statistics)
    # From zero, momentum's velocity is the gradient: so this checks the step that gets timed.
    for name, parameter in graph.trainable.items():
        trainer.assign(f"velocity/{name}", np.zeros(parameter.shape, np.float32))
    loss, _ = trainer.train(batch.inputs, batch.labels, job.learning_rate)
    found["loss/loss"] = trainer.read([loss]).ravel()
    # A wrong gradient spoils those of the layers before it, so the last layer comes first.
    for name in reversed(graph.trainable):
        found[f"gradient/{name}"] = _sample(trainer.export(f"velocity/{name}"))
    for name in graph.parameters:
        quantity = "statistic" if name in statistics else "weight"
        found[f"{quantity}/{name}"] = _sample(trainer.export(name))
    return found


def _sample(array: NDArray[Any]) -> NDArray[np.float64]:
    """Up to SAMPLE_SIZE elements, at the same scattered places in every framework."""
    flat = array.ravel()
    if flat.size > SAMPLE_SIZE:
        flat = flat[np.arange(SAMPLE_SIZE, dtype=np.int64) * 2_654_435_761 % flat.size]
    return flat.astype(np.float64)


def _errors(ours: Samples, reference: Samples) -> Iterator[tuple[str, float]]:
    def size(array: NDArray[Any]) -> float:
        return float(np.sqrt(np.mean(array**2)))

    sizes: dict[str, list[float]] = {}
    for key, array in reference.items():
        sizes.setdefault(key.partition("/")[0], []).append(size(array))
    floors = {name: SMALLEST_SCALE * float(np.median(each)) + 1e-30 for name, each in sizes.items()}
    for key, array in ours.items():
        theirs = reference.get(key)
        if theirs is None or theirs.shape != array.shape:
            yield key, float("inf")
        else:
            yield key, size(array - theirs) / max(size(theirs), floors[key.partition("/")[0]])
