import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sshd
from support import cli, run_ok, start, wait_until

import trainmark
from trainmark import UsageError
from trainmark.agent.environments import cached_environment, own_uv
from trainmark.core.git import Repository
from trainmark.core.reporter import Reporter
from trainmark.machine.packages import UV_VARIABLE
from trainmark.runner.checkout import checked_out
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan

PATTERN = r"speed: (\S+) img/s"
MODEL = """import torch
from width import WIDTH

def build():
    return torch.nn.Linear(WIDTH, 1, bias=False), torch.randn(8, WIDTH)
"""


def watch(commit, *command, **options):
    command = command or ("sh", "bench.sh")
    return trainmark.run(
        "watch", command=command, commit=commit, pattern=PATTERN, quiet=True, **options
    )


def placed(benchmark="train", **options):
    spec = make_spec(benchmark, {"commit": "HEAD"} | options)
    return checked_out(spec, Plan.for_spec(spec), None)


def test_the_commit_runs_and_the_repository_is_untouched(repo, checkouts, monkeypatch, tmp_path):
    old = repo.at_rate(100)
    repo.git("tag", "-a", "v1", "-m", "One")
    repo.git("branch", "old")
    repo.at_rate(200)
    repo.write({"rate": 300})
    repo.git("add", "rate")
    repo.write({"rate": 400})
    for name in ("post-checkout", "post-index-change", "reference-transaction"):
        repo.write({f"hooks/{name}": f"#!/bin/sh\ntouch {tmp_path}/hook-ran\n"})
        (repo.root / "hooks" / name).chmod(0o755)
    repo.git("config", "--global", "core.hooksPath", repo.root / "hooks")
    repo.git("config", "core.splitIndex", "true")
    before = repo.snapshot()
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.root / ".git/index"))  # as in a hook

    script = "unset GIT_INDEX_FILE; [ $(git describe) = v1 ] && sh bench.sh && touch made"
    result = watch("old", "sh", "-c", script)
    assert result.value("throughput") == 100
    facts = {"commit": old, "branch": "old", "dirty": False, "directory": str(repo.root)}
    assert facts.items() <= result.source.items()
    assert (result.spec["commit"], result.spec["env"]) == ("old", {})
    assert result.spec.command == ["sh", "-c", script]
    assert (repo.snapshot(), checkouts()) == (before, [])
    assert not (tmp_path / "hook-ran").exists()


def test_variables_that_name_the_work_tree_name_the_checkout(repo, monkeypatch):
    repo.commit({"data/.gitkeep": ""})
    old, _ = repo.at_rate(100), repo.at_rate(200)
    repo.write({"data/x": "", "out/x": ""})
    monkeypatch.setenv("GITHUB_WORKSPACE", str(repo.root))
    variables = {"DATA": repo.root / "data", "OUT": repo.root / "out"}
    script = 'cd "$GITHUB_WORKSPACE" && cp "$DATA/x" "$OUT/y" && sh bench.sh'
    assert watch(old, "sh", "-c", script, env=variables).value("throughput") == 100
    assert (repo.root / "out/y").exists()


@pytest.mark.parametrize("launcher", ["", "-m cProfile"])
def test_a_wrapper_cannot_run_the_work_tree_s_script(repo, store, launcher):
    wrapper = f"cd '{repo.root}'; {sys.executable} {launcher} train.py"
    repo.commit({"bench.sh": wrapper, "train.py": "print('speed: 1 img/s')"})
    result = watch("HEAD")
    assert result.status == "failed"
    assert "train.py is in your work tree" in (store / result.id / "worker-0.log").read_text()


def test_two_commits_run_at_once(repo, tmp_path):
    commits = [repo.at_rate(100), repo.at_rate(200)]
    (meeting := tmp_path / "meeting").mkdir()
    script = f"touch {meeting}/$$; until [ $(ls {meeting} | wc -l) = 2 ]; do sleep .05; done"
    with ThreadPoolExecutor() as pool:
        runs = pool.map(
            lambda c: watch(c, "sh", "-c", f"{script}; sh bench.sh", timeout=60), commits
        )
    assert [run.value("throughput") for run in runs] == [100, 200]


def test_a_command_s_paths_from_a_subfolder(repo, monkeypatch, tmp_path):
    script = 'echo "speed: $(cat "$@" | tr -d "\\n") img/s"\n'
    files = {"sub/sum.sh": script, "top": 1, "sub/own": 2, "sub/data/.gitkeep": ""}
    old = repo.commit(files)
    repo.commit({"top": 9, "sub/own": 9})
    repo.write({"sub/data/x": 3, "sub/cache/deep/y": 4, "../outside": 5})
    monkeypatch.chdir(repo.root / "sub")
    paths = ["../top", repo.root / "sub/own", "data/x", "cache/deep/y", "../../outside"]
    assert watch(old, "sh", repo.root / "sub/sum.sh", *paths).value("throughput") == pytest.approx(
        12345
    )
    assert (repo.root / "sub/cache/deep/y").exists()


def test_data_and_output_stay_where_they_are(repo):
    repo.commit({"net.py": MODEL, "pyproject.toml": ""})
    repo.write({"own.whl": ""})
    options = {"data": "photos", "checkpoint_dir": "saved", "trace": "t.json"}
    asked = [".[fast]", "name @ .", "./own.whl", "torch==2.14"]
    with placed(model="net.py:build", with_=asked, **options) as (_, plan):
        root = plan.checkout.root
        assert plan.paths.model == f"{root}/net.py:build"
        assert all(getattr(plan.paths, k) == str(repo.root / v) for k, v in options.items())
        wanted = (f"{root}[fast]", f"name @ file://{root}", f"{repo.root}/own.whl", asked[-1])
        assert plan.paths.requirements == wanted


def test_submodules_filters_and_sparse_shallow_clones(make_repo, tmp_path):
    library, origin = make_repo("library"), make_repo("origin")
    library.commit({"version": "old"})
    origin.commit({".gitattributes": "*.big filter=large\n", "a/weights.big": "pointer"})
    origin.git("submodule", "add", library.root, "deps/library")
    old = origin.commit()
    library.commit({"version": "new"})
    origin.git("submodule", "update", "--remote")
    origin.git("commit", "-am", "Update")
    flags = ["--depth=2", "--sparse", "--recurse-submodules"]
    origin.git("clone", *flags, origin.root.as_uri(), clone := tmp_path / "clone")
    origin.git("-C", clone, "config", "filter.large.smudge", "sed s/pointer/contents/")

    Repository(clone).check_out(old, folder := tmp_path / "checkout")
    assert (folder / "deps/library/version").read_text() == "old"
    assert (folder / "a/weights.big").read_text() == "contents"
    assert origin.git("-C", folder, "rev-list", "HEAD") == old
    with pytest.raises(UsageError, match=r"shallow.*fetch-depth"):
        Repository(clone).resolve("HEAD~2")


@pytest.fixture
def environment(repo):
    """A virtual environment in the work tree, and its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    files = {"train.py": "import pkg; print(f'speed: {pkg.RATE} img/s')"}
    repo.commit(files | {"src/pkg/__init__.py": "from pkg.rate import RATE"})
    repo.commit({"src/pkg/rate.py": "RATE = 100"})
    repo.write({"src/pkg/rate.py": "RATE = 900"})
    return next(repo.root.glob(".venv/lib/*/site-packages"))


FINDER = """import importlib.util, sys
class Finder:
    def find_spec(name, path, target):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "pkg" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("way", ["pth", "finder", "PYTHONPATH"])
def test_an_editable_package_comes_from_the_commit(repo, environment, way):
    if way == "pth":
        (environment / "pkg.pth").write_text(f"{repo.root}/src\n")
    elif way == "finder":  # as the user's own sitecustomize, which must still run
        (repo.root.parent / "sitecustomize.py").write_text(
            FINDER.format(f"{repo.root}/src/pkg/__init__.py")
        )
    folder = {"finder": repo.root.parent, "PYTHONPATH": repo.root / "src"}.get(way)
    variables = {"PYTHONPATH": folder} if folder else {}
    result = watch("HEAD", ".venv/bin/python", "train.py", env=variables)
    assert result.value("throughput") == 100, result.error


def test_code_that_is_not_the_commit_s_is_never_measured(repo, environment, store):
    def log():
        result = watch("HEAD", ".venv/bin/python", "train.py")
        assert result.status == "failed"
        return (store / result.id / "worker-0.log").read_text()

    (environment / "pkg.pth").write_text(f"{repo.root}/build\n")
    repo.write({"build/pkg.py": "RATE = 900"})
    assert "build/pkg.py is not in this commit" in log()

    (environment / "pkg.py").write_text("RATE = 900")
    (info := environment / "pkg-1.dist-info").mkdir()
    (info / "RECORD").write_text("pkg.py,sha256=x,10\n")
    (info / "direct_url.json").write_text(json.dumps({"url": repo.root.as_uri(), "dir_info": {}}))
    assert "pkg is a copy that was installed from" in log()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"commit": "mian"}, "mian is not a commit"),
        ({"commit": "--all"}, "--all is not a commit"),
        ({"commit": "HEAD:rate"}, "is not a commit"),
        ({"commit": "release"}, "Did you mean origin/release"),
        ({"command": ["python", "new.py"]}, "new.py is not in commit"),
        ({"command": ["python3", "-u", "-I", "x.py"]}, "Drop that flag"),
        ({"host": "host0"}, "Run trainmark on that host"),
        ({"benchmark": "train", "model": "lenet"}, "no effect"),
        ({"benchmark": "train", "model": "new.py:build"}, "new.py is not in commit"),
    ],
)
def test_refusals(repo, checkouts, store, options, message):
    repo.git("update-ref", "refs/remotes/origin/release", repo.at_rate(100))
    repo.write({"new.py": ""})
    usual = {} if "benchmark" in options else {"benchmark": "watch", "command": ["true"]}
    with pytest.raises(UsageError, match=message):
        trainmark.run(**{"commit": "HEAD", "quiet": True} | usual | options)
    assert (checkouts(), trainmark.load()) == ([], [])


def test_outside_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(UsageError, match="not a git repository"):
        watch("HEAD")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_checkout(repo, checkouts, number):
    repo.at_rate(100)
    script = "mkdir d; touch d/f; chmod a-w d; echo ready; exec sleep 60"
    with start("watch", "--commit", "HEAD", "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == "ready\n"
        assert len(checkouts()) == 1
        os.kill(process.pid, number)
    wait_until(lambda: not checkouts(), 30)


def test_a_suite_compares_commits_and_resumes(repo):
    commits = [repo.at_rate(100), repo.at_rate(200)]
    entry = {"command": "sh bench.sh", "pattern": PATTERN, "matrix": {"commit": ["HEAD~1", "main"]}}
    repo.write({"suite.yaml": json.dumps({"runs": [entry]}), "bench.sh": "exit 1"})
    for flags in ([], ["--resume"]):
        assert cli("suite", "suite.yaml", *flags).returncode == 0
        found = [(run.source.commit, run.value("throughput")) for run in trainmark.load()]
        assert found == list(zip(commits, (100, 200), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["here", "ssh"])
def test_a_model_file_and_its_neighbours_come_from_the_commit(repo, tmp_path, where):
    old = repo.commit({"nets/net.py": MODEL, "nets/width.py": "WIDTH = 5"})
    repo.commit({"nets/width.py": "WIDTH = 7"})
    options = {"model": "nets/net.py:build", "commit": old, "steps": 2, "forward_only": True}
    if where == "ssh":
        with sshd.serving(tmp_path / "ssh") as hosts:
            result = run_ok(**options, **hosts.options())
    else:
        result = run_ok(**options)
    assert (result.value("parameters"), result.spec.model) == (5, "nets/net.py:build")


@pytest.mark.slow
def test_with_installs_each_commit_once(repo, monkeypatch, tmp_path):
    monkeypatch.setenv(UV_VARIABLE, own_uv())
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))
    project = "[project]\nname = 'pkg'\nversion = '1'\n"
    old = repo.commit({"pyproject.toml": project, "pkg.py": "print('old')"})
    new = repo.commit({"pkg.py": "print('new')"})
    pythons = []
    for commit in (old, new, old):
        with placed(with_=["."], commit=commit) as (_, plan):
            asked, report = list(plan.paths.requirements), Reporter(lambda event: None)
            pythons.append(cached_environment(sys.executable, asked, report, plan.checkout))
    printed = [subprocess.check_output([each, "-Ic", "import pkg"]) for each in pythons]
    assert printed == [b"old\n", b"new\n", b"old\n"]
    assert pythons[0] == pythons[2]
