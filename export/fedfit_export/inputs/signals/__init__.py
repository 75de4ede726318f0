"""Sound and motion: their readers, their front ends in ONNX, and their random changes."""
