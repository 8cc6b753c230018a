"""The process that runs one benchmark, and the ranks that it forks."""
