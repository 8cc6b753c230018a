"""The entry points that run on the measured host: the agent and its worker."""
