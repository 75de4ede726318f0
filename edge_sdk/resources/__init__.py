"""What this device has, and whether now is a good time to use it."""
