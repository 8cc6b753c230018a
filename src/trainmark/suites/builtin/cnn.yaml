description: PerfKit's five models, in fp32.
defaults:
  precision: fp32
runs:
  - name: gpu
    benchmark: train
    only: {device: gpu}
    zip:  # PerfKit's batch sizes for a K80, which any later card holds
      model: &models [inception3, vgg16, alexnet, resnet50_v1, resnet152_v1]
      batch_size: [64, 32, 512, 64, 32]
  - name: cpu
    benchmark: train
    only: {device: cpu}
    matrix:
      model: *models
