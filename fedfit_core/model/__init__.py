"""A model as data: its operations, its tensors, and smaller sizes of it."""
