"""The command line: it builds a Spec and shows a Result."""
