"""Choose the sizes that a device trains and serves, from what it measures."""
