"""The parts of training that are written once for every framework."""
