"""The user's files that go to a host or a container, and the trace that comes back. Both ends."""

import base64
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainmark.agent.request import RunRequest
from trainmark.core.errors import UsageError
from trainmark.core.events import Event, Resolved, TraceChunk
from trainmark.core.files import replacing
from trainmark.core.reporter import Reporter
from trainmark.core.result import Options
from trainmark.core.source import with_local_imports
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.watch import PLACES

MAX_BYTES = 16 * 2**20
MAX_TOKENIZER_BYTES = 64 * 2**20

_CHUNK_BYTES = 2**20
_TOKENIZER = "tokenizer/tokenizer.json"
_STAGED_OPTIONS = (*PLACES, "model", "monitor", "data", "checkpoint_dir", "trace", "with")


class Staging:
    """The launcher's end."""

    def __init__(self, paths: Paths) -> None:
        self._trace, self._chunks = paths.trace, list[bytes]()
        self._files: dict[str, Path] = {}
        self._paths = dataclasses.replace(
            paths,
            model=paths.model and self._add(paths.model, "model"),
            monitors=tuple(
                self._add(each, f"monitor-{n}") for n, each in enumerate(paths.monitors)
            ),
        )
        self._is_model_sent = self._paths.model != paths.model
        if sum(file.stat().st_size for file in self._files.values()) > MAX_BYTES:
            raise UsageError(f"The Python files to send exceed {MAX_BYTES // 2**20} MiB.")
        self._add_tokenizer(paths.tokenizer)

    def _add_tokenizer(self, source: str | None) -> None:
        """One that is not on this machine is looked for on the host, as the data is."""
        if not source or source.lower() == "bytes":
            return
        path = Path(source).expanduser()
        file = path / "tokenizer.json" if path.is_dir() else path
        if not file.is_file():
            return
        if file.stat().st_size > MAX_TOKENIZER_BYTES:
            raise UsageError(f"{file} exceeds {MAX_TOKENIZER_BYTES // 2**20} MiB.")
        self._files[_TOKENIZER] = file
        if (config := file.with_name("tokenizer_config.json")).is_file():
            self._files[f"tokenizer/{config.name}"] = config

    def _add(self, source: str, folder: str) -> str:
        """Where FILE.py:NAME or hf:FOLDER will be, among the staged files."""
        config = Path(source.removeprefix("hf:"), "config.json").expanduser()
        if source.startswith("hf:") and config.is_file():
            self._files[f"{folder}/config.json"] = config
            return f"hf:{folder}"
        file, _, name = source.rpartition(":")
        if not file.endswith(".py"):
            return source
        path = Path(file).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"The file {path} does not exist.")
        for each in with_local_imports(path):
            self._files[f"{folder}/{each.relative_to(path.parent)}"] = each
        return f"{folder}/{path.name}:{name}"

    def add_files(self, request: RunRequest) -> RunRequest:
        files = {n: base64.b64encode(file.read_bytes()).decode() for n, file in self._files.items()}
        plan = dataclasses.replace(request.plan, paths=self._paths)
        return dataclasses.replace(request, plan=plan, files=files)

    def receive(self, event: Event) -> Event | None:
        """The event as a local run would have reported it, unless it is part of the trace."""
        if isinstance(event, TraceChunk):
            self._chunks.append(base64.b64decode(event.data))
            if self._trace and not event.data:
                with replacing(Path(self._trace).expanduser()) as partial:
                    partial.write_bytes(b"".join(self._chunks))
            return None
        if isinstance(event, Resolved):
            return dataclasses.replace(event, options=self._without_paths(event.options))
        return event

    def _without_paths(self, options: Options) -> Options:
        """A Result keeps them as the user gave them."""
        staged = set(_STAGED_OPTIONS) - (set() if self._is_model_sent else {"model"})
        return Options.of({key: value for key, value in options.items() if key not in staged})


def absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())


@contextlib.contextmanager
def staged(request: RunRequest, report: Reporter) -> Iterator[tuple[Plan, Path | None]]:
    """The agent's end: the Plan with this host's paths, and the folder of a model that was sent.

    The model's path stays relative, since hosts and checkpoints must agree on it.
    """
    plan, files = request.plan, request.files
    if files is None:
        yield plan, None
        return
    with tempfile.TemporaryDirectory(prefix="trainmark-") as scratch:
        folder, given = Path(scratch), plan.paths
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(base64.b64decode(content))
        tokenizer = str(folder / _TOKENIZER) if _TOKENIZER in files else given.tokenizer
        is_path = tokenizer and tokenizer.lower() != "bytes" and Path(tokenizer).exists()
        paths = dataclasses.replace(
            given,
            data=absolute(given.data),
            tokenizer=absolute(tokenizer) if is_path else tokenizer,
            checkpoint_dir=absolute(given.checkpoint_dir),
            monitors=tuple(
                str(folder / each) if each.rpartition(":")[0] in files else each
                for each in given.monitors
            ),
            trace=given.trace and str(folder / f"trace-{Path(given.trace).name}"),
        )
        yield (
            dataclasses.replace(plan, paths=paths),
            folder if (folder / "model").exists() else None,
        )
        if paths.trace and Path(paths.trace).exists():
            _send_trace(Path(paths.trace), report)


def _send_trace(path: Path, report: Reporter) -> None:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            report.emit(TraceChunk(base64.b64encode(chunk).decode()))
    report.emit(TraceChunk(""))
