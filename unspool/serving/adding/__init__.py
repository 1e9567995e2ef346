"""`unspool add-model`: from an ONNX graph to Triton models that take files."""
