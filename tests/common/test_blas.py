import subprocess
import sys

FORKING_DURING_PRODUCTS = """
import os, threading, numpy as np
from unspool.common.blas import matmul
ones, stop = np.ones((300, 300), np.float32), threading.Event()
def multiply():
    while not stop.is_set():
        matmul(ones, ones)
thread = threading.Thread(target=multiply)
thread.start()
codes = []
for _ in range(30):
    matmul(ones, ones)
    if not (child := os.fork()):
        os._exit(int(matmul(ones, ones).sum(dtype=float) != 300**3))
    codes.append(os.waitpid(child, 0)[1])
stop.set()
assert not any(codes)
"""


def test_a_fork_while_another_thread_multiplies():
    # In a process of its own, because this deadlock holds the GIL.
    subprocess.run([sys.executable, "-c", FORKING_DURING_PRODUCTS], check=True, timeout=60)
