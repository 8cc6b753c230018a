"""NVIDIA GPUs: finding them, and setting their clocks."""
