"""Intervals, tests and change points over the figures of many runs."""
