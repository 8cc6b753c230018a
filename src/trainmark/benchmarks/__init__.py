"""What a worker runs: each benchmark gives the timing loop a step, a wait and a check."""
