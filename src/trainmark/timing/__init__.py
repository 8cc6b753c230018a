"""The one timing loop, and the meter that reads its blocks."""
