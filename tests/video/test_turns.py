import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from unspool.video.turns import in_turn, leave_turn


def test_all_callers_share_one_thread():
    def call(_):
        return threading.current_thread(), in_turn(threading.current_thread)

    with ThreadPoolExecutor(4) as pool:
        callers, workers = map(set, zip(*pool.map(call, range(20)), strict=True))
    assert len(workers) == 1
    assert not callers & workers


def test_slow_work_starts_again_on_the_callers_thread():
    started, finished = [], []

    def work():
        started.append(threading.current_thread())
        leave_turn()
        finished.append(threading.current_thread())

    in_turn(work)
    assert started == [in_turn(threading.current_thread), threading.current_thread()]
    assert finished == [threading.current_thread()]


def test_an_error_reaches_its_caller_only():
    with pytest.raises(ZeroDivisionError):
        in_turn(lambda: 1 / 0)
    assert in_turn(lambda: 3) == 3
