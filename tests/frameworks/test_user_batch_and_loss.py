"""What is worked out about a user's module, and what is refused. All in this process."""

from types import SimpleNamespace

import pytest
import torch
from frameworks.user_modules import PEAK, Net, X, Y, built, labels, rows, takes_anything
from torch import nn

from trainmark.benchmarks.train.steps import synthetic_batches_on_device
from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.blocks import sharding_units
from trainmark.frameworks.torch.flops import count_flops
from trainmark.models import TorchModel, images, tokens
from trainmark.spec.input import InputSpec
from trainmark.spec.train import TrainSpec

__all__ = ["built"]  # a fixture


def running_sum(net, x):
    return net.a(x).cumsum(0)


def transposing(net, x):
    return net.a(x.transpose(0, 1))[0][-1]


BATCHES = {
    "plain": (
        lambda: (nn.Linear(6, 3), (rows(5, 6), labels(5))),
        {"input": [2, 6], "targets": [2]},
    ),
    "lstm": (lambda: (nn.LSTM(6, 3), rows(9, 5, 6)), {"input": [9, 2, 6]}),
    "state": (
        lambda: (nn.GRU(6, 3, 4, batch_first=True), {"input": rows(5, 9, 6), "hx": rows(4, 5, 3)}),
        {"input": [2, 9, 6], "hx": [4, 2, 3]},
    ),
    "transformer": (
        lambda: (
            nn.TransformerEncoderLayer(6, 2, 4),
            ({"src": rows(9, 5, 6), "src_mask": rows(9, 9)}, labels(9, 5)),
        ),
        {"src": [9, 2, 6], "src_mask": [9, 9], "targets": [9, 2]},
    ),
    "transposed inside": (
        lambda: (Net(transposing, a=nn.LSTM(6, 3)), rows(5, 9, 6)),
        {"input_0": [2, 9, 6]},
    ),
    "hand-written recurrence": (lambda: (Net(running_sum), rows(9, 5, 6)), {"input_0": [9, 2, 6]}),
    "recurrence with only a loss": (
        lambda: (Net(lambda net, x: running_sum(net, x).square().mean()), rows(9, 5, 6)),
        {"input_0": [9, 2, 6]},
    ),
    "noisy loss": (
        lambda: (Net(lambda net, x: net.a(x + rows(*x.shape)).square().mean()), rows(5, 9, 6)),
        {"input_0": [2, 9, 6]},
    ),
    "shared positions": (
        lambda: (takes_anything(), {"positions": labels(1, 9), "ids": labels(5, 9)}),
        {"positions": [1, 9], "ids": [2, 9]},
    ),
    "image list": (
        lambda: (takes_anything(), {"images": [rows(3, 4 + each, 4) for each in range(5)]}),
        {"images[0]": [3, 4, 4], "images[1]": [3, 5, 4]},
    ),
    "ragged list": (
        lambda: (takes_anything(), {"texts": [labels(1 + each) for each in range(5)]}),
        {"texts[0]": [1], "texts[1]": [2]},
    ),
    "list of batches": (
        lambda: (takes_anything(), ({"maps": [rows(5, 8), rows(5, 4)]}, labels(5))),
        {"maps[0]": [2, 8], "maps[1]": [2, 4], "targets": [2]},
    ),
}


@pytest.mark.parametrize(("function", "shapes"), BATCHES.values(), ids=BATCHES)
def test_the_batch_is_found_and_cut_along_its_own_axis(built, function, shapes):
    assert built(function).spec.batch_size == 5
    cut = built(function, batch_size=2)
    assert cut.input_shapes == shapes
    assert cut.step()[1]


UNKNOWN_BATCHES = {
    "differ in their first axis": lambda: (takes_anything(), {"x": rows(5, 6), "y": rows(2, 7)}),
    "inputs differ": lambda: (takes_anything(), {"ids": labels(1, 9), "mask": rows(9, 9)}),
    "list of samples or of batches": lambda: (takes_anything(), {"x": [rows(4, 6)] * 5}),
    "no output has the 6 rows": lambda: (Net(lambda net, x: net.a.weight @ x), rows(6)),
    "Linear takes 1 for the batch": lambda: (nn.Linear(6, 6), torch.ones(6)),
    "Conv1d takes 1 for the batch": lambda: (nn.Conv1d(6, 6, 1), rows(6, 9)),
    "GRU takes 1 for the batch": lambda: (nn.GRU(6, 3, batch_first=True), rows(9, 6)),
    "batch_size of 9": lambda batch_size=9: (nn.Embedding(3, 2), labels(5, 9)),
    "LSTM takes 1 for the batch": lambda: (nn.LSTM(6, 3), rows(9, 6)),
    "unlike": lambda: (nn.LSTM(6, 3), (rows(5, 9, 6), labels(5))),
    "affect each other": lambda: (Net(lambda n, x: running_sum(n, x).cumsum(1)), rows(9, 5, 6)),
    "no input shows": lambda batch_size: (nn.Linear(6, 3), rows(3 * batch_size, 6)),
}


@pytest.mark.parametrize(("cause", "function"), UNKNOWN_BATCHES.items(), ids=UNKNOWN_BATCHES)
def test_a_batch_in_doubt_is_refused_with_the_line_to_add(built, cause, function):
    with pytest.raises(UsageError, match=rf"{cause}.*return TorchModel\(.*batch_size=N"):
        built(function)


def test_a_batch_whose_axis_is_unknown_is_never_cut(built):
    stated = TorchModel(takes_anything(), (rows(7, 6), rows(2, 9)), batch_size=4)
    for model in (stated, (nn.LSTM(6, 3), rows(4, 4, 6))):
        assert built(model).spec.batch_size == 4
        with pytest.raises(UsageError, match=r"cannot safely be cut.*`batch_size` parameter"):
            built(model, batch_size=2)


def test_a_function_builds_the_batch_that_it_is_asked_for(built):
    run = built(lambda batch_size=4: (nn.GRU(6, 3), rows(9, batch_size, 6)), batch_size=3)
    assert (run.spec.batch_size, run.input_shapes) == (3, {"input": [9, 3, 6]})


def test_a_detector_is_given_its_targets_and_trains_every_loss(built):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, images, targets=None):
            if not self.training:
                return [{"boxes": rows(7, 4)} for _ in images]
            boxes = torch.cat([each["boxes"] for each in targets])
            return {"box": self.a(boxes).sum(), "label": self.b(boxes).sum()}

    batch = [rows(3, 8, 8)] * 2, [{"boxes": rows(count, 4)} for count in (1, 6)]
    run = built((Detector(), batch), batch_size=3)
    assert (run.loss, run.unit, len(run.step()[1])) == ("sum of box, label", "unitless", 4)
    assert run.input_shapes["targets[2].boxes"] == [1, 4]


def test_trial_passes_leave_the_running_statistics_alone(built):
    norm = nn.BatchNorm1d(6)
    built((norm, X))
    assert (norm.num_batches_tracked, norm.running_mean.abs().sum()) == (0, 0)


def test_a_classifier_with_an_output_class_gets_the_images_it_was_built_for(built):
    def build(image_size=4, channels=1):
        layer = nn.Linear(image_size**2 * channels, 7)
        return Net(lambda net, x: SimpleNamespace(loss=None, logits=net.a(x.flatten(1))), a=layer)

    run = built(build, batch_size=2, train_accuracy=True)
    assert (run.input_shapes, run.spec.classes) == ({"images": [2, 1, 4, 4]}, 7)
    assert (run.loss, len(run.step()[1])) == ("cross-entropy", 2)
    inference = built(build, batch_size=2, forward_only=True)
    logits = inference.job.trainer.forward(next(synthetic_batches_on_device(inference.job)).inputs)
    assert (inference.loss, logits.shape) == (None, (2, 7))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("precision", "ran"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_precision_asked_for_runs_however_the_weights_are_stored(built, stored, precision, ran):
    net, dtypes = nn.Linear(6, 3).to(stored), []
    run = built((net, X.to(stored)), precision=precision)
    net.register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    run.step()
    assert (dtypes, net.weight.dtype) == ([ran], torch.float32)


def test_autocast_inside_the_module_is_shown_or_refused(built):
    def under(**options):
        return Net(torch.autocast("cpu", **options)(lambda net, x: net.a(x))), X

    assert built(under(dtype=torch.bfloat16)).spec.precision == "bf16"
    with pytest.raises(UsageError, match=r"computes in bf16, not fp32. Use --precision bf16"):
        built(under(dtype=torch.bfloat16), precision="fp32")
    with pytest.raises(UsageError, match="computes in fp32, not bf16"):
        built(under(enabled=False), precision="bf16")


def language_model():
    return tokens(4).embedding(11, 6).attention(1).dense(11)


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        *(
            ((nn.Linear(6, 3), X), name, value)
            for name, value in {
                "sequence_length": 8,
                "image_size": 8,
                "classes": 8,
                "dataset": "mnist",
                "pixel_mean": 1,
                "pixel_std": 1,
                "layout": "channels_last",
            }.items()
        ),
        (nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5)), "classes", 8),
        (nn.Linear(6, 3), "sequence_length", 8),
        (language_model, "pixel_mean", 1),
        (language_model, "layout", "channels_first"),
    ],
)
def test_an_option_with_no_effect_is_refused(built, model, name, value):
    with pytest.raises(UsageError, match=f"--{name.replace('_', '-')} .*has no effect"):
        built(model, **{name: value})


def test_options_for_work_that_is_not_done_are_refused():
    with pytest.raises(UsageError, match="--framework jax has no effect"):
        InputSpec(data="images", framework="jax")
    with pytest.raises(UsageError, match=r"--momentum needs .* in training"):
        TrainSpec(forward_only=True, momentum=0.5)


def test_each_size_reaches_the_parameter_of_its_name(built):
    def build(image_size, sequence_length):
        return takes_anything(), {"x": rows(2, image_size), "y": rows(2, sequence_length)}

    assert built(build, sequence_length=5).input_shapes == {"x": [2, 224], "y": [2, 5]}
    assert built(build, sequence_length=5, image_size=7).input_shapes == {"x": [2, 7], "y": [2, 5]}


def test_only_the_backward_pass_that_runs_is_counted(built):
    probe = Net(lambda net, x: net.b(net.a(x).detach()), a=nn.Linear(6, 8), b=nn.Linear(8, 3))
    found = built((probe, (X, Y))).flops()
    forward = 2 * (6 * 8 + 8 * 3)
    assert found["flops_per_sample"] == forward
    assert found["training_flops_per_sample"] == forward + 2 * 8 * 3
    assert found["mfu"] == pytest.approx((forward + 2 * 8 * 3) / (PEAK * 1e9))


def test_a_graph_counts_the_products_that_autograd_makes(built):
    def convolutions():
        return images(6, 2).conv(4, 3).conv(4, 3, 2, groups=2).flatten().dense(3)

    run = built(convolutions, batch_size=2, preset="stock")
    found = run.flops()
    assert found["training_flops_per_sample"] * 2 == count_flops(run.step)
    assert found["mfu"] == pytest.approx(found["training_flops_per_sample"] / (PEAK * 1e9))
    # For one token. torchtitan's convention counts the biases too.
    found = built(language_model, batch_size=2).flops()
    assert found["flops_per_sample"] == 2 * 7 * 18 + 4 * 4 * 6 + 2 * 7 * 11


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(2))

    def forward(self, x):
        return self.mlp(x)


def test_fsdp_finds_repeated_blocks_at_any_depth_beside_tied_weights():
    blocks = [Block() for _ in range(4)]
    blocks[3].mlp[0].weight = blocks[2].mlp[0].weight
    embedding, head = nn.Embedding(5, 2), nn.Linear(2, 5)
    head.weight = embedding.weight
    trunk = Net(None, embedding=embedding, layers=nn.ModuleList([*blocks, blocks[0]]))
    assert sharding_units(Net(None, model=Net(None, decoder=trunk), head=head)) == blocks[:2]
