import math

import numpy as np
import pytest

from trainmark import UsageError
from trainmark.spec.train import TrainSpec
from trainmark.training.schedule import make_schedule
from trainmark.training.trainer import count_correct


def schedule(**options):
    return make_schedule(TrainSpec(steps=100, **options), 1, 10, 100)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, {0: 1, 99: 1}),
        ({"lr_warmup": "1epoch"}, {0: 0.1, 4: 0.5, 9: 1, 10: 1}),
        ({"schedule": "piecewise", "lr_boundaries": "3epochs,50"}, {29: 1, 30: 0.1, 50: 0.01}),
        (
            {"schedule": "piecewise", "lr_boundaries": [5, 9], "lr_values": "2,3"},
            {4: 1, 5: 2, 9: 3},
        ),
        (
            {"schedule": "exponential", "lr_period": "2epochs", "lr_factor": 0.5, "lr_final": 0.2},
            {19: 1, 20: 0.5, 40: 0.25, 60: 0.2},
        ),
        ({"schedule": "polynomial", "lr_final": 0.2}, {0: 1, 50: 0.4, 100: 0.2, 150: 0.2}),
        ({"schedule": "cosine"}, {0: 1, 25: (1 + math.cos(math.pi / 4)) / 2, 100: 0}),
        ({"schedule": "cosine", "lr_warmup": 20, "lr_period": 60}, {9: 0.5, 20: 1, 40: 0.5, 60: 0}),
    ],
)
def test_rates(options, rates):
    assert {step: schedule(**options)(step) for step in rates} == pytest.approx(rates)


def test_boundaries_must_rise():
    with pytest.raises(UsageError, match=r"steps \[30, 20\]"):
        schedule(schedule="piecewise", lr_boundaries="3epochs,20")


def test_hits_agree_with_sorting():
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((200, 12)), rng.integers(12, size=200)
    ranked = np.argsort(-logits) == labels[:, None]
    assert count_correct(logits, labels).tolist() == [ranked[:, :1].sum(), ranked[:, :5].sum()]


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_dead_model_scores_nothing(value):
    assert count_correct(np.full((4, 10), value), np.arange(4)).tolist() == [0, 0]
