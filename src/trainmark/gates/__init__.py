"""Gates: from Results to verdicts."""
