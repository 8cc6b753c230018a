"""Two runs or setups, the hosts of a fleet, and frameworks side by side."""
