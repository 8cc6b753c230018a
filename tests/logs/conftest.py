"""A small log in each format, and its right reading."""

import json
from typing import NamedTuple

import pytest

from trainmark.core.events import RunCreated
from trainmark.interop.logs import LogReader
from trainmark.interop.logs.formats import FORMATS
from trainmark.results.finalize import finalize


class Example(NamedTuple):
    text: str
    rate: float
    unit: str
    spec: dict
    last_figure: str | None = None  # a log that is cut before this is incomplete


def mllog(seconds, key, value=None, **metadata):
    entry = {"time_ms": seconds * 1000, "key": key, "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(entry)}\n"


EXAMPLES = {
    "tf_cnn_benchmarks": Example(
        "TensorFlow:  1.15\nModel:       vgg16\nMode:        training\nBatch size:  64 global\n"
        "             32 per device\nDevices:     ['/gpu:0', '/gpu:1']\nData format: NCHW\n"
        "1\timages/sec: 90.0 +/- 0.0 (jitter = 0.0)\t7.500\n"
        "10\timages/sec: 101.0 +/- 0.5 (jitter = 1.0)\t7.250\ntotal images/sec: 100.25\n",
        100.25,
        "images/s",
        {"model": "vgg16", "batch_size": 32, "devices": 2, "forward_only": False},
        "total images",
    ),
    "mxnet_speedometer": Example(
        "start with arguments Namespace(batch_size=64, gpus='0,1', network='alexnet')\n"
        "Epoch[0] Batch [0-20]\tSpeed: 5.00 samples/sec\taccuracy=nan\n"
        "Epoch[0] Batch [20-40]\tSpeed: 100.00 samples/sec\taccuracy=0.1\n"
        "Epoch[1] Batch [0-20]\tSpeed: 3e+02 samples/sec\taccuracy=0.1\n",
        150,
        "samples/s",
        {"model": "alexnet", "batch_size": 32},
    ),
    "horovod": Example(
        "Model: resnet50\nBatch size: 32\nNumber of GPUs: 4\nIter #0: 100.0 img/sec per GPU\n"
        "Iter #1: 102.0 img/sec per GPU\nImg/sec per GPU: 101.0 +-2.0\n"
        "Total img/sec on 4 GPU(s): 404.0 +-7.8\n",
        404,
        "images/s",
        {"model": "resnet50", "batch_size": 32, "devices": 4},
        "Total img",
    ),
    "pytorch_imagenet": Example(
        "Namespace(arch='resnet18', batch_size=10)\n=> creating model 'resnet18'\n"
        "Epoch: [0][ 1/20]\tTime 12.000 (12.000)\tLoss 7.1e+00 (7.1e+00)\n"
        "Epoch: [0][11/20]\tTime  0.700 ( 2.000)\tLoss 7.1e+00 (7.1e+00)\n"
        "Test: [1/5]\tTime  9.000 ( 9.000)\n"
        "Epoch: [1][ 1/20]\tTime  3.000 ( 3.000)\tLoss 7.1e+00 (7.1e+00)\n"
        "Epoch: [1][11/20]\tTime  0.700 ( 1.000)\tLoss 7.1e+00 (7.1e+00)\n",
        10,
        "images/s",
        {"model": "resnet18", "batch_size": 10},
    ),
    "time_history": Example(
        "TimeHistory: 90.00 seconds, 3.33 examples/second between steps 0 and 10\n"
        "TimeHistory: 3.00 seconds, 100.00 examples/second between steps 10 and 20\n"
        "TimeHistory: 1.00 seconds, 300.00 examples/second between steps 20 and 30\n",
        150,
        "examples/s",
        {"framework": "tensorflow"},
    ),
    "dlbs": Example(
        '__exp.model__="vgg16"\n__exp.phase__="inference"\n__exp.replica_batch__=16\n'
        '__exp.status__="ok"\n__results.throughput__= 2.5e3\n__exp.model_title__="VGG16"\n',
        2500,
        "images/s",
        {"model": "vgg16", "batch_size": 16, "forward_only": True},
        "__results.throughput",
    ),
    "mlperf": Example(
        mllog(0, "submission_benchmark", "resnet")
        + mllog(1, "run_start")
        + mllog(1, "train_samples", 1000)
        + "".join(
            mllog(start, "epoch_start", epoch_num=n) + mllog(stop, "epoch_stop", epoch_num=n)
            for n, (start, stop) in enumerate([(1, 50), (50, 60), (70, 100), (100, 101)])
        )
        + mllog(102, "run_stop", status="success"),
        50,
        "samples/s",
        {"model": "resnet"},
        ':::MLLOG {"time_ms": 102000',
    ),
    "bandwidth_test": Example(
        "[CUDA Bandwidth Test] - Starting...\n Device 0: Card\n\n"
        " Host to Device Bandwidth, 1 Device(s)\n PINNED Memory Transfers\n"
        "   Transfer Size (Bytes)\tBandwidth(MB/s)\n   1024\t\t500.0\n   2048\t\t1000.0\n\n"
        " Device to Host Bandwidth, 1 Device(s)\n PINNED Memory Transfers\n"
        "   Transfer Size (Bytes)\tBandwidth(MB/s)\n   1024\t\t2000.0\n\nResult = PASS\n",
        1.048576,
        "GB/s",
        {"pinned": True, "direction": "host_to_device"},
        "Result =",
    ),
    "shoc_stencil2d": Example(
        "Performing stencil operation on chosen device\n0 validation errors\n"
        "DP_Sten2D(max)\t1000:64x64:8x256\tGFLOPS\t99\t1\t1\t1\t1\n"
        "DP_Sten2D(median)\t1000:64x64:8x256\tGFLOPS\t40.5\t1\t1\t1\t1\n"
        "SP_Sten2D(median)\t1000:64x64:8x256\tGFLOPS\t80.5\t1\t1\t1\t1\n",
        40.5,
        "GFLOP/s",
        {"precision": "fp64", "grid": "64x64"},
        "DP_Sten2D(median)",
    ),
    "hpcg": Example(
        "HPCG-Benchmark\nversion=3.1\nGlobal Problem Dimensions::Global nx=104\n"
        "Final Summary::HPCG result is VALID with a GFLOP/s rating of=1.75\n"
        "Final Summary::HPCG 2.4 rating for historical reasons is=1.9\n",
        1.75,
        "GFLOP/s",
        {"global_nx": 104},
        "Final Summary",
    ),
    "nccl_tests": Example(
        "# nThread 1 nGpus 2 minBytes 8 maxBytes 1024 step: 2(factor)\n"
        "#  Rank  1 Group  0 Pid 7 on a device 1\n# Out of bounds values : 0 OK\n"
        "# Avg bus bandwidth    : 3.5e-08\n",
        3.5e-8,
        "GB/s",
        {"devices": 2, "max_bytes": 1024},
        "# Avg",
    ),
}


@pytest.fixture(params=FORMATS)
def example(request):
    """Registering a format without an example fails here."""
    return EXAMPLES[request.param]


@pytest.fixture
def logs():
    return {name: each.text for name, each in EXAMPLES.items()}


@pytest.fixture
def read():
    """The Results of a log that is given as one or more chunks."""

    def results(*chunks, pattern=None, launched=0):
        reader = LogReader(pattern, launched)
        for chunk in chunks:
            reader.feed(chunk if isinstance(chunk, bytes) else chunk.encode())
        runs = reader.finish_runs()
        return [finalize([_created(events[0]), *events]) for events in runs]

    return results


def _created(facts):
    return RunCreated(id="", started="", benchmark=facts.benchmark, requested=facts.spec)
