"""The ranks that run one timing loop together."""

from typing import Any

from numpy.typing import NDArray

from trainmark.core.events import Event


class Communicator:
    """A single process. With several ranks, all must make the same calls in the same order."""

    rank = 0
    size = 1

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank."""
        return [value]

    def sum(self, value: float) -> float:
        return value

    def swap(self, outgoing: Any, parts: dict[int, slice]) -> Any:
        """Send each of those ranks its part of an array; the result holds theirs in its place."""
        return outgoing

    def send_to_controllers(self, event: Event) -> None:
        """Pass rank 0's event to any controller ranks, which report it as their own."""

    def share_arrays(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Rank 0's arrays."""
        return arrays


SINGLE_PROCESS = Communicator()
