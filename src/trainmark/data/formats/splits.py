"""Which split the name of a folder or a shard stands for."""

import re

HELD_OUT = ("val", "validation", "test")
SPLITS = ("train", *HELD_OUT)
UNLABELLED = "unlabelled"

_WORDS = {
    "train": "train|training|trn",
    "val": "val|valid|validate|eval|evaluation|dev|holdout|heldout",
    "validation": "validation",
    "test": "test|testing|tst",
    UNLABELLED: "pred|predict|predictions?|unlabell?ed",
}
_PATTERNS = {
    split: re.compile(rf"(?:{words})(?:set|data|dataset|images|imgs)?")
    for split, words in _WORDS.items()
}


def split_of(name: str) -> str | None:
    """`train` for Train, seg_train, train2017 or TrainingSet; None for trainer or train_test."""
    found = {split for word in _words(name) if (split := _split_of_word(word))}
    return found.pop() if len(found) == 1 else None


def without_split(name: str) -> list[str]:
    """The words that the splits of one data set share, such as `seg` in seg_train."""
    return [word for word in _words(name) if not _split_of_word(word)]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _split_of_word(word: str) -> str | None:
    return next((split for split, pattern in _PATTERNS.items() if pattern.fullmatch(word)), None)
