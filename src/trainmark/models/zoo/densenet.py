"""DenseNets for CIFAR-10, without bottlenecks or compression (Huang et al., 2017)."""

from trainmark.models.builder import Node, concat


def densenet(x: Node, classes: int, depth: int, growth: int) -> Node:
    x = x.conv(16, 3, bias=False)
    for block in range(3):
        if block:
            x = x.batch_norm().relu().conv(x.channels, 1, bias=False).average_pool(2)
        for _ in range((depth - 4) // 3):
            x = concat(x, x.batch_norm().relu().conv(growth, 3, bias=False))
    return x.batch_norm().relu().global_average().dense(classes)
