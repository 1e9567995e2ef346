"""A model's counters on the Prometheus port. Triton's own take a request that a Python model refused for a success."""

import contextlib
import ctypes
from collections import Counter
from typing import Any

import triton_python_backend_utils as triton

from unspool.serving.models.failures import STATUSES


class Metrics:
    """Each update is a round trip to Triton, so `counts` gathers those of a batch until `publish`."""

    def __init__(self, model: str) -> None:
        self.counts: Counter[str] = Counter()  # by the code of a failure, or "bytes" or "pixels"
        self.counters: dict[str, Any] = {}
        with contextlib.suppress(triton.TritonModelException):  # Metrics are switched off.
            failed = family("unspool_failed_requests_total", "Requests that were refused or failed")
            self.counters = {code: kept(failed.Metric(labels={"model": model, "cause": code})) for code in STATUSES}
            for unit, meaning in (("bytes", "Bytes of the files decoded"), ("pixels", "Pixels decoded")):
                decoded = family(f"unspool_decoded_{unit}_total", meaning)
                self.counters[unit] = kept(decoded.Metric(labels={"model": model}))

    def publish(self) -> None:
        counts, self.counts = self.counts, Counter()
        for key in counts.keys() & self.counters.keys():
            self.counters[key].increment(counts[key])


def family(name: str, description: str) -> Any:
    return kept(triton.MetricFamily(name=name, description=description, kind=triton.MetricFamily.COUNTER))


def kept(metric: Any) -> Any:
    """Its destructor would delete the counter, which the model's other instances and its next version still use."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(metric))
    return metric
