import dataclasses
import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from support import run_ok

from trainmark import Metric

CHROMIUM = Path("/usr/bin/chromium")


@pytest.fixture(scope="session")
def real_run(tmp_path_factory, mnist):
    """A Result and its folder, with a warm-up, evaluations and the monitors."""
    store = tmp_path_factory.mktemp("real")
    options = {"steps": 40, "warmup": 5, "eval_every": 20, "eval_batches": 1}
    result = run_ok(results=store, model="lenet", data=mnist, batch_size=4, **options)
    return result, store / result.id


@pytest.fixture
def add_run(real_run, store):
    """Store a variant of the real run, an hour after the one before."""
    real, folder = real_run
    added = []

    def add_run(rate=100.0, unit="images/s", **changes):
        now = datetime(2026, 3, 1) + timedelta(hours=len(added))
        throughput = Metric(rate, unit, "higher", rate * 0.99, rate * 1.01, "within_run")
        fields = {
            "id": f"{now:%Y%m%d-%H%M%S}-000000000",
            "started": f"{now.isoformat()}.000Z",
            "metrics": real.metrics | {"throughput": throughput},
            "diagnosis": {},
        }
        for name, value in changes.items():
            before = fields.get(name, getattr(real, name))
            fields[name] = before | value if isinstance(value, dict) else value
        added.append(result := dataclasses.replace(real, **fields))
        shutil.copytree(folder, store / result.id)
        (store / result.id / "result.json").write_text(json.dumps(result.to_dict()))
        return result

    return add_run


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM.exists():
        pytest.skip(f"needs {CHROMIUM}")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
