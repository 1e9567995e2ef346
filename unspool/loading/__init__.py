"""Datasets for training. The public names are in `unspool.dali` and `unspool.torch`."""
