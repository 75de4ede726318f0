"""One call of `train` or `start`, from its first request to its last."""
