"""The user's git repository: its commits, and copies of them that leave it as it is."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.secrets import without_credentials

# Git sets these for a hook, and they would turn every command to the user's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_SETTINGS = (
    *(f"core.hooksPath={os.devnull}", "core.fsmonitor=", "core.splitIndex=false"),
    *("core.sparseCheckout=false", "index.sparse=false", "submodule.recurse=false"),
)
_SUBMODULE_MODE = "160000"


class GitError(UsageError):
    """A git command failed."""


@dataclass(frozen=True)
class Repository:
    root: Path  # of its work tree, without links

    @classmethod
    def containing(cls, folder: Path) -> "Repository":
        return cls(Path(cls(folder).git("rev-parse", "--show-toplevel")).resolve())

    def git(
        self,
        *arguments: str,
        input: str = "",
        variables: Mapping[str, str] = {},
        pass_fds: Sequence[int] = (),
    ) -> str:
        settings = [word for each in _SETTINGS for word in ("-c", each)]
        inherited = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
        try:
            done = subprocess.run(
                ["git", "--no-optional-locks", *settings, "-C", str(self.root), *arguments],
                input=os.fsencode(input),
                capture_output=True,
                env=inherited | dict(variables),
                pass_fds=pass_fds,
            )
        except FileNotFoundError:
            raise UsageError("Cannot find git. Install it, or add it to PATH.") from None
        if done.returncode:
            cause = without_credentials(os.fsdecode(done.stderr).strip())
            raise GitError(f"git failed in {self.root.absolute()}: {cause}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def resolve(self, ref: str) -> str:
        """The full hash of its commit."""
        try:
            name = self.git("rev-parse", "--verify", "--end-of-options", ref)
            return self.git("rev-parse", "--verify", f"{name}^{{commit}}")
        except GitError:
            hint = self._shallow_hint()
            if self.git("for-each-ref", f"refs/remotes/origin/{ref}"):
                hint = f" Did you mean origin/{ref}?"
            raise UsageError(f"{ref} is not a commit in {self.root}.{hint}") from None

    def _shallow_hint(self) -> str:
        if self.git("rev-parse", "--is-shallow-repository") != "true":
            return ""
        return (
            " This clone is shallow: check out with `fetch-depth: 0`, or run "
            "`git fetch --unshallow`."
        )

    def branch(self, ref: str) -> str | None:
        """The local branch that a ref names, if it names one."""
        name = self.git("rev-parse", "--symbolic-full-name", ref)
        return name.removeprefix("refs/heads/") if name.startswith("refs/heads/") else None

    def subject(self, commit: str) -> str:
        return self.git("rev-list", "-1", "--format=%s", commit, "--").partition("\n")[2]

    def parents(self, commit: str) -> list[str]:
        return self.git("rev-parse", f"{commit}^@").split()

    def merge_base(self, one: str, other: str) -> str | None:
        try:
            return self.git("merge-base", one, other)
        except GitError:  # their histories are unrelated
            return None

    def path(self, old: str, new: str) -> list[str]:
        """From `old` to `new`, each a parent of the next: the first parent wherever it can be."""
        rows = self.git("rev-list", "--ancestry-path", "--parents", f"{old}..{new}", "--")
        parents = {commit: rest for commit, *rest in map(str.split, rows.splitlines())}
        if new not in parents:
            hint = self._shallow_hint()
            raise UsageError(f"{old:.10} is not an ancestor of {new:.10}.{hint}")
        path = [new]
        while path[-1] != old:
            path.append(next(p for p in parents[path[-1]] if p in parents or p == old))
        return path[::-1]

    def between(self, old: str, new: str) -> list[str]:
        """Oldest first: all that `new` adds to `old`, those of merged branches too."""
        return self.git("rev-list", "--reverse", "--topo-order", f"{old}..{new}", "--").split()

    def is_tracked(self, path: Path) -> bool:
        return bool(self.git("--literal-pathspecs", "ls-files", "--", str(path)))

    def untracked(self) -> list[Path]:
        """From the root, ignored ones too. A folder stands for all that it holds."""
        names = self.git("ls-files", "--others", "--directory", "-z").split("\0")
        return [Path(name) for name in names if name]

    def check_out(self, commit: str, folder: Path, pass_fds: Sequence[int] = ()) -> None:
        """Make a repository that borrows this one's objects, with the submodules that it has.

        Unlike `git worktree`, this registers nothing here. Builds find the tags that they take
        their version from.
        """
        folder.mkdir(exist_ok=True)
        copy, own = Repository(folder), folder / ".git"
        copy.git("init", "--template=", *(["--object-format=sha256"] if len(commit) > 40 else []))
        places = self.git("rev-parse", "--git-path", "objects", "--git-path", "shallow")
        objects, shallow = (self.root / each for each in places.split("\n"))
        (own / "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
        if shallow.exists():
            (own / "shallow").write_bytes(shallow.read_bytes())
        tags = self.git("for-each-ref", "--format=update %(refname) %(objectname)", "refs/tags")
        updates = [*tags.splitlines(), f"update HEAD {commit}"]
        copy.git("update-ref", "--no-deref", "--stdin", input="\n".join(updates) + "\n")
        # This repository writes the files, since it has the filters (LFS) and the remotes.
        self.git(
            *(f"--work-tree={folder}", "read-tree", "--reset", "-u", commit),
            variables={"GIT_INDEX_FILE": str(own / "index")},
            pass_fds=pass_fds,
        )
        for entry in self.git("ls-tree", "-r", "-d", "-z", commit).split("\0"):
            if entry.startswith(_SUBMODULE_MODE):
                facts, _, name = entry.partition("\t")
                if (self.root / name / ".git").exists():
                    submodule = Repository(self.root / name)
                    submodule.check_out(
                        submodule.resolve(facts.split()[2]), folder / name, pass_fds
                    )
