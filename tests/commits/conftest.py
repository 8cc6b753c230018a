import os
import subprocess
import tempfile
from pathlib import Path

import pytest


class Repo:
    """A real repository whose `bench.sh` prints the rate that is in the file `rate`."""

    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True)
        self.git("init", "--initial-branch=main")

    def git(self, *words):
        done = subprocess.run(["git", *map(str, words)], cwd=self.root, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode().strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(str(text))

    def commit(self, files=(), message="A change"):
        self.write(files := dict(files))
        self.git("add", "--", *files)
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def at_rate(self, rate, message="A change"):
        script = 'r=$(cat rate) && echo "speed: $r img/s"\n'
        return self.commit({"bench.sh": script, "rate": rate}, message)

    def snapshot(self):
        """Every file, those of .git too."""
        return {file: file.read_bytes() for file in self.root.rglob("*") if file.is_file()}


@pytest.fixture
def make_repo(tmp_path, monkeypatch):
    settings = "[user]\nname = A\nemail = a@example.com\n[protocol.file]\nallow = always\n"
    (tmp_path / "gitconfig").write_text(settings)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "CI_"))]:
        monkeypatch.delenv(name)
    return lambda name: Repo(tmp_path / name)


@pytest.fixture
def repo(make_repo, monkeypatch):
    made = make_repo("my project")
    monkeypatch.chdir(made.root)
    return made


@pytest.fixture
def checkouts(tmp_path, monkeypatch):
    """Lists those that exist."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(Path(folder).glob("trainmark-commit-*"))
