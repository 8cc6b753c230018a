import math

import pytest

from trainmark.core.errors import UsageError
from trainmark.spec import make_spec
from trainmark.spec.notation import process_grid
from trainmark.spec.plan import Plan


@pytest.mark.parametrize(
    ("benchmark", "options", "cause"),
    [
        ("hpcg", {"size": 8}, "at least 16"),
        ("hpcg", {"size": 20}, "multiples of 8"),
        ("hpcg", {"size": "16,16,136"}, "8 times"),
        ("hpcg", {"size": "16,16"}, "X,Y,Z"),
        ("hpcg", {"size": 2048}, "memory"),
        ("hpcg", {"devices": 11}, "11×1×1"),
        ("hpcg", {"steps": 3}, "has no --steps"),
        ("hpcg", {"max_time": 3}, "has no --max-time"),
        ("stencil2d", {"sweeps": 1500}, "overflow fp32"),
        ("stencil2d", {"sweeps": 15_000, "precision": "fp64"}, "overflow fp64"),
        ("stencil2d", {"size": 1}, "at least 2"),
        ("stencil2d", {"iterations": 2, "steps": 2}, "fixes the length"),
        ("stencil2d", {"size": "8,16", "each_device": True}, "one --size"),
        ("stencil2d", {"framework": "jax"}, "has no --framework"),
        ("matmul", {"seed": 1}, "has no --seed"),
        ("bandwidth", {"preset": "stock"}, "has no --preset"),
        ("bandwidth", {"memory": "pinned", "device": "cpu"}, "for a GPU"),
        ("bandwidth", {"size": 12}, "multiples of 8"),
        ("bandwidth", {"size": "2M:1M"}, "rises"),
        ("bandwidth", {"size": "8:1T:8"}, "at most 1,024"),
    ],
)
def test_what_cannot_work_is_refused(benchmark, options, cause):
    with pytest.raises(UsageError, match=cause):
        make_spec(benchmark, options)


def test_sizes():
    assert make_spec("hpcg", {"size": 16}).size == (16, 16, 16)
    assert make_spec("hpcg", {"size": ["16,32", 128]}).size == (16, 32, 128)
    assert make_spec("stencil2d", {"sweeps": 1500, "precision": "fp64"}).sweeps == 1500
    sweep = make_spec("bandwidth", {"size": "1k:4k:1k,1M:8M"})
    assert [size // 1024 for size in sweep.sweep_sizes] == [1, 2, 3, 4, 1024, 4096, 8192]
    assert {Plan(size=size).record(sweep)["largest_size"] for size in sweep.sweep_sizes} == {2**23}


@pytest.mark.parametrize(
    ("benchmark", "options", "plan", "cause"),
    [
        ("hpcg", {"devices": "all"}, Plan(devices=11), "11×1×1"),
        ("bandwidth", {"memory": "pinned"}, Plan(device="cpu"), "for a GPU"),
        ("train", {"framework": "jax"}, Plan(hosts_count=2, rendezvous="a:1"), "--framework torch"),
        ("train", {"checkpoint_dir": "x"}, Plan(repeats=3), "every process would write to x"),
    ],
)
def test_what_cannot_work_where_it_is_placed_is_refused(benchmark, options, plan, cause):
    spec = make_spec(benchmark, options)
    with pytest.raises(UsageError, match=cause):
        plan.check(spec)


def test_process_grids_use_every_rank_and_are_as_square_as_can_be():
    assert all(math.prod(process_grid(n, d)) == n for n in range(1, 300) for d in (2, 3))
    assert [process_grid(n, 3) for n in (2, 4, 12, 64)] == [
        (2, 1, 1),
        (2, 2, 1),
        (3, 2, 2),
        (4, 4, 4),
    ]
