import pytest
from support import run_ok

import trainmark

VIEWING = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = torch.nn.Conv2d(3, 4, 32, 32), torch.nn.LazyLinear(7)
    def forward(self, x):
        return self.out(self.conv(x).view(len(x), -1))
def build():
    return Net()
"""

OWN_LOSS = """
import torch
class Net(torch.nn.Linear):
    def forward(self, features, scale):
        assert not self.training or len(features) == 5
        return {"loss": (super().forward(features) * scale).square().mean()}
def build():
    return Net(4, 2), {"features": torch.randn(3, 4), "scale": 2}
"""


@pytest.mark.parametrize("model", ["torchvision:squeezenet1_1", "timm:resnet10t"])
def test_a_library_model_follows_the_data(mnist, model):
    result = run_ok(model=model, data=mnist, steps=1, warmup=1)
    assert (result.spec["classes"], result.spec["image_size"]) == (10, 28)
    assert result.value("loss") > 0


def test_a_classifier_keeps_its_own_classes_and_may_use_view(model_file):
    result = run_ok(model=model_file(VIEWING), steps=2)
    assert (result.spec["classes"], result.spec["layout"]) == (7, "channels_first")
    assert result.value("parameters") == 4 * (3 * 32 * 32 + 1) + 7 * (4 * 49 + 1)
    assert any(".view()" in note for note in result.notes)


def test_an_example_batch_is_stretched_to_the_batch_size(model_file):
    result = run_ok(model=model_file(OWN_LOSS), batch_size=5, steps=4, warmup=1)
    assert (result.value("samples"), result.metrics["throughput"].unit) == (20, "samples/s")
    assert result.model == {"input_shapes": {"features": [5, 4]}, "loss": "the model's own loss"}
    assert result.metrics["loss"].unit == "unitless"


def test_a_function_that_returns_something_else_is_refused(model_file):
    with pytest.raises(trainmark.UsageError, match="must return a layer graph"):
        run_ok(model=model_file("def build(): return 3"))
