"""Small modules, and a fixture that prepares a run of one in this process."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from trainmark.benchmarks import peaks
from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train import models
from trainmark.benchmarks.train.job import prepare
from trainmark.benchmarks.train.profiling import Utilisation
from trainmark.benchmarks.train.steps import synthetic_batches_on_device
from trainmark.core.events import Facts, Measurement, Resolved, Shares, of_type
from trainmark.core.reporter import Reporter
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

PEAK = 2.0  # GFLOP/s


class Net(nn.Module):
    """`compute(self, *inputs)` over the named layers."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in (layers or {"a": nn.Linear(6, 3)}).items():
            self.add_module(name, layer)

    def forward(self, *arguments, **keywords):
        return self.compute(self, *arguments, **keywords)


def takes_anything():
    return Net(lambda net, *_, **__: net.a.weight.sum())


def two_heads(compute):
    return Net(compute, a=nn.Linear(6, 3), b=nn.Linear(6, 3))


def rows(*shape):
    return torch.randn(*shape)


def labels(*shape):
    return torch.randint(3, shape)


@pytest.fixture
def built(monkeypatch):
    """Prepare a run of what a model function returns, or of the function."""
    torch.manual_seed(0)
    monkeypatch.setattr(peaks.Peaks, "of_job", lambda *_: PEAK)

    def built(model, **options):
        is_function = callable(model) and not isinstance(model, nn.Module)
        function = model if is_function else lambda: model
        monkeypatch.setattr(models, "_load_function", lambda *_: function)
        events = []
        spec = TrainSpec(model="net.py:build", device="cpu", **options)
        plan, report = Plan.for_spec(spec), Reporter(events.append)
        with Resolution(spec, plan, report) as resolved:
            job = prepare(spec, plan, resolved, report)

        def step():
            """The loss, and the weights that it reached."""
            loss, _ = job.trainer.train(*next(synthetic_batches_on_device(job))[:2], None)
            weights = job.trainer.module.named_parameters()
            return loss.item(), {name for name, each in weights if each.grad is not None}

        def flops():
            Utilisation(job, report).finish()
            found = {each.name: each.value for each in of_type(Measurement, events)}
            return found | of_type(Shares, events)[-1].factors

        facts = next(each for each in of_type(Facts, events) if each.model)
        (chosen,) = of_type(Resolved, events)
        recorded = SimpleNamespace(**spec.to_record() | chosen.options)
        described = {"unit": facts.loss_unit, **facts.model}
        return SimpleNamespace(job=job, spec=recorded, step=step, flops=flops, **described)

    return built


X, Y = torch.linspace(-1, 1, 30).view(5, 6), torch.arange(5) % 3
