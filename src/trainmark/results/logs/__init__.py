"""Other programs' logs, read into events."""

from trainmark.results.logs.reader import LogReader

__all__ = ["LogReader"]
