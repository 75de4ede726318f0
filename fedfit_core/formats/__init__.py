"""Tensors as bytes: on the wire, in SQL and in files."""
