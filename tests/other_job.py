"""A second process that holds a lock or a temporary directory, as another job would."""

import contextlib
import multiprocessing
import os
import signal
import time


@contextlib.contextmanager
def run_other_job(enter_context):
    """Yields a process that stays within `enter_context()` until it is killed on exit."""
    context = multiprocessing.get_context("fork")
    has_started = context.Event()

    def hold_context():
        with enter_context():
            has_started.set()
            time.sleep(600)

    process = context.Process(target=hold_context)
    process.start()
    try:
        assert has_started.wait(60)
        yield process
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
