"""From events to a Result, and which Results are comparable."""
