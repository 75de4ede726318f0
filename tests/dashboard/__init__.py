"""A package, so that its tests can share one start of each browser."""
