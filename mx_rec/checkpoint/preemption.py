"""The SIGTERM handler that lets a job save at a step that all ranks agree on before it exits.

A rank that has received the signal proposes its next step. The others cannot finish that step without a message from
that rank, so they learn of the proposal in time, and steps have no extra cost until there is one.
"""

import functools
import math
import os
import signal
import threading
from typing import Callable

from mx_rec.common.log import logger
from mx_rec.distributed.communicator import Communicator

TERMINATED_EXIT_STATUS = 128 + signal.SIGTERM  # as a shell reports it
_fork_state = threading.local()


class PreemptionHandler:
    """A signal handler that defers SIGTERM to the end of a step.

    Args:
        communicator: connects the ranks.
        is_training: returns whether steps may still follow. If not, the signal ends the process at once.
    """

    def __init__(self, communicator: Communicator, is_training: Callable[[], bool]) -> None:
        self._communicator = communicator
        self._is_signalled = False
        self._last_step = math.inf
        self.is_training = is_training

    def __call__(self, *_: object) -> None:
        self._is_signalled = True
        if not self.is_training():  # another thread has ended the training, and could not restore the default handler
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def install(self) -> None:
        _register_fork_handlers()
        signal.signal(signal.SIGTERM, self)

    def save_and_exit_if_due(self, read_step: Callable[[], int], save_step: Callable[[int], None]) -> None:
        """Calls `save_step(step)` and exits if the step that has just ended is the last. Call it after every step."""
        last_step = min(self._last_step, self._communicator.proposed_last_step)
        if not self._is_signalled and last_step == math.inf:
            return
        step = read_step()
        is_single_rank = self._communicator.size == 1  # which needs no extra step for an agreement
        if is_single_rank or step >= last_step:
            save_step(step)
            logger.warning("the job was told to terminate; it has saved step %d, and exits", step)
            raise SystemExit(TERMINATED_EXIT_STATUS)
        if last_step == math.inf:
            self._last_step = step + 1
            self._communicator.propose_last_step(step + 1)

    def exit_if_signalled(self) -> None:
        if self._is_signalled:
            raise SystemExit(TERMINATED_EXIT_STATUS)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _has_idle_handler() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return isinstance(handler, PreemptionHandler) and not handler.is_training()


def can_install_handler() -> bool:
    """Returns False if the program or a running training handles SIGTERM already, or this is not the main thread."""
    return (signal.getsignal(signal.SIGTERM) is signal.SIG_DFL or _has_idle_handler()) and _is_main_thread()


def remove_idle_handler() -> None:
    """Restores the default action after training, because Python runs no handler while it waits in native code."""
    if _has_idle_handler() and _is_main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _block_signal() -> None:
    _fork_state.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_signal() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.signal_mask)


def _reset_signal_in_child() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), PreemptionHandler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock_signal()


@functools.lru_cache(maxsize=None)
def _register_fork_handlers() -> None:
    # A process pool ends its workers with SIGTERM and waits for them. With a handler in Python, a worker would miss a
    # signal that arrived as it started, or just before it waited for a lock.
    os.register_at_fork(before=_block_signal, after_in_parent=_unblock_signal, after_in_child=_reset_signal_in_child)
