"""The device's one loop: what it does next, how each step is done, and how an app reaches it."""
