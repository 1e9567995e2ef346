"""Running the model repository on Triton Inference Server."""
