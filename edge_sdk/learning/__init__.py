"""Training as plain data and NumPy, which no engine owns."""
