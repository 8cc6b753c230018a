description: The matrix of AWS's container gates. Takes --data imagenet=DIR and cifar10=DIR.
runs:
  - name: tensorflow-cpu
    benchmark: train
    framework: tensorflow
    only: {device: cpu, installed: true}
    model: resnet50
  - name: tensorflow-gpu
    benchmark: train
    framework: tensorflow
    only: {device: gpu, installed: true}
    model: resnet50
    devices: all
    batch_size: 256
    precision: fp16
    matrix:
      real_data: [synthetic, imagenet]
  - name: pytorch-cpu
    benchmark: train
    framework: torch
    only: {device: cpu, installed: true}
    model: resnet50
  - name: pytorch-gpu
    benchmark: train
    framework: torch
    only: {device: gpu, installed: true}
    model: resnet50
    devices: all
    batch_size: 64
    matrix:
      real_data: [synthetic, imagenet]
  - name: mxnet-cpu
    benchmark: train
    framework: mxnet
    only: {device: cpu, installed: true}
    model: resnet18_v2
    dataset: cifar10
    batch_size: 64
    matrix:
      real_data: [synthetic, cifar10]
  - name: mxnet-gpu
    benchmark: train
    framework: mxnet
    only: {device: gpu, installed: true}
    model: resnet50_v2
    devices: all
    batch_size: 256
    precision: fp16
    matrix:
      real_data: [synthetic, imagenet]
