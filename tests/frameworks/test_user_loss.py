"""The loss and targets of a user's module, and what is refused. All in this process."""

from collections import namedtuple

import pytest
import torch
from frameworks.user_modules import Net, X, Y, built, labels, rows, two_heads
from torch import nn
from torch.nn import functional

from trainmark.core.errors import UsageError
from trainmark.models import TorchModel

__all__ = ["built"]  # a fixture

Heads = namedtuple("Heads", "logits aux")


def entropy(logits):
    return functional.cross_entropy(logits, Y)


def total_and_parts(net, x):
    a, b = net.a(x).sum(), net.b(x).sum()
    return {"a_loss": a, "loss": (total := a + 2 * b), "perplexity": total.exp()}


def means(net, x, total):
    a, b = net.a(x).sum(1), net.b(x).sum(1)
    return {"a_loss": a.mean(), "b_loss": b.mean(), total: (a + 2 * b).mean()}


# What the module returns; its targets; the right loss from its two heads; the label; the unit.
LOSSES = {
    "logits and loss": (
        lambda net, x: (logits := net.a(x), entropy(logits)),
        None,
        lambda a, b: entropy(a),
        ("the model's own cross-entropy", "nats"),
    ),
    "total and parts": (
        total_and_parts,
        None,
        lambda a, b: a.sum() + 2 * b.sum(),
        ("the model's own loss", "unitless"),
    ),
    **{
        f"{total} and the means of its parts": (
            lambda net, x, total=total: means(net, x, total),
            None,
            lambda a, b: (a + 2 * b).sum() / 5,
            ("the model's own loss", "unitless"),
        )
        for total in ("loss", "total_loss")
    },
    "loss under two names": (
        lambda net, x: {"nll": (loss := entropy(net.a(x))), "loss": loss, "ppl": loss.exp()},
        None,
        lambda a, b: entropy(a),
        ("the model's own cross-entropy", "nats"),
    ),
    "two losses of one head": (
        lambda net, x: {"ce_loss": entropy(z := net.a(x)), "z_loss": z.square().mean()},
        None,
        lambda a, b: entropy(a) + a.square().mean(),
        ("sum of ce_loss, z_loss", "unitless"),
    ),
    "loss and another": (
        lambda net, x: {"loss": net.a(x).sum(), "kl_loss": net.b(x).sum(), "accuracy": x.mean()},
        None,
        lambda a, b: a.sum() + b.sum(),
        ("sum of loss, kl_loss", "unitless"),
    ),
    "auxiliary head": (
        lambda net, x: Heads(net.a(x), net.b(x)) if net.training else net.a(x),
        Y,
        lambda a, b: entropy(a) + entropy(b),
        ("sum of cross-entropy of logits, cross-entropy of aux", "nats"),
    ),
    "logits and a penalty": (
        lambda net, x: {"logits": net.a(x), "aux_loss": net.b(x).sum()},
        Y,
        lambda a, b: entropy(a) + b.sum(),
        ("sum of cross-entropy of logits, aux_loss", "unitless"),
    ),
    "features and logits": (
        lambda net, x: {"features": (found := net.a(x)), "logits": 2 * found},
        Y,
        lambda a, b: entropy(2 * a),
        ("cross-entropy", "nats"),
    ),
    "regression": (
        lambda net, x: net.a(x),
        torch.ones(5, 3),
        lambda a, b: (a - 1).square().mean(),
        ("mean squared error", "unitless"),
    ),
    "no targets": (
        lambda net, x: (net.a(x), net.b(x)),
        None,
        lambda a, b: a.square().mean() + b.square().mean(),
        ("mean square of the output", "unitless"),
    ),
}


@pytest.mark.parametrize(("compute", "targets", "right", "described"), LOSSES.values(), ids=LOSSES)
def test_every_loss_is_trained_once_and_named(built, compute, targets, right, described):
    net = two_heads(compute)
    run = built(TorchModel(net, X, targets, batch_size=5))
    assert run.step()[0] == pytest.approx(right(net.a(X), net.b(X)).item())
    assert (run.loss, run.unit) == described


@pytest.mark.parametrize(
    ("compute", "targets"),
    [
        (lambda net, x: (net.a(x), net.b.bias[0].exp()), None),  # features and a temperature
        (lambda net, x: (net.a(x), net.b(x)[:, :2]), Y),
        (lambda net, x: (loss := entropy(net.a(x)), loss.exp()), None),
        (lambda net, x: {"nll": (loss := entropy(net.a(x))), "bits": loss / 0.693}, None),
        (lambda net, x: {"ce_loss": entropy(z := net.a(x)), "norm": z.norm()}, None),
        (lambda net, x: (entropy(z := net.a(x)), z.norm()), None),
        (lambda net, x: (z := net.a(x), z.norm()), Y),
        (lambda net, x: means(net, x, "elbo_loss"), None),
        (lambda net, x: net.a(x), rows(5)),
        (lambda net, x: net.a(x)[:, :1], Y),
        (lambda net, x: net.a(x).detach(), Y),
    ],
)
def test_a_loss_in_doubt_is_refused_with_the_line_to_add(built, compute, targets):
    with pytest.raises(UsageError, match=r"loss of .* is not known.*TorchModel\(.*loss=lambda"):
        built(TorchModel(two_heads(compute), X, targets, batch_size=5))


class OptionalLabels(nn.Linear):
    def forward(self, x, mask=None, labels=None):
        logits = super().forward(x if mask is None else x * mask)
        return logits, None if labels is None else 3 * entropy(logits)


class Recurrent(nn.Linear):
    def forward(self, x, hidden=None):
        return super().forward(x)


def test_optional_labels_are_passed_for_the_modules_own_loss(built):
    net = OptionalLabels(6, 3)
    right = entropy(net(X)[0]).item()
    for batch in ((X, Y), ({"x": X}, Y)):
        assert built((net, batch)).step()[0] == pytest.approx(3 * right)
    compiled = torch.compile(net, backend="eager")
    assert "labels" in built((compiled, (X, Y))).input_shapes
    stated = built((net, (X, Y), lambda output, y: functional.cross_entropy(output[0], y)))
    assert stated.step()[0] == pytest.approx(right)
    assert "labels" not in built((net, (X, Y)), forward_only=True).input_shapes


def test_a_second_tensor_that_may_be_an_argument_is_refused(built):
    net = Recurrent(6, 3)
    assert built((net, (X, Y))).loss == "cross-entropy"
    assert built(TorchModel(net, X, rows(5, 3))).loss == "mean squared error"
    with pytest.raises(UsageError, match=r"TorchModel\(module, \(inputs, hidden\)\)"):
        built((net, (X, rows(5, 3))))
    with pytest.raises(UsageError, match="targets or the module's `mask`"):
        built((OptionalLabels(6, 3), (X, torch.ones(5, 6, dtype=torch.long))))


def test_labels_that_give_no_loss_are_refused(built):
    with pytest.raises(UsageError, match="given `labels` but returns no loss"):
        built((Net(lambda net, x, labels: net.a(x)), {"x": X, "labels": Y}))


def test_classes_are_on_axis_1_of_images_and_in_doubt_for_sequences(built):
    net, x, y = nn.Conv2d(2, 3, 1), rows(5, 2, 3, 3), labels(5, 3, 3)
    right = functional.cross_entropy(net(x), y).item()
    assert built((net, (x, y))).step()[0] == pytest.approx(right)
    with pytest.raises(UsageError, match="classes may be on axis 1 or 2"):
        built((nn.Linear(6, 3), (rows(5, 3, 6), labels(5, 3))))


@pytest.mark.parametrize("optimizer", ["sgd", "momentum"])
def test_sparse_gradients_give_the_same_update_as_dense_ones(built, optimizer):
    def trained(sparse, **options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(9, 6, sparse=sparse), nn.Linear(6, 3))
        job = built((net, (Y, Y)), **{"optimizer": optimizer} | options).job
        for _ in range(2):
            job.trainer.train(*job.example_batch, 0.5)
        return list(net.parameters())

    torch.testing.assert_close(trained(True), trained(False))
    with pytest.raises(UsageError, match=r"sparse gradients.*--optimizer adam.*sparse=False"):
        trained(True, optimizer="adam")


def test_a_stated_loss_is_used_with_or_without_a_batch(built):
    net = nn.Linear(6, 3)
    run = built(TorchModel(net, X, Y, loss=lambda output, _: output.sum()))
    assert (run.step()[0], run.unit) == (pytest.approx(net(X).sum().item()), "unitless")
    assert built((net, (X, Y), nn.CrossEntropyLoss())).unit == "nats"
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    run = built(TorchModel(classifier, loss=lambda output, _: 0 * output.sum()), image_size=2)
    assert run.step()[0] == 0
