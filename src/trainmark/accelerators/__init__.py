"""NVIDIA GPUs: finding them, their datasheets, and setting their clocks."""
