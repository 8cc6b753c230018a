"""Assigning whole variables to servers or devices."""

from collections.abc import Mapping


def balance(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Largest first, each to the group that holds least so far."""
    groups: list[list[str]] = [[] for _ in range(count)]
    loads = [0] * count
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        lightest = loads.index(min(loads))
        groups[lightest].append(name)
        loads[lightest] += sizes[name]
    return groups
