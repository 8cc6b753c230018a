description: ResNet-50 on 1, 2, 4 and 8 devices, and the all-reduce between them.
runs:
  - name: gpu
    benchmark: train
    only: {device: gpu, enough_devices: true}
    model: resnet50
    matrix:
      devices: [1, 2, 4, 8]
  - name: cpu
    benchmark: train
    only: {device: cpu, enough_devices: true}
    model: resnet50
    threads: 1  # so that each rank adds a core
    batch_size: 4
    matrix:
      devices: [1, 2, 4, 8]
  - benchmark: allreduce
    only: {enough_devices: true}
    size: 64k:64M
    max_time: 5
    matrix:
      devices: [2, 8]
