"""The PyTorch side of Unspool: networks, training, export and evaluation."""
