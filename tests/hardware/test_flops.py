import pytest
import torch
from torch import nn

from trainmark.frameworks.torch.flops import count_flops


@pytest.mark.parametrize("training", [True, False])
def test_attention_counts_whichever_kernel_runs(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).train(training)
    per_token = 2 * (4 * 8 * 8 + 2 * 8 * 16) + 4 * 5 * 8
    assert count_flops(lambda: layer(torch.ones(3, 5, 8))) == 3 * 5 * per_token


def test_groups_spare_products_and_other_layers_are_free():
    layers = nn.Sequential(
        nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.Upsample(4, mode="bilinear")
    )
    assert count_flops(lambda: layers(torch.ones(2, 4, 5, 5))) == 2 * (2 * 6 * 9) * (2 * 9)


def test_work_without_a_formula_is_not_taken_to_be_free():
    with pytest.raises(ValueError, match=r"no formula for aten\.mv"):
        count_flops(lambda: torch.ones(2, 2) @ torch.ones(2))
