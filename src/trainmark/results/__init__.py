"""From events to a Result, and the store that keeps both."""
