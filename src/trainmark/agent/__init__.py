"""The agent, which supervises a worker or a watched program on the measured host."""
