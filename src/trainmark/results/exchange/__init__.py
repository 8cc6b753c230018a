"""Results as files for other tools, and from them."""
