"""Tensors nested in dicts, lists, tuples and output classes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]  # the keys, indices and attributes that lead to a value


def children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {name: getattr(tree, name) for name in ("loss", "logits") if hasattr(tree, name)}


def tensors(tree: Any, path: Path = ()) -> dict[Path, Tensor]:
    if isinstance(tree, Tensor):
        return {path: tree}
    found: dict[Path, Tensor] = {}
    for key, child in children(tree).items():
        found |= tensors(child, (*path, key))
    return found


def at(tree: Any, path: Path) -> Any:
    for key in path:
        is_attribute = isinstance(key, str) and not isinstance(tree, Mapping)
        tree = getattr(tree, key) if is_attribute else tree[key]
    return tree


def replaced(tree: Any, changes: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy with other values at some paths. Only dicts, lists and tuples are entered."""
    if path in changes:
        return changes[path]
    if not isinstance(tree, Mapping | tuple | list):
        return tree
    items = {key: replaced(child, changes, (*path, key)) for key, child in children(tree).items()}
    if isinstance(tree, Mapping):
        return items
    return type(tree)(**items) if hasattr(tree, "_fields") else type(tree)(items.values())


def mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return replaced(tree, {path: function(each) for path, each in tensors(tree).items()})


def path_name(path: Path, root: str = "") -> str:
    """As in `images[0]` or `targets[0].boxes`. `root` names a path that starts with no name."""
    text = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
    return text[1:] if text.startswith(".") else root + text


def shapes_text(found: Mapping[Path, Tensor], root: str = "", most: int = 6) -> str:
    texts = [f"{path_name(path, root)} {list(each.shape)}" for path, each in found.items()]
    return ", ".join(texts[:most]) + (", …" if len(texts) > most else "")
