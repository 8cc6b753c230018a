"""What an image's name suggests. Only the running process knows."""

import re
from typing import NamedTuple

from trainmark.core.result import Software

_FRAMEWORKS = {"mxnet": "mxnet", "pytorch": "torch", "tensorflow": "tensorflow", "jax": "jax"}


class Hint(NamedTuple):
    framework: str | None
    version: str | None


def tag_hint(image: str) -> Hint:
    """The version must start the tag, or ubuntu22.04 and cuda12.1 would pass for one."""
    name = image.partition("@")[0].lower()
    repository, _, tag = name.rpartition("/")[2].partition(":")
    places = (repository, name)
    framework = next((f for at in places for word, f in _FRAMEWORKS.items() if word in at), None)
    version = re.match(r"v?(\d+\.\d+(?:\.\d+)?)", tag)
    is_dated = name.startswith("nvcr.io/")  # NVIDIA's tags give a year and a month
    return Hint(framework, version[1] if framework and version and not is_dated else None)


def tag_mismatch(image: str, software: Software) -> str | None:
    """A note, if the tag promises another version than the one that ran."""
    hint, version = tag_hint(image), software.framework_version
    if not (hint.version and version) or hint.framework != software.framework:
        return None
    if re.match(rf"{re.escape(hint.version)}(?!\d)", version):
        return None
    return f"The image's tag suggests {hint.framework} {hint.version}, but {version} was found."
