"""Seeding the global generators, which users' samplers and transforms draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also reseed the GPUs


@contextmanager
def restored_afterwards() -> Iterator[None]:
    """The user's own random numbers go on as if nothing had been drawn."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)
