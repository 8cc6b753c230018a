import pytest
import torch

from trainmark.frameworks.torch.operators import Convolution, faster_weight_gradient


@pytest.mark.parametrize("padding", [(0, 0), (1, 1), (1, 0)])
@pytest.mark.parametrize(
    ("shape", "outputs", "way"),
    [((8, 264, 5, 6), 256, "_over_the_batch"), ((2, 128, 5, 32), 136, "_channels_first")],
)
def test_each_way_gives_autograd_s_gradients(shape, outputs, way, padding):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(each).contiguous(memory_format=torch.channels_last).requires_grad_()
        for each in (shape, (outputs, shape[1], 3, 3))
    )
    given = x, weight, torch.randn(outputs, requires_grad=True)
    faster = faster_weight_gradient(x, weight)
    assert faster.__name__ == way
    wanted = torch.conv2d(*given, padding=padding)
    found = Convolution.apply(*given, padding, faster)
    upstream = torch.randn_like(wanted)
    for ours, theirs in zip(
        *((y, *torch.autograd.grad(y, given, upstream)) for y in (found, wanted)), strict=True
    ):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
