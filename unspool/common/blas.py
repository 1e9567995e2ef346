"""Matrix products that a fork cannot deadlock.

NumPy's OpenBLAS stops its threads before every fork. If another thread is inside a large product just then, `fork`
never returns. So a fork waits for the products in progress here, and new ones wait for the fork.
"""

import os
import threading

import numpy as np


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._products = self._forks = 0

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._products += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._products -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._products)

    def open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_gate = _Gate()
os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`. Use it for floats on the host whenever an operand can have thousands of elements."""
    with _gate:
        return left @ right
