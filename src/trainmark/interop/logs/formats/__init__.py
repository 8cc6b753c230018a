"""The log formats. Each is a `LogRun` subclass, named here so that it loads only when needed."""

FORMATS = {
    name: f"{__name__}.{where}"
    for name, where in {
        "tf_cnn_benchmarks": "tf_cnn:TfCnn",
        "mxnet_speedometer": "training:Speedometer",
        "horovod": "training:Horovod",
        "pytorch_imagenet": "training:PyTorchImageNet",
        "time_history": "training:TimeHistory",
        "dlbs": "tf_cnn:Dlbs",
        "mlperf": "mlperf:MlPerf",
        "bandwidth_test": "hardware:BandwidthTest",
        "shoc_stencil2d": "hardware:Stencil2D",
        "hpcg": "hardware:Hpcg",
        "nccl_tests": "hardware:NcclTests",
    }.items()
}
