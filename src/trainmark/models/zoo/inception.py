"""GoogLeNet and Inception v3 and v4, without auxiliary heads, as in tf_cnn_benchmarks."""

from trainmark.models.builder import Node, PaddingChoice, concat

Kernel = int | tuple[int, int]

ROW3, COLUMN3, ROW7, COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)

# Channels of the 1×1 branch; before and in the 3×3 and the 5×5 branches; after the pool.
GOOGLENET_STAGES = [
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
]


def googlenet(x: Node, classes: int) -> Node:
    x = x.conv(64, 7, 2).max_pool(3, 2, "same").relu().conv(64, 1).relu().conv(192, 3).relu()
    for stage in GOOGLENET_STAGES:
        x = x.max_pool(3, 2, "same")
        for one, before_three, three, before_five, five, pooled in stage:
            x = concat(
                x.conv(one, 1).relu(),
                x.conv(before_three, 1).relu().conv(three, 3).relu(),
                x.conv(before_five, 1).relu().conv(five, 5).relu(),
                x.max_pool(3, 1, "same").conv(pooled, 1).relu(),
            )
    return x.global_average().dense(classes, std=0.01)


def inception3(x: Node, classes: int) -> Node:
    x = _stem(x).max_pool(3)
    x = _unit(_unit(x, 80, 1), 192, 3, 1, "valid").max_pool(3)
    for pooled in (32, 64, 64):
        x = concat(
            _unit(x, 64, 1),
            _chain(x, (48, 1), (64, 5)),
            _chain(x, (64, 1), (96, 3), (96, 3)),
            _pooled(x, pooled),
        )
    x = concat(_halve(x, 384), _halve(_chain(x, (64, 1), (96, 3)), 96), x.max_pool(3))
    for n in (128, 160, 160, 192):
        x = concat(
            _unit(x, 192, 1),
            _chain(x, (n, 1), (n, ROW7), (192, COLUMN7)),
            _chain(x, (n, 1), (n, COLUMN7), (n, ROW7), (n, COLUMN7), (192, ROW7)),
            _pooled(x, 192),
        )
    x = concat(
        _halve(_unit(x, 192, 1), 320),
        _halve(_chain(x, (192, 1), (192, ROW7), (192, COLUMN7)), 192),
        x.max_pool(3),
    )
    for last in (False, True):
        x = concat(
            _unit(x, 320, 1),
            *_fork(_unit(x, 384, 1), 384, ROW3, COLUMN3),
            *_fork(_chain(x, (448, 1), (384, 3)), 384, ROW3, COLUMN3),
            _unit(x.max_pool(3, 1, "same"), 192, 1) if last else _pooled(x, 192),
        )
    return x.global_average().dense(classes)


def inception4(x: Node, classes: int) -> Node:
    x = _stem(x)
    x = concat(x.max_pool(3), _halve(x, 96))
    x = concat(
        _unit(_unit(x, 64, 1), 96, 3, 1, "valid"),
        _unit(_chain(x, (64, 1), (64, COLUMN7), (64, ROW7)), 96, 3, 1, "valid"),
    )
    x = concat(_halve(x, 192), x.max_pool(3))
    for _ in range(4):
        x = concat(
            _pooled(x, 96),
            _unit(x, 96, 1),
            _chain(x, (64, 1), (96, 3)),
            _chain(x, (64, 1), (96, 3), (96, 3)),
        )
    x = concat(x.max_pool(3), _halve(x, 384), _halve(_chain(x, (192, 1), (224, 3)), 256))
    for _ in range(7):
        x = concat(
            _pooled(x, 128),
            _unit(x, 384, 1),
            _chain(x, (192, 1), (224, ROW7), (256, COLUMN7)),
            _chain(x, (192, 1), (192, ROW7), (224, COLUMN7), (224, ROW7), (256, COLUMN7)),
        )
    x = concat(
        x.max_pool(3),
        _halve(_unit(x, 192, 1), 192),
        _halve(_chain(x, (256, 1), (256, ROW7), (320, COLUMN7)), 320),
    )
    for _ in range(3):
        x = concat(
            _pooled(x, 256),
            _unit(x, 256, 1),
            *_fork(_unit(x, 384, 1), 256, ROW3, COLUMN3),
            *_fork(_chain(x, (384, 1), (448, ROW3), (512, COLUMN3)), 256, COLUMN3, ROW3),
        )
    return x.global_average().dropout(0.2).dense(classes)


def _unit(
    x: Node, channels: int, kernel: Kernel, stride: int = 1, padding: PaddingChoice = "same"
) -> Node:
    x = x.conv(channels, kernel, stride, padding, bias=False)
    return x.batch_norm(epsilon=1e-3, decay=0.999, scale=None).relu()


def _chain(x: Node, *units: tuple[int, Kernel]) -> Node:
    for channels, kernel in units:
        x = _unit(x, channels, kernel)
    return x


def _fork(x: Node, channels: int, *kernels: Kernel) -> list[Node]:
    return [_unit(x, channels, kernel) for kernel in kernels]


def _halve(x: Node, channels: int) -> Node:
    return _unit(x, channels, 3, 2, "valid")


def _pooled(x: Node, channels: int) -> Node:
    return _unit(x.average_pool(3, 1, "same"), channels, 1)


def _stem(x: Node) -> Node:
    return _unit(_unit(_halve(x, 32), 32, 3, 1, "valid"), 64, 3)
