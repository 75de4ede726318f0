"""The local model: the device's samples and the file in use. None of it needs a coordinator."""
