"""--commit: a temporary checkout of the user's repository, and a run's paths within it."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmark.agent.environments import local_path
from trainmark.agent.staging import absolute
from trainmark.core.errors import UsageError
from trainmark.core.git import GitError, Repository
from trainmark.core.secrets import RECORDED_VARIABLES
from trainmark.core.source import git_facts
from trainmark.spec.base import Spec
from trainmark.spec.plan import Checkout, Plan
from trainmark.spec.watch import WatchSpec

_PATH_IN_TEXT = re.compile(r"""[^\s=;&|'":,()<>]+""")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash")
_CODE = re.compile(r".*\.(py|pyc|so)|__pycache__")
_IGNORES_PYTHONPATH = re.compile(r"\bpython[\d.]*( -\w+)* -[bBOqsuv]*[IES]")
# Caches and results must outlast the checkout, and imports are redirected one by one.
_UNMOVED_VARIABLE = re.compile(r"HOME|TMPDIR|(OLD)?PWD|PYTHONPATH|TRAINMARK_.*")
# It gets a line when we are done, or the end of the pipe if we are killed.
_REMOVE = 'read -r _; rm -rf "$0" || { chmod -R u+rwX "$0"; rm -rf "$0"; }'


def repository_of(spec: Spec) -> Repository:
    """That of the current folder, unless the Spec's code lies only in another."""
    files = [Path(file).parent for file in filter(None, [_model_file(spec)])]
    folders = [each.resolve() for each in (*files, *filter(None, map(local_path, spec.with_)))]
    if not (folders or isinstance(spec, WatchSpec)):
        raise UsageError(
            "--commit has no effect, since none of your code would run. Add --model FILE.py:NAME "
            "or `--with .`, or use `trainmark watch`."
        )
    with contextlib.suppress(GitError):
        here = Repository.containing(Path())
        if any(each.is_relative_to(here.root) for each in folders):
            return here
    for folder in folders:
        with contextlib.suppress(GitError):
            return Repository.containing(folder)
    return Repository.containing(Path())


def _model_file(spec: Spec) -> str | None:
    file = (getattr(spec, "model", None) or "").rpartition(":")[0]
    return absolute(file) if file.endswith(".py") else None


def pinned(spec: Spec) -> Spec:
    """With its commit's hash, for runs between which a branch may move. Refuses what cannot run."""
    if not spec.commit:
        return spec
    command = " ".join(getattr(spec, "command", ()))
    if (spec.host or spec.ec2) and (command or any(map(local_path, spec.with_))):
        raise UsageError(
            "--commit sends a host only the model's files, so it cannot apply there to a command "
            "or to a path in --with. Run trainmark on that host."
        )
    if _IGNORES_PYTHONPATH.search(command) and not spec.image:
        raise UsageError(
            "With -I, -E or -S, Python could import your work tree's code instead of the "
            "commit's. Drop that flag."
        )
    return dataclasses.replace(spec, commit=repository_of(spec).resolve(spec.commit))


def commit_facts(spec: Spec) -> dict[str, Any]:
    """A Result's `source` under --commit. Nothing for a commit that the run will refuse."""
    assert spec.commit
    try:
        repository = repository_of(spec)
        commit, branch = repository.resolve(spec.commit), repository.branch(spec.commit)
    except UsageError:
        return {}
    facts = git_facts(repository.root)
    branch = branch or (facts["branch"] if facts.get("commit") == commit else None)
    return facts | {"commit": commit, "branch": branch, "dirty": False}


@contextlib.contextmanager
def checked_out(spec: Spec, plan: Plan, commit: str | None) -> Iterator[tuple[Spec, Plan]]:
    """The Spec and the Plan for the agents. `commit` is the hash that the Result records."""
    if not spec.commit:
        yield spec, plan
        return
    repository = repository_of(spec)
    commit = commit or repository.resolve(spec.commit)
    with _scratch_folder() as (scratch, in_use):
        folder = scratch / "checkout" / repository.root.name
        folder.parent.mkdir()
        repository.check_out(commit, folder, [in_use])
        mapper = _PathMapper(repository, commit, folder)
        yield _spec_in(mapper, spec, plan, scratch), _plan_in(mapper, spec, plan)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[tuple[Path, int]]:
    """Another process removes it, so that a kill leaves nothing. It waits for the descriptor."""
    folder = Path(tempfile.mkdtemp(prefix="trainmark-commit-")).resolve()
    with subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
        start_new_session=True,
    ) as remover:
        assert remover.stdin
        try:
            yield folder, remover.stdin.fileno()
        finally:
            remover.communicate(b"\n")


class _PathMapper:
    """From the paths that the user typed in the work tree, to those that hold in the checkout."""

    def __init__(self, repository: Repository, commit: str, folder: Path) -> None:
        self.repository, self.commit, self.folder = repository, commit, folder
        self._here = self._from_root(".")
        self.directory = Path.cwd() if self._here is None else folder / self._here
        self.directory.mkdir(parents=True, exist_ok=True)

    def _from_root(self, path: str | Path) -> Path | None:
        """None outside the work tree. Links are followed only as far as its root."""
        whole = Path(os.path.abspath(path))  # noqa: PTH100 (it also drops each "..")
        for start in (*reversed(whole.parents), whole):
            if (real := Path(os.path.realpath(start))).is_relative_to(self.repository.root):
                return real.relative_to(self.repository.root) / whole.relative_to(start)
        return None

    def code(self, path: str | Path) -> str:
        """What lies outside the repository is the same for every commit."""
        if (name := self._from_root(path)) is None:
            return str(Path(path).absolute())
        if not (self.folder / name).exists():
            raise UsageError(
                f"{name} is not in commit {self.commit:.10}. Commit it or, to use one file for "
                "every commit, move it out of the repository."
            )
        return str(self.folder / name)

    def requirement(self, text: str) -> str:
        if not (path := local_path(text)):
            return text
        name = self._from_root(path)
        is_archive = path.is_file() and not (name and self.repository.is_tracked(name))
        moved = str(path.absolute()) if is_archive else self.code(path)
        extras = re.search(r"\[[\w,. -]*\]", text)
        project = re.match(r"([\w.-]+)(\[.*\])?\s*@", text.strip())
        if project:
            return f"{project[1]}{project[2] or ''} @ file://{moved}"
        return moved + (extras[0] if extras else "")

    def command(self, arguments: tuple[str, ...]) -> tuple[str, ...]:
        named: list[Path] = []

        def move(word: str) -> str:
            exists, name = os.path.lexists(word), self._from_root(word)
            if name is None:
                return str(Path(word).absolute()) if exists and word.startswith("..") else word
            if exists and word.endswith(_SCRIPT_SUFFIXES):
                self.code(word)  # it must be the commit's
            if exists and not (self._here or Path()).is_relative_to(name):
                named.append(name)
            is_outside_path = word.startswith(("/", "..")) or self._here is None
            is_moved = is_outside_path and os.path.lexists(self.folder / name)
            return str(self.folder / name) + "/" * word.endswith("/") if is_moved else word

        def move_within(argument: str) -> str:
            flag, equals, value = argument.rpartition("=")
            if os.path.lexists(value):  # whole, since a path may have spaces
                return flag + equals + move(value)
            return _PATH_IN_TEXT.sub(lambda found: move(found[0]), argument)

        moved = tuple(map(move_within, arguments))
        self._link_untracked(named)
        return moved

    def variables(self, environment: dict[str, str]) -> dict[str, str]:
        """Those that name the work tree or a tracked path in it, such as GITHUB_WORKSPACE."""
        named: list[Path] = []

        def move(path: str) -> str:
            name = self._from_root(path) if path.startswith("/") else None
            if name is None or not os.path.lexists(self.folder / name):
                return path
            if not (self._here or Path()).is_relative_to(name):
                named.append(name)
            return str(self.folder / name) + "/" * path.endswith("/")

        moved = {
            key: os.pathsep.join(map(move, value.split(os.pathsep)))
            for key, value in environment.items()
            if key not in RECORDED_VARIABLES and not _UNMOVED_VARIABLE.fullmatch(key)
        }
        self._link_untracked(named)
        return {key: value for key, value in moved.items() if value != environment[key]}

    def _link_untracked(self, named: list[Path]) -> None:
        """Data and environments are in no commit, so those that the command names are lent."""
        for name in self.repository.untracked() if named else ():
            is_named = any(name.is_relative_to(each) or each.is_relative_to(name) for each in named)
            link = self.folder / name
            if is_named and not _CODE.fullmatch(name.name) and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.repository.root / name)


def _spec_in(mapper: _PathMapper, spec: Spec, plan: Plan, scratch: Path) -> Spec:
    changes: dict[str, Any] = {}
    # First, while the checkout holds no links to untracked files.
    moved = {} if plan.hosts or spec.image else mapper.variables({**os.environ, **spec.env})
    if isinstance(spec, WatchSpec):
        changes["command"] = mapper.command(spec.command)
    if not (plan.hosts or spec.image):  # neither sees the work tree
        (hook := scratch / "hook").mkdir()
        shutil.copy(Path(__file__).with_name("import_redirect.py"), hook / "sitecustomize.py")
        folders = [str(mapper.repository.root), str(mapper.folder)]
        (hook / "folders.json").write_text(json.dumps(folders))
        given = spec.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        search_path = os.pathsep.join(filter(None, (str(hook), given)))
        changes["env"] = {
            **spec.env,
            **moved,
            "PYTHONPATH": search_path,
            "PWD": str(mapper.directory),
        }
        if spec.python and Path(spec.python).exists():
            changes["python"] = absolute(spec.python)
    return dataclasses.replace(spec, **changes)


def _plan_in(mapper: _PathMapper, spec: Spec, plan: Plan) -> Plan:
    """Only code comes from the commit. Data, output and monitors stay where they are."""
    paths = plan.paths
    if file := _model_file(spec):
        function = str(paths.model).rpartition(":")[2]
        paths = dataclasses.replace(paths, model=f"{mapper.code(file)}:{function}")
    if plan.hosts:  # the other paths are the host's
        return dataclasses.replace(plan, paths=paths)
    paths = dataclasses.replace(
        paths,
        monitors=tuple(str(absolute(each)) if ".py:" in each else each for each in paths.monitors),
        data=absolute(paths.data),
        checkpoint_dir=absolute(paths.checkpoint_dir),
        trace=absolute(paths.trace),
        requirements=tuple(map(mapper.requirement, paths.requirements)),
    )
    checkout = Checkout(mapper.commit, str(mapper.folder), str(mapper.directory))
    return dataclasses.replace(plan, paths=paths, checkout=checkout)
