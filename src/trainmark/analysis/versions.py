"""PEP 440 ranges, on the release that a version belongs to."""

from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from trainmark.core.result import Result
from trainmark.results.selection import facts_named


def in_range(version: object, versions: SpecifierSet) -> bool:
    """2.4.0rc1, 2.4.0.dev1 and 2.4.0+cu121 all count as 2.4.0. What is no version is in none."""
    try:
        return Version(str(version)).base_version in versions
    except InvalidVersion:
        return False


def version_that_ran(result: Result, key: str | None = None) -> str | None:
    """The framework's, unless `key` names another fact. A log states it under its own name."""
    keys = [key] if key else ["framework_version", f"software.{result.spec.get('framework')}"]
    # Software first: `python` is an option as well.
    places = (place for each in keys for place in (f"software.{each}", each))
    return next((str(value) for place in places for value in facts_named(result, place)), None)


def first_overlap(ranges: Sequence[SpecifierSet]) -> tuple[int, int, str] | None:
    """Two ranges that share a version, and that version."""
    for version in dict.fromkeys(_edges(ranges)):
        holders = [index for index, each in enumerate(ranges) if version in each]
        if len(holders) > 1:
            return holders[0], holders[1], version
    return None


def _edges(ranges: Sequence[SpecifierSet]) -> Iterator[str]:
    """Ranges that overlap do so at one of their ends, or just above one."""
    ends = [Version(end.version.removesuffix(".*")).release for each in ranges for end in each]
    above = [(*end[:at], end[at] + 1) for end in ends for at in range(len(end))]
    just_above = [(*end, 0, 0, 0, 1) for end in ends]
    return (".".join(map(str, release)) for release in (*ends, *above, (0,), *just_above))
