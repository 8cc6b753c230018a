"""Finding the image files of a data set, and telling its split folders from its class folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.data.formats.request import SPLITS, UNLABELLED, Request, split_of, without_split

_READABLE = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Listed too, so that they are refused by name and do not silently shrink the data set.
UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".dcm", ".dng", ".cr2", ".nef")
_EXTENSIONS = (*_READABLE, *UNREADABLE)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_STRAY_PREFIXES = (".", "__MACOSX", "@eaDir", "lost+found")

# Between a split and its classes, as in Final_Training/Images/00001.
_WRAPPERS = ("images", "imgs", "data")
_MAX_WRAPPERS = 8
_MAX_SPLITS = 10  # as in ten-fold cross-validation
# The folders of segmentation and detection sets. `mask` is a class, beside `no_mask`.
_NOT_A_CLASS = re.compile(
    r"(?:jpe?g|png|rgb|raw)?(?:image|img)s?|masks|labels|annotations?|gt|groundtruths?|segmentation.*"
)
_ANNOTATIONS = "val_annotations.txt"  # Tiny ImageNet's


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


@dataclass(frozen=True)
class SplitFolder:
    split: str
    name: str  # as the user spelled it
    folder: Path  # the one that holds the class folders
    classes: set[str]  # none if it is unlabelled
    annotated: dict[str, list[str]] = field(default_factory=dict)  # image names, by class


@dataclass(frozen=True)
class Layout:
    offered: list[SplitFolder]
    numbered: list[SplitFolder]  # the splits that share their class numbers
    unused: list[str] = field(default_factory=list)  # image folders beside the splits
    has_splits: bool = True


def layout_of(request: Request, names: set[str]) -> Layout:
    """`names` are the subfolders with images. Raises if they could be splits or classes."""
    root = request.path
    splits = [_split_folder(root / name) for name in sorted(names) if split_of(name)]
    others = sorted(names - {each.name for each in splits})
    if _are_splits(request, splits, others):
        return Layout(splits, splits, others)
    return _as_one_split(root, names)


def _are_splits(request: Request, splits: list[SplitFolder], others: list[str]) -> bool:
    root, names = request.path, [*(each.name for each in splits), *others]
    labelled = [each for each in splits if len(each.classes) > 1]
    if _named_like_splits(names) or len(_shared([each.classes for each in labelled])) > 1:
        return True
    if not labelled:  # `train` beside `truck`
        return len(names) == 1 and bool(splits and splits[0].classes)
    first = labelled[0]
    rest = (image_folders(root / name) for name in names if name != first.name)
    if all(classes & first.classes for classes in rest):
        return True
    problem = f"{root / first.name} could be a split, or a class like the folders beside it."
    _refuse_unless_counted(request, problem, first.folder, len(names), len(first.classes))
    return False


def check_classes_are_not_copies(request: Request, paths: Mapping[str, set[str]]) -> None:
    """`paths` are those of the folders with images in each class, and "" for its own."""
    known = {
        (name, *path.split("/")) if path else (name,) for name in paths for path in paths[name]
    }
    for name, own in paths.items():
        nested = (tuple(path.split("/")) for path in own if path)
        copies = [
            "/".join(parts)
            for parts in nested
            if any(parts[at:] in known and parts[at] != name for at in range(len(parts)))
        ]
        if len(copies) > 1:
            folder = request.path / name
            problem = f"{folder} seems to hold a copy of other folders ({format_names(copies)})."
            inner = folder / os.path.commonpath(copies)
            _refuse_unless_counted(request, problem, inner, len(paths), len(copies))


def check_classes_are_not_annotations(request: Request, paths: Mapping[str, set[str]]) -> None:
    odd = [name for name in paths if _NOT_A_CLASS.fullmatch("".join(without_split(name)))]
    if odd and len(paths) <= _MAX_SPLITS and request.classes != len(paths):
        nested = [request.path / name for name in odd if len(paths[name]) > 1]
        raise UsageError(
            f"The folders in {request.path} ({format_names(paths)}) seem to be images and their "
            "masks or other files, not classes. Give --data a folder with one folder for each "
            f"class{f', such as {nested[0]}' if nested else ''}. "
            f"If these are the classes, pass --classes {len(paths)}."
        )


def check_classes_are_not_splits(request: Request, paths: Mapping[str, set[str]]) -> None:
    """For a set with no split that we know by name."""
    subfolders = {name: {path.partition("/")[0] for path in paths[name] if path} for name in paths}
    root, count = request.path, len(subfolders)
    for name, inner in subfolders.items():
        if _named_like_splits(inner):
            problem = f"{root / name} seems to hold splits ({format_names(inner)}), not one class."
            _refuse_unless_counted(request, problem, root / name, count, None)
    shared = _shared(subfolders.values())
    if count <= _MAX_SPLITS and len(shared) > 1:
        alike = [name for name, inner in subfolders.items() if inner & shared]
        problem = (
            f"In {root}, {format_names(alike)} hold folders of the same names "
            f"({format_names(shared)}), so they could be splits or classes."
        )
        _refuse_unless_counted(request, problem, root / alike[0], count, len(shared))


def check_several_classes(split: SplitFolder, classes: Collection[str], allow_one: bool) -> None:
    """One class gives a loss of 0 and an accuracy of 100%."""
    if _named_like_splits(classes):
        raise UsageError(
            f"{split.folder} holds splits ({format_names(classes)}), not classes. "
            f"Pass --data {split.folder}."
        )
    if len(classes) > 1 or allow_one:
        return
    inner, below = split.folder, classes
    for _ in range(_MAX_WRAPPERS):  # links may form a loop
        if len(below) == 1:
            inner /= min(below)
            below = image_folders(inner)
    advice = f"Pass --data {inner}." if len(below) > 1 else "Put each class in a folder of its own."
    raise UsageError(f"{split.folder} has only one class, {min(classes)}. {advice}")


def format_names(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (", ..." if len(names) > 5 else "")


def _refuse_unless_counted(
    request: Request, problem: str, inner: Path, outer_count: int, inner_count: int | None
) -> None:
    """`--classes` settles an ambiguity if it fits the outer folders alone."""
    if outer_count == inner_count:
        advice = "move each class's images directly into its folder"
    elif request.classes == outer_count:
        return
    else:
        advice = f"pass --classes {outer_count}"
    raise UsageError(
        f"{problem} Pass --data {inner} to read that folder alone. If the {outer_count} folders "
        f"in {request.path} are the classes, {advice}."
    )


def _named_like_splits(names: Collection[str]) -> bool:
    """As seg_train and seg_test are, but not bullet_train and test_tube."""
    by_other_words = defaultdict(set)
    for name in names:
        if split := split_of(name):
            by_other_words[tuple(without_split(name))].add(split)
    paired = sum(len(splits) for splits in by_other_words.values() if len(splits) > 1)
    return paired > 0 and (len(names) <= _MAX_SPLITS or 2 * paired > len(names))


def _shared(groups: Collection[set[str]]) -> set[str]:
    counts = Counter(name for group in groups for name in group)
    return {name for name, count in counts.items() if count > 1}


def _split_folder(path: Path) -> SplitFolder:
    split, folder = split_of(path.name) or UNLABELLED, path
    if (path / _ANNOTATIONS).is_file() and image_folders(path) == {"images"}:
        annotated = _read_annotations(path / _ANNOTATIONS)
        if not image_folders(path / "images"):  # or a script has sorted them into classes
            return SplitFolder(split, path.name, path / "images", set(annotated), annotated)
    classes = image_folders(path)
    for _ in range(2):  # Kaggle's archives unpack to seg_train/seg_train/CLASS
        only = min(classes) if len(classes) == 1 else ""
        if only.lower() in _WRAPPERS or split_of(only) == split:
            folder /= only
            classes = image_folders(folder)
    return SplitFolder(split, path.name, folder, set() if split == UNLABELLED else classes)


def _read_annotations(path: Path) -> dict[str, list[str]]:
    annotated: dict[str, list[str]] = {}
    for number, line in enumerate(path.read_text(errors="surrogateescape").splitlines(), 1):
        if len(words := line.split()) == 1:
            raise UsageError(f"Line {number} of {path} does not name an image and its class.")
        if words:
            annotated.setdefault(words[1], []).append(words[0])
    return annotated


def _as_one_split(root: Path, classes: set[str]) -> Layout:
    """Given one split's own folder, number the classes as its parent would."""
    named = root if split_of(root.name) else root.resolve()
    while named.name == named.parent.name != "":
        named = named.parent
    split = split_of(named.name)
    beside = _splits_beside(named) if split in SPLITS else []
    trains = any(each.split == "train" and each.classes & classes for each in beside)
    # Any folder may be called test or my_eval; it is held out only beside a training split.
    if split in SPLITS and (trains or split == "train" or named.name in ("val", "validation")):
        own = SplitFolder(split, named.name, root, classes)
        return Layout([own], [own, *beside], has_splits=bool(beside))
    own = SplitFolder("train", root.name, root, classes)
    return Layout([own], [own], has_splits=False)


def _splits_beside(named: Path) -> list[SplitFolder]:
    try:
        paths = sorted(named.parent.iterdir())
    except PermissionError:  # a shared folder may let us pass, but not list
        paths = [named.parent / split for split in SPLITS]
    return [
        _split_folder(path)
        for path in paths
        if split_of(path.name) not in (None, split_of(named.name))
        and without_split(path.name) == without_split(named.name)
        and path.is_dir()
    ]
