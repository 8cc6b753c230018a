"""The store's log of measuring commands, which tells `check` which runs to judge.

Each process that measures leaves empty marker files in `.commands/`, whose names say
everything, since an empty file can be made even on a full disk:

    NUMBER.start.PROCESS.JOB.SHELL.PARENT.NEWEST_RUN     locked while it runs
    NUMBER.end.PROCESS                                   or `failed`, or `killed`

Each NUMBER is one more than the largest that was there, so the order needs no clock. The file
`PROCESS.runs` lists its runs; a minus before an id withdraws that run.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.core.errors import RunError
from trainmark.core.paths import cache_dir
from trainmark.store.callers import Caller, ancestor_tokens, current_caller, process_token

FOLDER = ".commands"
NAME_THE_RUNS = "Name the runs, or measure and judge in one command with --gates."
_MARKER = re.compile(r"(\d+)\.(start|end|failed|killed)\.(\w+)(?:\.(\w*)\.(.*)\.(\w*)\.(.*))?")


@dataclass
class Command:
    process: str
    first: int  # the numbers of its first and last markers
    last: int
    caller: Caller = Caller("", ())
    parent: str = ""  # the command that was watching this one
    newest_run: str = ""  # in the store when it started
    starts: list[str] = field(default_factory=list)  # a Python process has one for each call
    ends: int = 0
    failed: bool = False
    killed_at: int | None = None

    @property
    def is_unfinished(self) -> bool:
        return len(self.starts) > self.ends

    @property
    def end(self) -> float:
        return (self.killed_at or float("inf")) if self.is_unfinished else self.last

    def started_by(self, shell: str | None) -> str:
        """The child of `shell` that this process is part of, such as a script or `make`."""
        line = self.caller.shell
        depth = line.index(shell) if shell in line else len(line) - 1
        return line[depth - 1] if depth else self.process

    def overlaps(self, other: "Command") -> bool:
        return self.end >= other.first and other.end >= self.first


class CommandLog:
    def __init__(self, store: Path) -> None:
        self._store, self._folder = store, store / FOLDER

    @contextlib.contextmanager
    def running(self, newest_run: str) -> Iterator[None]:
        caller, commands = current_caller(), self._commands()
        alive = {key: each for key, each in commands.items() if each.end == float("inf")}
        for process in [key for key, each in alive.items() if not self._is_alive(each)]:
            self._mark("killed", alive.pop(process).process)
        parent = next((each for each in ancestor_tokens() if each in alive), "")
        details = caller.job, "-".join(caller.shell), parent, newest_run
        with self._mark("start", process := process_token(), *details).open("ab") as marker:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(marker, fcntl.LOCK_EX)
            try:
                yield
            finally:
                if process == process_token():  # and not a fork of it
                    self._mark("end", process)

    def mark_failed(self) -> None:
        self._mark("failed", process_token())

    def add_run(self, run_id: str) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"{process_token()}.runs").open("a") as file:
            file.write(f"{run_id}\n")

    def withdraw_run(self, run_id: str) -> None:
        self.add_run(f"-{run_id}")

    def own_runs(self) -> list[str]:
        """Those of this process, and of the programs that it watched."""
        commands = self._commands()
        return self._runs_of(_with_children([commands[process_token()]], commands.values()))

    def last_runs(
        self, stored: Callable[[], list[str]], warn: Callable[[str], None]
    ) -> list[str] | None:
        """The runs of the caller's last command, or None if the store has logged no command.

        RunError if that command did not end well, or if it is unclear which one is meant.
        """
        ids = stored()  # first, since a run is logged before it is stored
        if not (commands := list(self._commands().values())):
            return None
        own = _last_of_caller(current_caller(), commands)
        chosen = _with_children(own or self._last_of_store(commands), commands)
        whose = f"{'Your' if own else 'The'} last command for {self._store}"
        if any(each.failed for each in chosen):
            raise RunError(f"{whose} ended in an error.")
        if any(each.is_unfinished for each in chosen):
            raise RunError(f"{whose} is still running, or was killed.")
        if not (runs := self._runs_of(chosen)):
            raise RunError(f"{whose} stored no run.")
        if own and max(each.first for each in commands) > max(each.last for each in chosen):
            warn("Using the last command of this shell or CI job. Others have run since.")
        added = {i for i in ids if i > chosen[0].newest_run} - set(runs)
        if added and own:  # others' commands may follow ours, but a copy or an older trainmark not
            added -= set(self._runs_of(each for each in commands if each.end >= chosen[0].first))
        if added:
            raise RunError(f"Run {max(added)} is not from the last command. {NAME_THE_RUNS}")
        return runs

    def _last_of_store(self, commands: list[Command]) -> list[Command]:
        outermost = [each for each in commands if not each.parent] or commands
        # The tasks of one job overlap, but only its first stores a run.
        rivals = [
            each
            for each in _last_and_overlapping(outermost)
            if each.failed or each.is_unfinished or self._runs_of([each])
        ]
        if len(rivals) > 1:
            raise RunError(
                f"This shell or CI job has run nothing in {self._store}, and the last commands "
                f"there overlapped. {NAME_THE_RUNS}"
            )
        return _with_siblings(rivals or outermost[-1:], outermost)

    def _runs_of(self, commands: Iterable[Command]) -> list[str]:
        files = (self._folder / f"{each.process}.runs" for each in commands)
        lines = {line for file in files if file.exists() for line in file.read_text().split()}
        return sorted(line for line in lines if line[0] != "-" and f"-{line}" not in lines)

    def _is_alive(self, command: Command) -> bool:
        try:
            for name in command.starts:
                with (self._folder / name).open("rb") as marker:
                    fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # if it is alive after all, its own end marker will overrule ours
            pass
        return False

    def _spare_folder(self) -> Path:
        """For a store that cannot be written, whose older runs must not pass for a failed one."""
        digest = hashlib.sha256(os.fsencode(self._store.resolve())).hexdigest()[:16]
        return cache_dir() / "commands" / digest

    def _markers(self) -> Iterator[re.Match[str]]:
        for folder in (self._folder, self._spare_folder()):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                yield from filter(None, map(_MARKER.fullmatch, os.listdir(folder)))  # noqa: PTH208

    def _mark(self, kind: str, *details: str) -> Path:
        number = 1 + max((int(marker[1]) for marker in self._markers()), default=0)
        name = ".".join([str(number), kind, *details])
        try:
            self._folder.mkdir(exist_ok=True)
            (marker := self._folder / name).touch()
        except OSError:
            self._spare_folder().mkdir(parents=True, exist_ok=True)
            (marker := self._spare_folder() / name).touch()
        return marker

    def _commands(self) -> dict[str, Command]:
        """By process, in the order of their starts."""
        commands: dict[str, Command] = {}
        for marker in sorted(self._markers(), key=lambda each: int(each[1])):
            number, kind, process, job, shell, parent, newest_run = marker.groups("")
            if process not in commands:
                caller, first = Caller(job, tuple(shell.split("-"))), int(number)
                commands[process] = Command(process, first, first, caller, parent, newest_run)
            command = commands[process]
            if kind == "killed":
                command.killed_at = command.killed_at or int(number)
                continue
            command.last = int(number)
            command.ends += kind == "end"
            command.failed |= kind == "failed"
            if kind == "start":
                command.starts.append(marker[0])
        return commands


def _last_of_caller(caller: Caller, commands: list[Command]) -> list[Command]:
    """Several, where the caller ran them at the same time or cannot be told from another."""
    possible = [each for each in commands if not caller.job or each.caller.job in ("", caller.job)]
    # The nearest ancestor that ran any tells a shell's background jobs apart.
    ancestors = {token for each in possible for token in each.caller.shell}
    shell = next((token for token in caller.shell if token in ancestors), None)
    in_shell = [each for each in possible if shell in each.caller.shell]
    of_shell = _with_siblings(_last_and_overlapping(in_shell), in_shell, shell)
    # Other steps of a CI job, containers and srun's tasks have no process in common with us.
    in_job = [
        each
        for each in possible
        if caller.job and each.caller.job == caller.job and not each.parent
        if set(caller.shell).isdisjoint(each.caller.shell)
    ]
    of_job = _with_siblings(_last_and_overlapping(in_job), in_job)
    return of_shell + [each for each in of_job if all(each.end >= c.first for c in of_shell)]


def _last_and_overlapping(commands: list[Command]) -> list[Command]:
    last = max(commands, key=lambda each: each.last, default=None)
    return [each for each in commands if last and each.overlaps(last)]


def _with_siblings(
    chosen: list[Command], commands: list[Command], shell: str | None = None
) -> list[Command]:
    """What the user typed may be a script that started several processes, one after another."""
    typed = {(each.caller.job, each.started_by(shell)) for each in chosen}
    return [each for each in commands if (each.caller.job, each.started_by(shell)) in typed]


def _with_children(chosen: list[Command], commands: Iterable[Command]) -> list[Command]:
    found = {each.process: each for each in chosen}
    for each in commands:  # a child starts after its parent
        if each.parent in found:
            found[each.process] = each
    return list(found.values())
