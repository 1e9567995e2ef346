import gc
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.forking import in_child
from unspool import SetupError
from unspool.common.forks import HomeProcess, ProcessLocal, per_process


def test_a_child_and_a_copy_make_their_own_value():
    local = ProcessLocal(os.getpid)
    assert (local.peek(), local.get(), local.peek()) == (None, os.getpid(), os.getpid())
    assert in_child(lambda: (local.peek(), local.get() == os.getpid())) == (None, True)
    assert pickle.loads(pickle.dumps(local)).peek() is None


def test_a_child_never_frees_its_parents_value():
    local = ProcessLocal(threading.Event)
    inherited = weakref.ref(local.get())
    assert in_child(lambda: local.get() is not inherited() is not None)


def test_a_fork_while_another_thread_is_making_the_value():
    parent, started, finish = os.getpid(), threading.Event(), threading.Event()

    @per_process
    def slow(key):
        if os.getpid() == parent:
            started.set()
            finish.wait()
        return key

    with ThreadPoolExecutor() as pool:
        pool.submit(slow, 1)
        started.wait()
        try:
            assert in_child(lambda: slow(1)) == 1
        finally:
            finish.set()


def test_threads_that_ask_together_share_one_value():
    make = per_process(lambda key: time.sleep(0.05) or object())
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(make, "aabb"))) == 2


def test_an_object_can_refuse_to_work_in_a_child():
    home = HomeProcess()
    home.check("This reader")
    with pytest.raises(SetupError, match="This reader belongs to the process that this one was forked from"):
        in_child(lambda: home.check("This reader"))
    assert in_child(lambda: HomeProcess().is_current)


def test_a_child_never_destroys_its_parents_garbage():
    destroyed = []

    class Pool:
        def __del__(self):
            destroyed.append(os.getpid())

    gc.collect()
    pool = Pool()
    pool.cycle = pool
    gc.collect()  # Now it is old, so only a full collection finds it.
    del pool
    assert in_child(lambda: (gc.collect(), destroyed)[1]) == []
    gc.collect()
    assert destroyed == [os.getpid()]
