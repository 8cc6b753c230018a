"""The first code on a host or in a container: it fetches what the cache lacks, and runs the agent.

It travels as text, after core/paths.py and agent/protocol.py, so those need no import.
"""

import base64
import io
import platform
import runpy
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainmark.agent.protocol import Channel, ask
    from trainmark.core.paths import cache_dir


def bootstrap() -> None:
    channel = Channel(sys.stdout.fileno())
    libc, version = platform.libc_ver()
    glibc = version if libc == "glibc" else None
    names = ask(channel, "bundles", system=sys.platform, machine=platform.machine(), glibc=glibc)
    try:
        folders = [cache_dir() / "shipped" / name for name in names]
        for folder in folders:
            if not folder.exists():
                _unpack(base64.b64decode(ask(channel, "bundle", name=folder.name)), folder)
    except OSError as error:
        sys.exit(f"Cannot fill the cache: {error}. TRAINMARK_CACHE there can name another folder.")
    sys.path[:0] = map(str, folders[1:])  # for the agent alone: workers do not inherit it
    sys.argv = [str(folders[0] / "trainmark" / "agent" / "boot.py"), "agent"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _unpack(archive: bytes, folder: Path) -> None:
    import zipfile

    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch) / "bundle"
        zipfile.ZipFile(io.BytesIO(archive)).extractall(partial)
        for program in partial.glob("bin/*"):
            program.chmod(0o700)
        try:
            partial.replace(folder)
        except OSError:
            if not folder.exists():  # or another run, perhaps on another host, was first
                raise
