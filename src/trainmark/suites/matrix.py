"""The combinations that a run's `matrix`, `zip` and `exclude` stand for."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from trainmark.core.yaml_document import Value

Row = dict[str, Value]
SHAPING = ("matrix", "zip", "exclude")


class Matrix:
    def __init__(self, run: Row, known: Collection[str]) -> None:
        groups = [each.mapping(known) for each in run["zip"].items()] if "zip" in run else []
        if "matrix" in run:
            for key, axis in run["matrix"].mapping([*known, *SHAPING]).items():
                if key in SHAPING:
                    raise axis.error(f"`{key}:` belongs beside `matrix:`, not inside it.")
                groups.append({key: axis})
        self.keys: Row = {}
        for key, axis in (pair for group in groups for pair in group.items()):
            if earlier := self.keys.get(key) or run.get(key):
                raise axis.error(f"{key} is also given on line {earlier.line}.")
            self.keys[key] = axis
        self._axes = [_in_lockstep(group) for group in groups if group]
        self._exclusions = run["exclude"].items() if "exclude" in run else []
        self.size = math.prod(map(len, self._axes))

    def rows(self, read: Callable[[str, Value], Any]) -> Iterator[Row]:
        """The last axis varies fastest. `read` gives what a value means, to compare it."""
        unwanted = [
            {key: read(key, value) for key, value in each.mapping(self.keys).items()}
            for each in self._exclusions
        ]
        unused = set(range(len(unwanted)))
        for parts in itertools.product(*self._axes):
            row = {key: value for part in parts for key, value in part.items()}
            hits = {
                index
                for index, pairs in enumerate(unwanted)
                if pairs and all(read(key, row[key]) == value for key, value in pairs.items())
            }
            unused -= hits
            if not hits:
                yield row
        if unused:
            raise self._exclusions[min(unused)].error("This exclusion matches no combination.")


def _in_lockstep(group: Row) -> list[Row]:
    first, *_ = group
    length = len(group[first].items())
    for key, axis in group.items():
        if not axis.items():
            raise axis.error(f"The axis {key} has no values.")
        if len(axis.items()) != length:
            raise axis.error(f"{key} has {len(axis.items())} values, but {first} has {length}.")
    return [{key: axis.items()[index] for key, axis in group.items()} for index in range(length)]
