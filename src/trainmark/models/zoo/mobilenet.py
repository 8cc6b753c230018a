"""MobileNetV2, as torchvision defines it."""

from trainmark.models.builder import Node

# expansion, channels, blocks, first stride
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def mobilenet_v2(x: Node, classes: int) -> Node:
    x = _unit(x, 32, 3, 2)
    for expansion, channels, blocks, first_stride in STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            y = x if expansion == 1 else _unit(x, expansion * x.channels, 1)
            y = _unit(y, y.channels, 3, stride, groups=y.channels)
            y = y.conv(channels, 1, bias=False).batch_norm()
            x = y + x if stride == 1 and channels == x.channels else y
    return _unit(x, 1280, 1).global_average().dropout(0.2).dense(classes)


def _unit(x: Node, channels: int, kernel: int, stride: int = 1, groups: int = 1) -> Node:
    x = x.conv(channels, kernel, stride, kernel // 2, groups=groups, bias=False)
    return x.batch_norm().activation("relu6")
