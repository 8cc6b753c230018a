"""The user's code: digests of its files, and its place in git."""

import ast
import contextlib
import hashlib
import json
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin", ".cfg")
_MAX_SCRIPT_BYTES = 16 * 2**20
# CI systems check out a commit and no branch, and name the branches in these.
_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
_BRANCH_VARIABLES = (
    *("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME", "BUILDKITE_BRANCH"),
    *("CIRCLE_BRANCH", "CHANGE_BRANCH", "BRANCH_NAME"),
)
_TARGET_VARIABLES = (
    *("GITHUB_BASE_REF", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME", "CHANGE_TARGET"),
    *("CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_NAME", "BUILDKITE_PULL_REQUEST_BASE_BRANCH"),
)
_PULL_REQUEST_VARIABLES = (
    *("CI_MERGE_REQUEST_IID", "CI_EXTERNAL_PULL_REQUEST_IID", "BUILDKITE_PULL_REQUEST"),
    *("CHANGE_ID", "GITHUB_REF_NAME"),  # which is NUMBER/merge
)
_DEFAULT_BRANCH_VARIABLES = ("CI_DEFAULT_BRANCH", "BUILDKITE_PIPELINE_DEFAULT_BRANCH")
_COMMIT = re.compile(r"[0-9a-f]{40,64}")


def with_local_imports(script: Path) -> set[Path]:
    """It, and the modules and packages beside it that it imports, or that they do."""
    found, waiting, seen = set(), [script], set[str]()
    while waiting:
        found.add(file := waiting.pop())
        for name in _imported_by(file) - seen:
            seen.add(name)
            waiting += _module_files(script.parent, name)
    return found


def _module_files(folder: Path, name: str) -> list[Path]:
    files = [folder / f"{name}.py", *(folder / name).rglob("*.py")]
    return [each for each in files if each.is_file()]


def _imported_by(file: Path) -> set[str]:
    names = []
    with contextlib.suppress(SyntaxError, ValueError):  # the worker names the line
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}


def code_digest(scripts: Iterable[Path]) -> str | None:
    """Of the contents alone, so that two checkouts of one commit agree."""
    files: set[Path] = set()
    for script in scripts:
        with contextlib.suppress(OSError, RecursionError):  # a word that only looks like a file
            if script not in files and script.stat().st_size <= _MAX_SCRIPT_BYTES:
                files |= with_local_imports(script) if script.suffix == ".py" else {script}
    readable = (file for file in files if file.is_file() and os.access(file, os.R_OK))
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in readable)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12] if digests else None


def scripts_in(command: Sequence[str]) -> list[Path]:
    """The scripts, modules and configuration files that a command names."""
    words = [word for argument in command for word in re.split(r"[\s=;&|'\"]+", argument)]
    found = [Path(word) for word in (*command, *words) if word.endswith(_SCRIPT_SUFFIXES)]
    for flag, module in zip(words, words[1:], strict=False):  # noqa: RUF007
        if flag == "-m" and (name := module.partition(".")[0]).isidentifier():
            found += _module_files(Path(), name)
    return found + [Path(command[0])] * command[0].startswith("./")


def git_facts(folder: Path) -> dict[str, Any]:
    """Nothing outside a repository. Untracked files do not make a work tree dirty."""
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no") or ""
    headers = dict(re.findall(r"^# branch\.(\w+) (.*)", status, re.M))
    commit, branch = headers.get("oid") or _first_set(_COMMIT_VARIABLES), headers.get("head")
    if not _COMMIT.fullmatch(commit or ""):
        return {}
    target = _first_set(_TARGET_VARIABLES)
    return {
        "commit": commit,
        "branch": _first_set(_BRANCH_VARIABLES) if branch in (None, "(detached)") else branch,
        "target_branch": target,
        "pull_request": target and _first_set(_PULL_REQUEST_VARIABLES),
        "default_branch": _first_set(_DEFAULT_BRANCH_VARIABLES) or _github_default_branch(),
        "dirty": bool(re.search(r"^[^#]", status, re.M)) if status else None,
        "directory": str(folder.absolute()),
    }


def git_ancestors(commit: str, folders: Iterable[Path]) -> tuple[frozenset[str], bool]:
    """The commit and its ancestors, and whether those are all: a shallow clone lacks some."""
    for folder in folders:
        if _COMMIT.fullmatch(commit) and (found := _git(folder, "rev-list", commit, "--")):
            is_whole = _git(folder, "rev-parse", "--is-shallow-repository") == "false"
            return frozenset(found.split()), is_whole
    return frozenset([commit]), False


def _github_default_branch() -> str | None:
    try:
        event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
        return str(event["repository"]["default_branch"])
    except (OSError, ValueError, KeyError, TypeError):  # as in a container without the file
        return None


def _first_set(variables: Iterable[str]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout).strip()
