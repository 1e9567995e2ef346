"""Running a function in a forked child."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback

import pytest


def in_child(work, seconds=60):
    """Return what `work()` returns in a forked child, or raise what it raises. A hang or a crash fails the test."""

    def run():
        faulthandler.enable(sys.__stderr__)
        try:
            theirs.send((work(), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            theirs.send((None, error))

    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            os.kill(child.pid, signal.SIGABRT)
            child.join(5)
            pytest.fail("the child hangs; its stack is in the captured stderr")
        result, error = ours.recv()
        child.join(seconds)
        assert child.exitcode == 0, "the child does not exit cleanly"
    finally:
        child.kill()
        child.join()
    if error:
        raise error
    return result
