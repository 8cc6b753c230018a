description: A first look at a machine, in under 3 minutes on 2 cores.
runs:
  - benchmark: matmul
    max_time: 5
  - benchmark: bandwidth
    max_time: 5
  - benchmark: train
    max_time: 15
    compile: false
    matrix:
      model: [resnet50, mobilenet_v2, vit_s16]
  - name: resnet50-forward-only
    benchmark: train
    model: resnet50
    forward_only: true
    compile: false
    max_time: 8
