"""A matrix of runs from one file."""
