description: Loaders alone, and what they cost training. Takes --data imagenet=DIR.
runs:
  - benchmark: input
    real_data: imagenet
    zip:
      loader: [trainmark, trainmark, dataloader]
      cache: [false, true, false]
  - benchmark: input
    real_data: imagenet
    framework: tensorflow
    loader: tfdata
    only: {installed: true}
  - benchmark: train
    model: resnet50
    matrix:
      real_data: [synthetic, imagenet]
