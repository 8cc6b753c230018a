"""Residual networks. v1.5 is torchvision's; v1 and v2 are those of tf_cnn_benchmarks."""

from trainmark.models.builder import Node, PaddingChoice

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}

# Branches start small, so that a deep stack neither explodes in fp16 nor trains chaotically.
BRANCH_SCALE = 0.2

Convolution = tuple[int, int, int, PaddingChoice]  # channels, kernel, stride, padding


def resnet(x: Node, classes: int, depth: int, version: str) -> Node:
    x = x.conv(64, 7, 2, 3, bias=False).batch_norm().relu()
    x = x.max_pool(3, 2, 1 if version == "v1.5" else "same")
    for stage, blocks in enumerate(BLOCKS[depth]):
        width = 64 * 2**stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            branch: list[Convolution]
            if depth < 50:
                branch = [(width, 3, stride, 1), (width, 3, 1, 1)]
            else:
                first, second = (1, stride) if version == "v1.5" else (stride, 1)
                branch = [(width, 1, first, 0), (width, 3, second, 1), (4 * width, 1, 1, 0)]
            x = _block(x, branch, stride, version, project=True)
    return _classifier(x, classes, version)


def cifar_resnet(x: Node, classes: int, depth: int, version: str) -> Node:
    x = x.conv(16, 3, bias=False).batch_norm()
    if version == "v2":
        x = x.relu()
    for stage, width in enumerate((16, 32, 64)):
        for block in range((depth - 2) // 6):
            stride = 2 if stage and not block else 1
            branch: list[Convolution] = [(width, 3, stride, "same"), (width, 3, 1, "same")]
            x = _block(x, branch, stride, version, project=False)
    return _classifier(x, classes, version)


def _block(x: Node, branch: list[Convolution], stride: int, version: str, project: bool) -> Node:
    y = source = _preactivate(x) if version == "v2" else x
    for convolution in branch[:-1]:
        y = y.conv(*convolution, bias=False).batch_norm().relu()
    if version == "v2":
        y = y.conv(*branch[-1], bias=False, std=BRANCH_SCALE / branch[-1][1] / y.channels**0.5)
    else:
        y = y.conv(*branch[-1], bias=False).batch_norm(scale=BRANCH_SCALE)
    if y.shape != x.shape and project:
        x = source.conv(y.channels, 1, stride, bias=False)
        x = x if version == "v2" else x.batch_norm()
    elif y.shape != x.shape:
        x = x.shortcut(y.channels, stride)
    return y + x if version == "v2" else (y + x).relu()


def _preactivate(x: Node) -> Node:
    return x.batch_norm(epsilon=1e-3, decay=0.999, scale=None).relu()


def _classifier(x: Node, classes: int, version: str) -> Node:
    return (_preactivate(x) if version == "v2" else x).global_average().dense(classes)
