"""Other programs' logs, read into events."""

from trainmark.interop.logs.reader import LogReader

__all__ = ["LogReader"]
