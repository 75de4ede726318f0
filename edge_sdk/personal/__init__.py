"""Make the shared model this device's own, with ONNX Runtime and NumPy alone."""
