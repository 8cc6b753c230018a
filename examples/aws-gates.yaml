# The performance thresholds of AWS's Deep Learning Containers, as trainmark gates.
#
#     trainmark check --gates examples/aws-gates.yaml
#
# AWS set them in 2020 for one machine each: c5.18xlarge for the CPU, and p3.16xlarge (8 V100) for
# the GPU. On other hardware they say little, so take this file as a pattern.
#
# Every gate is optional, so that one run can be checked; a check that matches no gate at all is
# still an error. For a program that trainmark only watches, labels supply the facts:
# --label framework=tensorflow --label framework_version=2.9.1 --label device=gpu ...

gates:
  # Training, in images a second. TensorFlow's limits are the same for synthetic and real data.
  - &gate
    optional: true
    where: &tensorflow
      {benchmark: train, forward_only: false, framework: tensorflow, model: [resnet50, resnet50_v1.5], device: cpu}
    min: {"<2.0": 50, ">=2.0": 50}
  - {<<: *gate, where: {<<: *tensorflow, device: gpu}, min: {"<2.0": 5000, ">=2.0": 7000}}
  - <<: *gate
    where: {benchmark: train, forward_only: false, framework: mxnet, model: resnet18_v2, dataset: cifar10, device: cpu}
    min: {">=1.0": 1000}
  - <<: *gate
    where: {benchmark: train, forward_only: false, framework: mxnet, model: resnet50_v2, device: gpu}
    min: {">=1.0": 4500}
  - <<: *gate
    where: {benchmark: train, forward_only: false, framework: torch, model: resnet50, data: null, device: gpu}
    min: {">=1.0": 2400}

  # ImageNet training scripts, whose metrics a post_process function reads. Times are in seconds.
  - optional: true
    where: {benchmark: watch, framework: torch, dataset: imagenet, device: gpu}
    metric: epoch_time
    max: {">=1.0": 660}
  - optional: true
    where: &mxnet_script {benchmark: watch, framework: mxnet, dataset: imagenet, device: gpu}
    metric: epoch_time
    max: {">=1.0": 120}
  - {optional: true, where: *mxnet_script, metric: accuracy, min: {">=1.0": 0.9}}

  # TensorFlow on SageMaker, in images a second.
  - <<: *gate
    where: &sagemaker {benchmark: watch, platform: sagemaker, framework: tensorflow, device: cpu, nodes: 1}
    min: {">=2.0": 30}
  - {<<: *gate, where: {<<: *sagemaker, nodes: 4}, min: {">=2.0": 20}}
  - {<<: *gate, where: {<<: *sagemaker, device: gpu, nodes: [1, 4]}, min: {">=2.0": 2500}}

  # MXNet inference, in images a second.
  - {<<: *gate, where: {forward_only: true, framework: mxnet, device: cpu}, min: {">=1.0": 100}}
  - {<<: *gate, where: {forward_only: true, framework: mxnet, device: gpu}, min: {">=1.0": 4500}}

  # TensorFlow inference: the 99th percentile of the latency, in seconds.
  - &latency
    optional: true
    metric: step_time_p99
    where: &tf_cpu {forward_only: true, framework: tensorflow, device: cpu, model: inception3}
    max: {"<2.4": 0.06, ">=2.4": 0.11}
  - {<<: *latency, where: {<<: *tf_cpu, model: rcnn_resnet101_kitti}, max: {"<2.4": 0.65, ">=2.4": 2.1}}
  - {<<: *latency, where: {<<: *tf_cpu, model: resnet50_v2}, max: 0.35}
  - {<<: *latency, where: {<<: *tf_cpu, model: mnist}, max: {"<2.4": 0.00045, ">=2.4": 0.001}}
  - {<<: *latency, where: {<<: *tf_cpu, model: ssd_resnet50_coco}, max: {"<2.4": 0.4, ">=2.4": 1.2}}
  - {<<: *latency, where: &tf_gpu {<<: *tf_cpu, device: gpu}, max: 0.04}
  - {<<: *latency, where: {<<: *tf_gpu, model: rcnn_resnet101_kitti}, max: 0.06}
  - {<<: *latency, where: {<<: *tf_gpu, model: resnet50_v2}, max: 0.014}
  - {<<: *latency, where: {<<: *tf_gpu, model: mnist}, max: 0.0024}
  - {<<: *latency, where: {<<: *tf_gpu, model: ssd_resnet50_coco}, max: 0.1}

  # PyTorch inference, likewise. AWS states these in milliseconds.
  - {<<: *latency, where: &torch_cpu {<<: *tf_cpu, framework: torch, model: resnet18}, max: 0.08}
  - {<<: *latency, where: {<<: *torch_cpu, model: mobilenet_v2}, max: 0.06}
  - {<<: *latency, where: {<<: *torch_cpu, model: googlenet}, max: 0.12}
  - {<<: *latency, where: {<<: *torch_cpu, model: densenet121}, max: 0.2}
  - {<<: *latency, where: {<<: *torch_cpu, model: inception3}, max: 0.25}
  - {<<: *latency, where: {<<: *torch_cpu, model: bert_128}, max: 0.3}
  - {<<: *latency, where: &torch_gpu {<<: *torch_cpu, device: gpu}, max: 0.0075}
  - {<<: *latency, where: {<<: *torch_gpu, model: mobilenet_v2}, max: 0.013}
  - {<<: *latency, where: {<<: *torch_gpu, model: googlenet}, max: 0.018}
  - {<<: *latency, where: {<<: *torch_gpu, model: densenet121}, max: 0.04}
  - {<<: *latency, where: {<<: *torch_gpu, model: inception3}, max: 0.03}
  - {<<: *latency, where: {<<: *torch_gpu, model: bert_128}, max: 0.02}
