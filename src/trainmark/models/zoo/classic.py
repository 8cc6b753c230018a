"""Plain stacks of convolutions, as tf_cnn_benchmarks defines them.

A ReLU follows its max pool, which gives the same values and gradients from fewer pixels.
"""

from trainmark.models.builder import Node

VGG_STAGES = {11: (1, 1, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def trivial(x: Node, classes: int) -> Node:
    return x.flatten().dense(1).relu().dense(4096).relu().dense(classes)


def lenet(x: Node, classes: int) -> Node:
    x = x.conv(32, 5).max_pool(2).relu()
    x = x.conv(64, 5).max_pool(2).relu()
    return x.flatten().dense(512).relu().dense(classes)


def alexnet(x: Node, classes: int) -> Node:
    x = x.conv(64, 11, 4, "valid").max_pool(3).relu()
    x = x.conv(192, 5).max_pool(3).relu()
    x = x.conv(384, 3).relu().conv(384, 3).relu().conv(256, 3).max_pool(3).relu()
    return _classifier(x, 4096, classes)


def cifar_alexnet(x: Node, classes: int) -> Node:
    lrn = (4, 0.001 / 9, 0.75)
    x = x.conv(64, 5).max_pool(3, 2, "same").relu().lrn(*lrn)
    x = x.conv(64, 5).relu().lrn(*lrn).max_pool(3, 2, "same")
    return x.flatten().dense(384).relu().dense(192).relu().dense(classes)


def overfeat(x: Node, classes: int) -> Node:
    x = x.conv(96, 11, 4, "valid").max_pool(2).relu()
    x = x.conv(256, 5, 1, "valid").max_pool(2).relu()
    x = x.conv(512, 3).relu().conv(1024, 3).relu().conv(1024, 3).max_pool(2).relu()
    return _classifier(x, 3072, classes)


def vgg(x: Node, classes: int, depth: int) -> Node:
    for channels, convolutions in zip((64, 128, 256, 512, 512), VGG_STAGES[depth], strict=True):
        for _ in range(convolutions - 1):
            x = x.conv(channels, 3).relu()
        x = x.conv(channels, 3).max_pool(2).relu()
    return _classifier(x, 4096, classes)


def _classifier(x: Node, width: int, classes: int) -> Node:
    return x.flatten().dense(width).relu().dropout().dense(4096).relu().dropout().dense(classes)
