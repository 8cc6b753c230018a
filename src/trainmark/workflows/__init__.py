"""Whatever takes one or more whole runs."""
