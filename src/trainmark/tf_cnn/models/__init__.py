"""The original's `models` package: built-in models by its names, and a base for your own."""
