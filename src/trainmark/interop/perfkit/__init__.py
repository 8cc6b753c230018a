"""PerfKit Benchmarker's files, written and read."""
