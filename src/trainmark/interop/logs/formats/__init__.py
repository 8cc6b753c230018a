"""The log formats. Each is a `Run` subclass in a file of its own, registered here."""

FORMATS = {
    name: f"{__name__}.{where}"
    for name, where in {
        "tf_cnn_benchmarks": "tf_cnn:TfCnn",
        "mxnet_speedometer": "speedometer:Speedometer",
        "horovod": "horovod:Horovod",
        "pytorch_imagenet": "pytorch_imagenet:PyTorchImageNet",
        "time_history": "time_history:TimeHistory",
        "dlbs": "dlbs:Dlbs",
        "mlperf": "mlperf:MlPerf",
        "bandwidth_test": "bandwidth:BandwidthTest",
        "shoc_stencil2d": "stencil2d:Stencil2D",
        "hpcg": "hpcg:Hpcg",
        "nccl_tests": "nccl:NcclTests",
    }.items()
}
