"""Starting an agent, and hearing its events."""
