"""MLPerf v0.5's tags, with the values of the run that really took place."""

import contextlib
import json
import logging
import math
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Evaluation
from trainmark.data.images import crops
from trainmark.models import Graph
from trainmark.spec.tf_cnn import TfCnnSpec

mlperf_log = SimpleNamespace(LOGGER=logging.getLogger("mlperf_compliance"))
mlperf_log.LOGGER.setLevel(logging.DEBUG)


class _Tags:
    """A tag is its constant's name in lower case, but for these."""

    INPUT_DISTORTED_CROP_MIN_OBJ_COV = "input_distorted_crop_min_object_covered"
    INPUT_DISTORTED_CROP_RATIO_RANGE = "input_distorted_crop_aspect_ratio_range"
    OPT_LR = "opt_learning_rate"
    MODEL_HP_SHORTCUT_ADD = "model_hp_shorcut_add"  # as v0.5 spelled it
    SGD = "stochastic_gradient_descent"
    SGD_WITH_MOMENTUM = "stochastic_gradient_descent_with_momentum"
    CCE = "categorical_cross_entropy"

    def __getattr__(self, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name.lower()


tags = _Tags()


class _Logger:
    enabled = False

    def log(self, key: str, value: Any = None, at: float | None = None) -> None:
        if self.enabled:
            caller = traceback.extract_stack(limit=2)[0]
            text = key if value is None else f"{key}: {json.dumps(value)}"
            site = f"{Path(caller.filename).name}:{caller.lineno}"
            mlperf_log.LOGGER.info(f":::MLPv0.5.0 resnet {at or time.time():.9f} ({site}) {text}")


logger = _Logger()


@contextlib.contextmanager
def mlperf_logger(use_mlperf_logger: bool, model: str) -> Iterator[None]:
    if use_mlperf_logger and model != "resnet50_v1.5":
        raise UsageError(f"MLPerf logging is for resnet50_v1.5, not {model}.")
    before, logger.enabled = logger.enabled, use_mlperf_logger or logger.enabled
    try:
        yield
    finally:
        logger.enabled = before


def log_start(spec: TfCnnSpec, graph: Graph, dataset: Any, global_batch: int) -> None:
    if not logger.enabled:
        return
    log, scores = logger.log, spec.eval or spec.evaluates_while_training
    log(tags.RUN_START)
    log(tags.INPUT_BATCH_SIZE, global_batch)
    passes = [False] if spec.eval else [True, False] if scores else [True]
    for training in passes:
        count = dataset.num_examples_per_epoch("train" if training else "validation")
        log(tags.PREPROC_NUM_TRAIN_EXAMPLES if training else tags.PREPROC_NUM_EVAL_EXAMPLES, count)
        log(tags.RUN_SET_RANDOM_SEED, spec.seed)
        if spec.data and dataset.name == "imagenet":
            _log_preprocessing(spec, graph.input_shape[0], training)
        _log_layers(graph)
    if not spec.trains:
        return
    log(tags.MODEL_HP_LOSS_FN, tags.CCE if spec.loss == "cross_entropy" else spec.loss)
    log(tags.MODEL_EXCLUDE_BN_FROM_L2, True)
    log(tags.MODEL_L2_REGULARIZATION, spec.weight_decay)
    log(
        tags.OPT_NAME,
        {"sgd": tags.SGD, "momentum": tags.SGD_WITH_MOMENTUM}.get(
            optimizer := str(spec.optimizer), optimizer
        ),
    )
    if spec.optimizer == "momentum":
        log(tags.OPT_MOMENTUM, spec.momentum)
    log(tags.TRAIN_LOOP)
    samples = ((spec.steps or 0) + (spec.warmup or 0)) * global_batch
    for epoch in range(math.ceil(samples / dataset.num_examples_per_epoch("train"))):
        log(tags.TRAIN_EPOCH, epoch)


def _log_preprocessing(spec: TfCnnSpec, size: int, training: bool) -> None:
    log = logger.log
    log(tags.INPUT_ORDER)
    if training:
        log(tags.INPUT_DISTORTED_CROP_MIN_OBJ_COV, 0.0)  # bounding boxes are not read
        log(tags.INPUT_DISTORTED_CROP_RATIO_RANGE, [1 / crops.MAX_ASPECT, crops.MAX_ASPECT])
        log(tags.INPUT_DISTORTED_CROP_AREA_RANGE, [crops.MIN_AREA, 1.0])
        log(tags.INPUT_DISTORTED_CROP_MAX_ATTEMPTS, crops.MAX_ATTEMPTS)
        log(tags.INPUT_RANDOM_FLIP)
    else:
        log(tags.INPUT_RESIZE_ASPECT_PRESERVING, {"min": crops.resolution_before_crop(size)})
        log(tags.INPUT_CENTRAL_CROP, [size, size])
    log(tags.INPUT_RESIZE, [size, size])
    log(tags.INPUT_MEAN_SUBTRACTION, spec.pixel_mean or [127.5] * 3)


def _log_layers(graph: Graph) -> None:
    for layer in graph.layers:
        options, shapes = dict(layer.options), f"{layer.input_shapes} -> {layer.shape}"
        if layer.kind == "conv":
            logger.log(tags.MODEL_HP_CONV2D_FIXED_PADDING, shapes)
            logger.log(tags.MODEL_HP_CONV2D_FIXED_PADDING, options)
        elif layer.kind == "dense":
            logger.log(tags.MODEL_HP_DENSE, layer.shape[-1])
        elif layer.kind == "batch_norm":
            logger.log(tags.MODEL_HP_BATCH_NORM, options | {"shape": layer.shape})
        elif layer.kind == "add":
            logger.log(tags.MODEL_HP_SHORTCUT_ADD)
        elif options.get("function") == "relu":
            logger.log(tags.MODEL_HP_RELU)
        elif options.get("function") == "max":
            logger.log(tags.MODEL_HP_INITIAL_MAX_POOL, shapes)


def log_evaluation(event: Evaluation, trained_on: int, target: float | None) -> None:
    began = event.time - event.seconds
    logger.log(tags.INPUT_SIZE, trained_on, began)
    logger.log(tags.EVAL_START, at=began)
    logger.log(tags.EVAL_STOP, at=event.time)
    logger.log(tags.EVAL_SIZE, event.examples)
    logger.log(tags.EVAL_ACCURACY, {"epoch": int(event.epoch or 0), "value": event.top_1})
    if target:
        logger.log(tags.EVAL_TARGET, target)


def log_end(success: bool) -> None:
    logger.log(tags.RUN_STOP, {"success": success})
    logger.log(tags.RUN_FINAL)
