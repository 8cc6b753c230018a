import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import uv

import trainmark
from trainmark.agent.environments import worker_python
from trainmark.agent.placement import added_variables
from trainmark.core.events import ignore_event
from trainmark.core.reporter import Reporter
from trainmark.machine.packages import UV_VARIABLE
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Train cases on a framework through driver.py, and give each one's arrays."""
    monkeypatch.setenv(UV_VARIABLE, uv.find_uv_bin())

    def drive(framework, cases):
        spec = TrainSpec(framework=framework, device="cpu")
        plan = Plan.for_spec(spec)
        python = worker_python(spec, plan, False, Reporter(ignore_event))
        path = {"PYTHONPATH": str(Path(trainmark.__file__).parents[1])}
        # These take a step or two, so JAX's time would all go into optimising its code.
        path["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
        for case in cases.values():
            case["options"] = case["options"] | {"framework": framework}
        done = subprocess.run(
            [python, Path(__file__).with_name("driver.py"), tmp_path],
            input=json.dumps(cases),
            env=os.environ | added_variables(spec, plan, os.environ, on_gpu=False) | path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        found = {name: dict(np.load(tmp_path / f"{name}.npz")) for name in cases}
        errors = [f"{name}: {each['error']}" for name, each in found.items() if "error" in each]
        assert not errors, "\n".join(errors)
        return found

    return drive
