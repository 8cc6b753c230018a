"""Finding image files by their names."""

import os
from collections.abc import Iterator
from pathlib import Path

_READABLE = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Listed too, so that they are refused by name and do not silently shrink the data set.
UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".dcm", ".dng", ".cr2", ".nef")
_EXTENSIONS = (*_READABLE, *UNREADABLE)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_STRAY_PREFIXES = (".", "__MACOSX", "@eaDir", "lost+found")


def images_under(
    folder: str, *, deep: bool = True, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Relative paths of the images, at any depth if `deep`."""
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith(_STRAY_PREFIXES):
                continue
            if entry.is_dir():
                if deep:
                    inner = f"{prefix}{name}/"
                    yield from images_under(entry.path, prefix=inner, above=(*above, real))
            elif name.lower().endswith(_EXTENSIONS):
                # A broken link stays in, to be reported; a pipe would block its reader for ever.
                if entry.is_file() or not Path(entry.path).exists():
                    yield prefix + name
            elif "." not in name and entry.is_file() and _starts_as_image(entry.path):
                yield prefix + name


def image_folders(folder: Path) -> set[str]:
    """The names of the subfolders that hold images."""
    with os.scandir(folder) as entries:
        return {
            entry.name
            for entry in entries
            if not entry.name.startswith(_STRAY_PREFIXES)
            and entry.is_dir()
            and any(images_under(entry.path))
        }


def _starts_as_image(path: str) -> bool:
    with Path(path).open("rb") as file:
        head = file.read(12)
    return head.startswith(_SIGNATURES) or head[8:] == b"WEBP"
