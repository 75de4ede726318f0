"""Sound and motion: their readers, their front ends in ONNX, and predictions on a stream."""
