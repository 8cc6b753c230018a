"""What a launcher sets unasked is not the user's choice."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trainmark.agent import launcher_defaults, placement
from trainmark.agent.placement import added_variables
from trainmark.core.result import Machine
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
ACCELERATE = {"ACCELERATE_DYNAMO_BACKEND": "NO", "OMP_NUM_THREADS": "1"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_MCA_orte_bound_at_launch": "1"}
TASK = (
    "import os; from trainmark.agent.launcher_defaults import launcher_set_one_thread; "
    "print(launcher_set_one_thread(os.environ))"
)


@pytest.fixture
def machine(monkeypatch):
    """64 cores, of which the launcher and this task may use the first few."""

    def machine(launcher=64, own=64, quota=None):
        cpus = set(range(own))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, wider: cpus.update(wider))
        monkeypatch.setattr("trainmark.machine.limits.read_words", lambda _: [])
        monkeypatch.setattr("trainmark.machine.limits._quotas", lambda: {0: quota} if quota else {})
        monkeypatch.setattr(placement, "launcher_cpus", lambda _: set(range(launcher)))
        monkeypatch.setattr("trainmark.agent.launcher_defaults._launcher", lambda _: None)

    return machine


def threads(inherited, **options):
    spec = TrainSpec(**options)
    plan = placement.place(spec, Plan(local_size=2), False, Machine(), inherited).plan
    return int((inherited | added_variables(spec, plan, inherited, False))["OMP_NUM_THREADS"])


@pytest.mark.parametrize(
    ("inherited", "cores", "options", "wanted"),
    [
        (TORCHRUN, {}, {}, 32),
        (TORCHRUN, {}, {"preset": "stock"}, 32),
        (TORCHRUN, {"launcher": 8, "own": 8}, {}, 4),
        (TORCHRUN, {"quota": 6}, {}, 3),
        (TORCHRUN, {}, {"threads": 1}, 1),
        (TORCHRUN, {}, {"env": {"OMP_NUM_THREADS": "1"}}, 1),
        (TORCHRUN | {"OMP_NUM_THREADS": "3"}, {}, {}, 3),
        ({"OMP_NUM_THREADS": "1"}, {}, {}, 1),
        (MPIRUN, {"own": 1}, {}, 32),
        (MPIRUN | {"OMPI_MCA_hwloc_base_binding_policy": "core"}, {"own": 1}, {}, 1),
        ({"SLURM_STEP_ID": "0"}, {"own": 4}, {}, 4),
    ],
)
def test_the_threads_of_one_of_two_tasks(machine, inherited, cores, options, wanted):
    machine(**cores)
    assert threads(inherited, **options) == wanted


@pytest.mark.parametrize(
    ("sets", "user_sets", "flags", "is_default"),
    [
        (TORCHRUN, {}, [], True),
        (TORCHRUN, {"OMP_NUM_THREADS": "1"}, [], False),
        (ACCELERATE, {}, [], True),
        (ACCELERATE, {}, ["--num_cpu_threads_per_process=1"], False),
    ],
)
def test_who_set_one_thread(sets, user_sets, flags, is_default):
    launcher = (
        f"import os, subprocess, sys; os.environ.update({sets}); "
        f"subprocess.run([sys.executable, '-c', {TASK!r}])"
    )
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | user_sets
    printed = subprocess.check_output([sys.executable, "-c", launcher, *flags], env=environment)
    assert printed.decode().strip() == str(is_default)


@pytest.mark.parametrize(
    ("command", "is_default"),
    [("prterun -n 2 x", True), ("prterun --bind-to core -n 2 x", False), ("prted", False)],
)
def test_who_bound_the_tasks_of_open_mpi_5(monkeypatch, command, is_default):
    launcher = SimpleNamespace(cmdline=command.split, name=lambda: command.split()[0])
    monkeypatch.setattr(launcher_defaults, "_launcher", lambda _: launcher)
    assert launcher_defaults.mpirun_bound_unasked({"PRTE_LAUNCHED": "1"}) == is_default
