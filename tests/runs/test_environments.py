import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from support import TINY, TINY_FLAGS, cli, run_ok

from trainmark.agent.environments import cached_environment
from trainmark.core.reporter import Reporter
from trainmark.machine.packages import UV_VARIABLE

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow  # these download packages


def environment(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    if requirements:
        install = [uv.find_uv_bin(), "pip", "install", "-q", "--python", folder, *requirements]
        subprocess.run(install, check=True)
    return folder


def test_another_interpreter_is_measured_and_left_unchanged(tmp_path, image_records):
    folder = environment(tmp_path / "env", "jax==0.6.2")
    before = sorted(folder.rglob("*"))
    options = {"data": image_records, "checkpoint_dir": tmp_path / "saved", "batch_size": 4}
    result = run_ok(model="lenet", framework="jax", python=folder, steps=2, **options)
    assert result.software["framework_version"] == "0.6.2"
    assert sorted(folder.rglob("*")) == before

    done = cli("run", *TINY_FLAGS, "--python", folder / "bin" / "python")
    assert done.returncode == 2
    assert "pip install torch" in done.stderr


def test_an_interpreter_without_numpy_is_refused(tmp_path):
    done = cli("run", "--python", environment(tmp_path / "env"))
    assert (done.returncode, "pip install numpy" in done.stderr) == (2, True)


def test_with_builds_an_environment_once():
    flags = [
        "run",
        *TINY_FLAGS,
        "--framework",
        "jax",
        "--with",
        "jax==0.6.2",
        "--steps",
        2,
        "--json",
    ]
    first, second = cli(*flags), cli(*flags)
    assert json.loads(first.stdout)["software"]["framework_version"] == "0.6.2"
    assert second.returncode == 0
    assert "uv" not in second.stderr


def test_a_requirement_that_cannot_be_met_is_status_2():
    done = cli("run", "--framework", "jax", "--with", "jax==0.0.0.1")
    assert (done.returncode, "Could not build an environment" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "mend"),
    [(["--model", "vit_s16"], "--framework torch"), (["--precision", "bf16"], "--precision fp32")],
)
def test_what_mxnet_lacks_is_status_2(flags, mend):
    done = cli("run", "--framework", "mxnet", *flags)
    assert (done.returncode, mend in done.stderr) == (2, True)
    assert run_ok(**TINY, framework="mxnet", steps=1).software["numpy"].startswith("1.23")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "-q"]
    requirement = f"git+file://{CHECKOUT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, CHECKOUT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True
    )
    done = subprocess.run(
        [tmp_path / "site" / "bin" / "trainmark", "run", *TINY_FLAGS, "--steps", "2", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        cwd=tmp_path,
        capture_output=True,
    )
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)
    commit = json.loads(done.stdout)["software"]["commit"]
    assert len(commit) < 40  # from the built version, and so not from the checkout's code
    assert head.startswith(commit)


def test_a_local_project_is_built_again_when_a_file_in_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(UV_VARIABLE, uv.find_uv_bin())
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')

    def build():
        events = []
        python = cached_environment(sys.executable, [f"{project}[none]"], Reporter(events.append))
        code = subprocess.check_output([python, "-Ic", "import mine; print(mine.layers)"])
        return (python, int(code), events[-1].source.packages)

    found = []
    for layers in (8, 1, 8):
        (project / "mine.py").write_text(f"layers = {layers}")
        found.append(build())
    assert [layers for _, layers, _ in found] == [8, 1, 8]
    assert found[0][2] == found[2][2] != found[1][2]
    assert build() == found[2]
    monkeypatch.setenv("UV_INDEX_STRATEGY", "first-index")
    assert build()[0] != found[2][0]
