"""The user's files that travel to a host or a container, and the trace that comes back."""

import base64
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Event, Reporter
from trainmark.core.files import replacing
from trainmark.core.source import with_local_imports
from trainmark.spec.base import Spec
from trainmark.spec.watch import PLACES

MAX_BYTES = 16 * 2**20

_PIECE_BYTES = 2**20


class Luggage:
    def __init__(self, spec: Spec) -> None:
        self._trace = getattr(spec, "trace", None)
        self._pieces: list[bytes] = []
        self._files: dict[str, Path] = {}
        self._moved: dict[str, Any] = {
            "monitor": [self._pack(each, f"monitor-{n}") for n, each in enumerate(spec.monitor)]
        }
        model = getattr(spec, "model", None) or ""
        if (packed := self._pack(model, "model")) != model:
            self._moved["model"] = packed
        if sum(file.stat().st_size for file in self._files.values()) > MAX_BYTES:
            raise UsageError(f"The Python files to send exceed {MAX_BYTES // 2**20} MiB.")

    def _pack(self, source: str, folder: str) -> str:
        """Where FILE.py:NAME will be, within the luggage."""
        file, _, name = source.rpartition(":")
        if not file.endswith(".py"):
            return source
        path = Path(file).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"The file {path} does not exist.")
        for each in with_local_imports(path):
            self._files[f"{folder}/{each.relative_to(path.parent)}"] = each
        return f"{folder}/{path.name}:{name}"

    def added_to(self, order: dict[str, Any]) -> dict[str, Any]:
        files = {n: base64.b64encode(file.read_bytes()).decode() for n, file in self._files.items()}
        return order | {"options": order["options"] | self._moved, "luggage": files}

    def unpacked(self, event: Event) -> Iterator[Event]:
        """The event as a local run would have reported it, unless it is a piece of the trace."""
        if event["event"] == "trace":
            self._pieces.append(base64.b64decode(event["data"]))
            if self._trace and not event["data"]:
                with replacing(Path(self._trace).expanduser()) as partial:
                    partial.write_bytes(b"".join(self._pieces))
            return
        if event["event"] == "facts" and "spec" in event:
            for key in (*PLACES, *self._moved, "data", "checkpoint_dir", "trace", "with"):
                event["spec"].pop(key, None)
        yield event


def on_this_host(path: str) -> Path:
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def unpacking(
    spec: Spec, files: Mapping[str, str] | None, report: Reporter
) -> Iterator[tuple[Spec, Path | None]]:
    """The Spec with this host's paths, and the folder in which its model file is to be found.

    The model's path stays relative, since hosts and checkpoints must agree on it.
    """
    if files is None:
        yield spec, None
        return
    with tempfile.TemporaryDirectory(prefix="trainmark-") as scratch:
        folder = Path(scratch)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(base64.b64decode(content))
        changes: dict[str, Any] = {
            key: str(on_this_host(path))
            for key in ("data", "checkpoint_dir")
            if (path := getattr(spec, key, None))
        }
        changes["monitor"] = [
            str(folder / each) if each.rpartition(":")[0] in files else each
            for each in spec.monitor
        ]
        if trace := getattr(spec, "trace", None):
            changes["trace"] = folder / f"trace-{Path(trace).name}"
        yield dataclasses.replace(spec, **changes), folder if (folder / "model").exists() else None
        if trace and changes["trace"].exists():
            _send_trace(changes["trace"], report)


def _send_trace(path: Path, report: Reporter) -> None:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            report.emit("trace", data=base64.b64encode(piece).decode())
    report.emit("trace", data="")
