"""Facts about the machine and the software on it."""
