"""A log's bytes in, events out."""

from trainmark.core.events import Event


class LogReader:
    def __init__(self, pattern: str | None = None) -> None:
        self._pattern = pattern

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes, cut anywhere."""

    def finish(self) -> list[Event]:
        """The events of the log, or none if nothing was recognised."""
        return []
