"""The agent's end of the user's files: those that came with the order, and the trace."""

import base64
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainmark.core.events import Reporter
from trainmark.core.specs.base import Spec

_PIECE_BYTES = 2**20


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
