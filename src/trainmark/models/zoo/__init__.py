"""The built-in layer graphs, one file per family."""
