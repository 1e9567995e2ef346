"""Refusing requests under overload.

Triton's own `max_queue_size` is not used. With it, nothing wakes the batcher when a model falls idle, so requests that
wait are started only every half second. Instead each public model reads the length of its queue from Triton's metrics.
"""

import math
import os
import re
import time
from collections.abc import Sequence

from unspool.serving.local_http import ask_server

METRICS_VARIABLE = "UNSPOOL_METRICS_ADDRESS"  # `unspool serve` sets it for the models
PENDING = re.compile(r'^nv_inference_pending_request_count\{model="([^"]+)".*\} (\d+)$', re.MULTILINE)
FRESH_SECONDS = 0.05


class Backlog:
    """The requests that wait for a model, or for the steps of an ensemble that follow it."""

    def __init__(self, limit: int, model: str, later_steps: Sequence[str]) -> None:
        self.limit, self.model, self.later_steps = limit, model, later_steps
        self.own = self.later = 0
        self.read_at = -math.inf

    def excess(self, arrived: int) -> int:
        """How many to refuse of the requests that have just left the queue."""
        self.own = max(0, self.own - arrived)
        if time.monotonic() - self.read_at > FRESH_SECONDS and (address := os.environ.get(METRICS_VARIABLE)):
            pending = dict(PENDING.findall(ask_server(address, "/metrics") or ""))
            self.own = int(pending.get(self.model, 0))
            self.later = sum(int(pending.get(step, 0)) for step in self.later_steps)
            self.read_at = time.monotonic()
        return min(arrived, max(0, arrived - 1 + self.own + self.later - self.limit))
