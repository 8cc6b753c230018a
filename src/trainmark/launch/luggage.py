"""The user's files that travel to a host or a container, and the trace that comes back."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Event
from trainmark.core.files import replacing
from trainmark.core.source import with_local_imports
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import PLACES

MAX_BYTES = 16 * 2**20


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
