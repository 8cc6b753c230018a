description: Language models in tokens/s, as large as the target holds.
runs:
  - name: gpu-small
    benchmark: train
    only: {device: gpu}
    matrix:
      model: [gpt2, smollm2_135m]
  - name: gpu-medium
    benchmark: train
    only: {device: gpu, gpu_memory: 20}
    model: qwen3_0.6b
    sequence_length: 2048
  - name: gpu-large
    benchmark: train
    only: {device: gpu, gpu_memory: 38}
    model: llama3_1b
    sequence_length: 2048
  - name: gpu-8b-blocks
    benchmark: train
    only: {device: gpu, gpu_memory: 70}
    model: llama3_8b
    layers: 4
    sequence_length: 8192
    batch_size: 1
  - name: gpu-8b-sharded  # as in torchtitan's published runs, but with half their batch
    benchmark: train
    only: {device: gpu, gpu_memory: 70, enough_devices: true}
    model: llama3_8b
    devices: 8
    strategy: sharded
    activation_checkpointing: selective
    sequence_length: 8192
    batch_size: 1
  - name: cpu
    benchmark: train
    only: {device: cpu}
    max_time: 20
    zip:
      model: [llama_tiny, gpt2, smollm2_135m]
      sequence_length: [128, 256, 256]
