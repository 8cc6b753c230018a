import runpy
from pathlib import Path

import pytest

from trainmark.tf_cnn import benchmark_cnn

SCRIPT = Path(__file__).with_name("arithmetic.py")
FLAGS, DATA, Product = (runpy.run_path(SCRIPT)[name] for name in ("FLAGS", "DATA", "Product"))
SLOW = pytest.mark.slow


def losses(lines):
    return [float(line.split()[8]) for line in lines if "+/-" in line]


def clipped_by_hand(bound):
    a, c, found, rate = 1, 2, [], 2**-4
    for mean in (0.5, 4.5, 8.5, 12.5):
        found.append(mean * a * c + rate * (a * a + c * c) / 2)
        slopes = [
            max(-bound, min(bound, 2 * g)) for g in (mean * c + rate * a, mean * a + rate * c)
        ]
        a, c = a - rate * slopes[0], c - rate * slopes[1]
    return found


@pytest.mark.parametrize("framework", ["torch", pytest.param("tensorflow", marks=SLOW)])
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, [1.15625, 8.385638, 5.532262, -9.585484]),
        ({"variable_update": "replicated"}, [1.15625, 7.638742, -2.59695, -35.2715]),
        ({"optimizer": "momentum"}, [1.15625, 7.712365, -2.524666, -36.7086]),
        ({"optimizer": "rmsprop"}, [1.15625, 8.608334, 11.3736, 7.016568]),
        ({"variable_update": "replicated", "gradient_clip": 2.05}, clipped_by_hand(2.05)),
    ],
)
def test_local_losses(run_here, monkeypatch, framework, flags, wanted):
    monkeypatch.setattr(benchmark_cnn, "LOSS_AND_ACCURACY_DIGITS_TO_SHOW", 15)
    lines, stats = run_here(Product(), DATA, framework=framework, **FLAGS, **flags)
    assert losses(lines) == pytest.approx(wanted, rel=1e-5)
    assert stats["last_average_loss"] == pytest.approx(wanted[-1], rel=1e-5)


@SLOW
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (
            {"variable_update": "distributed_replicated"},
            [
                [1.15625, -0.7860622, -21.50684, -76.68494],
                [17.15625, -2.296804, -1.114926, -27.35992],
            ],
        ),
        (
            {"variable_update": "distributed_all_reduce", "all_reduce_spec": "pscpu"},
            [[9.15625, -9.004601, -47.45937, -403.7427]],
        ),
    ],
)
def test_cluster_losses(run_cluster, flags, wanted):
    printed = run_cluster(2, 1, program=[SCRIPT], **FLAGS, **flags)
    assert list(map(losses, printed)) == [pytest.approx(each, rel=1e-5) for each in wanted]
