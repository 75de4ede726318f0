"""The parts of the published methods that only torch can run."""
