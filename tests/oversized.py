"""A program that makes each oversized call with little memory to spare, and prints the refusals as JSON."""

import json
import resource

import psutil

from benchmarks.oversized import oversized_calls, refusal

SPARE_BYTES = 2**27

if __name__ == "__main__":
    calls = oversized_calls("cpu")
    cap = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    print(json.dumps({name: refusal(call) for name, call in calls.items()}))
