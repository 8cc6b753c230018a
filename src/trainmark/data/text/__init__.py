"""Text and token files as sequences for language models."""
