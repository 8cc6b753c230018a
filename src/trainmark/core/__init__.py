"""Specs, events, Results and errors: the standard library alone."""
