"""Training on the stock ONNX Runtime: a step's forward and backward passes are one plain graph."""
