"""Showing Results and progress to people."""
