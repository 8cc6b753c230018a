"""The original's Python API."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmark import runner
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Event, Listener, Note, Work
from trainmark.core.result import Result
from trainmark.models import Graph
from trainmark.spec.base import Spec
from trainmark.spec.tf_cnn import TfCnnSpec
from trainmark.store import Store
from trainmark.tf_cnn import mlperf, optimizers, translate
from trainmark.tf_cnn.cluster import Cluster, check_strategy, strategy_options
from trainmark.tf_cnn.datasets import Dataset, create_dataset
from trainmark.tf_cnn.models.model import CNNModel
from trainmark.tf_cnn.models.model_config import BuiltInModel, get_model_config
from trainmark.tf_cnn.output import Lines, header_lines
from trainmark.tf_cnn.params import (
    Params,
    check_flags,
    define_flags,
    make_params,
    make_params_from_flags,
    note,
    validate_params,
)

__all__ = [
    "BenchmarkCNN",
    "CNNModel",
    "Params",
    "define_flags",
    "make_params",
    "make_params_from_flags",
    "setup",
    "validate_params",
]

LOSS_AND_ACCURACY_DIGITS_TO_SHOW = 3
DEFAULT_BATCHES = 100
# Launch scripts take a server that exits before its workers for a crash.
LINGER_SECONDS = 4.0


def log_fn(line: str) -> None:
    print(line, flush=True)


def setup(params: Any) -> Any:
    """The workers are fresh processes, so nothing in this one needs setting."""
    return params._replace(num_intra_threads=params.num_intra_threads or 0)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """So that `trainmark check` knows of a refusal too."""
    with Store().script_command():
        yield


class BenchmarkCNN:
    @as_command()
    def __init__(self, params: Any, dataset: Any = None, model: CNNModel | None = None) -> None:
        validate_params(params)
        check_flags(params)
        translate.check_combinations(params)
        self.params, self.cluster = params, Cluster.of(params)
        self.num_workers, self.init_global_step = self.cluster.workers, 0
        # Such a task has no devices, and reads no data.
        self._is_server = params.job_name in ("ps", "controller")
        self.device = "cpu" if self._is_server else translate.choose_device(params)
        self._trains = not (params.eval or params.forward_only)
        check_strategy(params)
        self.framework = translate.choose_framework(params, self.cluster, self.device, self._trains)
        self.data_format = translate.choose_data_format(params, self.framework)
        self._strategy = strategy_options(params, self.cluster, self.framework, self._trains)
        self.result: Result | None = None
        subset = "validation" if params.eval else "train"
        if dataset is None and self._is_server and not Path(params.data_dir or "").exists():
            dataset = Dataset(params.data_name or "imagenet")
        self.dataset = dataset or create_dataset(params.data_dir, params.data_name, subset)
        self.model = model or get_model_config(params.model, self.dataset, params)
        self.model.set_batch_size(params.batch_size or self.model.get_default_batch_size())
        self.batch_size = self.model.get_batch_size() * params.num_gpus
        self.num_warmup_batches = translate.warmup_steps(params)
        self._count_batches(self.dataset.num_examples_per_epoch(subset))

    def _count_batches(self, examples: int) -> None:
        params, whole = self.params, self.batch_size * self.num_workers
        given = translate.batch_count(params.num_batches, params.num_epochs, examples, whole)
        self.num_batches = DEFAULT_BATCHES if given is None else given
        self.num_epochs, self._per_epoch = self.num_batches * whole / examples, examples / whole
        self.num_eval_batches = self.num_eval_epochs = self._eval_batches = None
        if params.eval or translate.evaluates_during_training(params):
            validation = self.dataset.num_examples_per_epoch("validation")
            batch = (params.eval_batch_size * params.num_gpus or self.batch_size) * self.num_workers
            asked = translate.batch_count(
                params.num_eval_batches, params.num_eval_epochs, validation, batch
            )
            real = getattr(self.dataset, "data_dir", None)
            self._eval_batches = (
                asked or (given if params.eval else None) or (None if real else self.num_batches)
            )
            self.num_eval_batches = self._eval_batches or math.ceil(validation / batch)
            self.num_eval_epochs = (
                self._eval_batches * batch / validation if self._eval_batches else 1.0
            )

    def print_info(self) -> None:
        for line in header_lines(self):
            log_fn(line)

    @as_command()
    def run(self) -> dict[str, Any]:
        params = self.params
        graph, loss = self._build()
        spec = self._spec(graph, loss)
        # Under a controller, it alone prints, and for the whole job.
        controlled = params.variable_update == "distributed_all_reduce" and params.job_name
        silent = params.job_name == ("worker" if controlled else "ps")
        whole = self.batch_size * self.num_workers
        last_step = self.num_batches + self.num_warmup_batches
        lines = Lines(
            params,
            whole if controlled else self.batch_size,
            whole,
            last_step,
            lambda line: log_fn(line),
            LOSS_AND_ACCURACY_DIGITS_TO_SHOW,
        )
        if silent:
            role = "Starting worker" if controlled else "Running parameter server"
            log_fn(f"{role} {params.task_index}")
        else:
            opening = ["Generating training model", "Initializing graph", "Running warm up"]
            for line in ["Generating evaluation model"] if params.eval else opening:
                log_fn(line)
            mlperf.log_start(spec, graph, self.dataset, whole)
        was_set_up = False

        def listen(event: Event) -> None:
            nonlocal was_set_up
            was_set_up |= isinstance(event, Work)
            if not silent:
                lines.on_event(event)

        try:
            self.result = run_spec(spec, listen)
        except UsageError:
            # A worker announces its work once all else is in order, and then looks for weights.
            if not (params.eval and was_set_up) or _has_checkpoint(params.train_dir):
                raise
            log_fn(f"Checkpoint not found in {params.train_dir}")
            return {}
        if silent:
            time.sleep(LINGER_SECONDS)
            return {}
        return self._conclude(lines, self.result)

    def _build(self) -> tuple[Graph, str]:
        graph, loss = self.model.build(self.dataset.num_classes, not self.params.eval)
        scores = translate.evaluates_during_training(self.params)
        if scores and self.model.build(self.dataset.num_classes, False)[0].data != graph.data:
            raise UsageError("add_inference builds other layers when phase_train is false.")
        if self.params.graph_file:
            Path(self.params.graph_file).write_text(json.dumps(graph.data))
        return graph, loss

    def _spec(self, graph: Graph, loss: str) -> TfCnnSpec:
        params, model = self.params, self.model
        options = self.cluster.placement | self._strategy
        options |= {"framework": self.framework, "device": self.device, "devices": params.num_gpus}
        if self._is_server:
            return TfCnnSpec.from_options(options)
        if isinstance(model, BuiltInModel) and model.entry:
            options |= {"model": model.entry.name, "dataset": model.entry.dataset}
        else:
            options |= {"model": model.get_model_name(), "graph": graph.data, "loss": loss}
        options |= {"classes": graph.classes, "batch_size": model.get_batch_size()}
        options |= translate.machine_options(params, self.data_format)
        options |= translate.data_options(params, self.dataset, self.batch_size, self.num_workers)
        options |= translate.checkpoint_options(params)
        if self.num_eval_batches:
            options |= {
                "eval_batches": self._eval_batches,
                "eval_batch_size": params.eval_batch_size or None,
            }
        if not params.eval:
            options |= {
                "steps": self.num_batches,
                "warmup": self.num_warmup_batches,
                "forward_only": params.forward_only,
                "train_accuracy": params.print_training_accuracy or params.forward_only,
                "report_every": params.display_every,
                "trace": params.trace_file or params.tfprof_file,
            }
        if self._trains:
            last_step = self.num_batches + self.num_warmup_batches
            options |= optimizers.optimizer_options(params, model)
            options |= optimizers.rate_options(params, model, self._per_epoch, last_step)
            options |= translate.during_training_options(params, self._per_epoch)
        return TfCnnSpec.from_options(options)

    def _conclude(self, lines: Lines, result: Result) -> dict[str, Any]:
        params, stats = self.params, dict[str, Any]()
        self.init_global_step = lines.resumed_at
        if not params.eval:
            stats = {
                "num_workers": self.num_workers,
                "num_steps": len(lines.times) * self.num_workers,
                "average_wall_time": lines.seconds / max(1, len(lines.times)),
                "images_per_sec": lines.images_per_second if lines.times else 0.0,
                "last_average_loss": lines.last_loss,
            } | lines.accuracies
            if not lines.accuracies:
                lines.print_total(stats["images_per_sec"])
        target = params.stop_at_top_1_accuracy
        mlperf.log_end(bool(target and lines.accuracies["top_1_accuracy"] >= target))
        if params.benchmark_log_dir and result.value("throughput"):
            _write_benchmark_log(Path(params.benchmark_log_dir), result, stats or lines.accuracies)
        return stats


def run_spec(spec: Spec, listen: Listener) -> Result:
    """Store an ordinary Result, and raise unless it is ok."""
    notes = []

    def on_event(event: Event) -> None:
        if isinstance(event, Note):
            notes.append(event.text)
        listen(event)

    (result,) = runner.run_spec(spec, Store(), on_event)
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if result.status != "ok":
        raise RunError(f"{result.status}: {result.error}")
    # The Result's other notes concern trainmark's own flags and intervals, which are not shown.
    doubts = [doubt.text for doubt in result.diagnosis.doubts if doubt.kind != "too_short"]
    for text in dict.fromkeys(notes + doubts):
        note(text)
    return result


def _has_checkpoint(train_dir: str) -> bool:
    path = Path(train_dir).expanduser()
    return path.is_file() or any(path.glob("step-*.safetensors"))


def _write_benchmark_log(folder: Path, result: Result, stats: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "benchmark_run.log").write_text(json.dumps(result.to_dict()) + "\n")
    metrics = stats | {"average_examples_per_sec": result.value("throughput")}
    with (folder / "metric.log").open("a") as file:
        for name, value in metrics.items():
            print(
                json.dumps({"name": name, "value": value, "timestamp": result.started}), file=file
            )
