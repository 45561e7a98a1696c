"""Runs the ranks of a job in one thread, on a fake MPI and a fake clock, in an order that a seed decides.

The real progress loop calls the fake MPI by address. A rank's program is a generator. It yields a Future to wait for an
operation, or a number of seconds to sleep.
"""

import collections
import concurrent.futures
import ctypes
import itertools
import random
import types
from unittest import mock

import numpy as np

from mx_rec.distributed.collective_kernel import CallFunctions, _PythonCall
from mx_rec.distributed.collectives import Channel
from mx_rec.distributed.kernels.interop import BufferFunctions, get_ctypes_address, make_function_type
from mx_rec.distributed.launcher import ProcessGroup
from mx_rec.distributed.mpi import communicator, peers, scheduler, watchdog
from mx_rec.distributed.mpi.library import MpiHandles

MAX_TICK_COUNT = 20_000
ANY_SOURCE = -1


class Heap:
    """Tracks the buffers of native code, and fills new and freed ones with garbage."""

    def __init__(self):
        self.buffers = {}
        self.invalid_release_count = 0
        self._callbacks = [make_function_type(1)(self._acquire), make_function_type(3)(self._release)]
        self.functions = BufferFunctions(*map(get_ctypes_address, self._callbacks))

    def _acquire(self, byte_count):
        buffer = np.full(byte_count, 0x5A, np.uint8)
        self.buffers[buffer.ctypes.data] = buffer
        return buffer.ctypes.data

    def _release(self, address, *_):
        if address in self.buffers:
            self.buffers.pop(address)[:] = 0xA5
        else:
            self.invalid_release_count += 1
        return 0


class Transfer:
    def __init__(self, address, byte_count):
        self.address = address
        self.byte_count = byte_count
        self.copy = None  # of the data of an eager send, which completes before it is matched
        self.is_complete = False


class Network:
    """Guarantees only what MPI does: messages with the same source, destination and tag match in order."""

    def __init__(self, generator, size):
        self.random = generator
        self.sends = collections.defaultdict(collections.deque)  # by (source, destination, tag)
        self.receives = collections.defaultdict(collections.deque)
        self.matched_pairs = []
        self._size = size
        self._transfers = {}  # by handle, until a test finds them complete
        self._handles = itertools.count(1)
        self._callbacks = [
            make_function_type(7)(self._post_send),
            make_function_type(7)(self._post_receive),
            make_function_type(3)(self._test_transfer),
        ]

    def get_handles(self, rank):
        """Returns the MPI of one rank. Its communicator handle is the rank."""
        return MpiHandles(*map(get_ctypes_address, self._callbacks), rank, 0, ANY_SOURCE)

    def _add_transfer(self, queue, address, byte_count, handle_address):
        handle = next(self._handles)
        ctypes.c_int64.from_address(handle_address).value = handle
        self._transfers[handle] = Transfer(address, byte_count)
        queue.append(self._transfers[handle])
        return self._transfers[handle]

    def _post_send(self, address, byte_count, _, destination, tag, source, handle_address):
        send = self._add_transfer(self.sends[source, destination, tag], address, byte_count, handle_address)
        if self.random.random() < 0.5:
            send.copy = ctypes.string_at(address, byte_count)
            send.is_complete = True
        return 0

    def _post_receive(self, address, byte_count, _, source, tag, destination, handle_address):
        self._add_transfer(self.receives[source, destination, tag], address, byte_count, handle_address)
        return 0

    def _test_transfer(self, handle_address, flag_address, _):
        handle = ctypes.c_int64.from_address(handle_address).value
        if handle not in self._transfers:
            return 1
        if self._transfers[handle].is_complete:
            ctypes.c_int32.from_address(flag_address).value = 1
            del self._transfers[handle]
        return 0

    def count_open_transfers(self):
        """Returns the number of incomplete transfers, without the receives that wait for any sender's next header."""
        receives = [queue for (source, _, _), queue in self.receives.items() if source != ANY_SOURCE]
        return sum(map(len, [*self.sends.values(), *receives, self.matched_pairs]))

    def count_untested_transfers(self):
        return len(self._transfers)

    def deliver_random_subset(self):
        for (source, destination, tag), receives in self.receives.items():
            sources = range(self._size) if source == ANY_SOURCE else [source]
            queues = [self.sends[rank, destination, tag] for rank in sources if self.sends[rank, destination, tag]]
            if receives and queues and self.random.random() < 0.7:
                self.matched_pairs.append((self.random.choice(queues).popleft(), receives.popleft()))
        pairs = self.matched_pairs
        self.matched_pairs = []
        for send, receive in pairs:
            if self.random.random() < 0.3:
                self.matched_pairs.append((send, receive))
                continue
            assert receive.byte_count == send.byte_count, "a receive matched a send of another size"
            ctypes.memmove(receive.address, send.address if send.copy is None else send.copy, send.byte_count)
            send.is_complete = True
            receive.is_complete = True


class SimulatedCommunicator(communicator.MpiCommunicator):
    """A communicator without a thread. Its blocking methods return at once, and leave their Future in `future`."""

    def __init__(self, world, timeout, buffer_functions):
        super().__init__(world, timeout, buffer_functions=buffer_functions)
        self.future = None
        self.is_stopped = False
        self.abort_reason = None
        self._wake_time = 0.0
        self._calls = {}  # by the address of the frame: the call, its Future, and its error
        self._finish_callback = make_function_type(1)(self._finish_call)
        self.call_functions = CallFunctions(get_ctypes_address(self._finish_callback), self._set_call_error)

    def submit_collective(self, channel, collective, step=None):
        future = concurrent.futures.Future()
        channel = Channel(channel) if isinstance(channel, str) else channel
        self.start_collective(channel, collective, future.set_result, step)
        return future

    def call_kernel(self, kernel_binding, inputs, outputs, step=0):
        """Starts a bound collective as an op does. A program delegates to it, and gets the outputs."""
        call = _PythonCall(inputs, outputs, step)
        call._frame["context"] = kernel_binding.context_address
        future = concurrent.futures.Future()
        self._calls[call.address] = [call, future, None]
        assert make_function_type(1)(kernel_binding.function_address)(call.address) == 0
        yield future
        return call.outputs

    def _set_call_error(self, frame, error):
        self._calls[frame][2] = error

    def _finish_call(self, frame):
        _, future, error = self._calls.pop(frame)
        future.set_result(error)
        return 0

    def submit_end_of_data(self, iterator):
        self.wait_at_end_of_data(iterator)
        return self.future

    def _run_command(self, command):
        self.future = concurrent.futures.Future()
        on_done = self.future.set_result
        self._engine.queue_command(lambda: command(on_done))

    def abort_job(self, reason):
        self.abort_reason = reason

    @property
    def has_exited(self):
        return self._is_draining and self._is_drained() and self._engine.is_idle

    def poll_if_awake(self, now):
        """Sleeps as long as the real progress thread does when it has no work."""
        is_busy = not self._engine.is_idle or self._scheduler.is_waiting or self._is_draining
        has_work = is_busy or self._engine.has_open_transfers or self.plan_cache._struct.unprepared[0]
        if self.is_stopped or self.has_exited or (now < self._wake_time and not has_work):
            return
        self._poll_once(0)
        self._wake_time = now + self._get_check_interval()


class SimulatedJob:
    def __init__(self, monkeypatch, size, seed=0, timeout=600, tick_seconds=0.002):
        self.now = 0.0
        self.random = random.Random(seed)
        self.network = Network(self.random, size)
        self.heap = Heap()
        self._tick_seconds = tick_seconds
        for module in (communicator, peers, scheduler, watchdog):
            monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        for name in ("atexit", "register_finalize_callback", "threading"):
            monkeypatch.setattr(communicator, name, mock.Mock())
        crash_reporter = types.SimpleNamespace(format_step=lambda: "at step 5", step_record_address=0)
        monkeypatch.setattr(communicator, "CrashReporter", lambda rank: crash_reporter)
        monkeypatch.setattr(communicator, "MpiLibrary", lambda handles: types.SimpleNamespace(handles=handles))
        worlds = [ProcessGroup(rank, size, self.network.get_handles(rank)) for rank in range(size)]
        self.ranks = [SimulatedCommunicator(world, timeout, self.heap.functions) for world in worlds]

    def run_tick(self):
        self.now += self._tick_seconds
        self.network.deliver_random_subset()
        for rank in self.random.choices(self.ranks, k=len(self.ranks)):
            rank.poll_if_awake(self.now)

    def run_until(self, condition):
        for _ in range(MAX_TICK_COUNT):
            if condition():
                return
            self.run_tick()
        raise AssertionError(f"the job hangs: no result after {MAX_TICK_COUNT} ticks")

    def run_for(self, seconds):
        deadline = self.now + seconds
        self.run_until(lambda: self.now >= deadline)

    def run_programs(self, program):
        """Runs `program(communicator)` on every rank, and returns each rank's result or exception."""
        results = {}
        programs = {rank.rank: program(rank) for rank in self.ranks}
        conditions = dict.fromkeys(programs, 0.0)  # a Future or a wake time

        def resume_programs():
            for rank in sorted(programs.keys() - results.keys()):
                condition = conditions[rank]
                is_sleeping = isinstance(condition, float)
                is_ready = self.now >= condition if is_sleeping else condition.done()
                if not is_ready:
                    continue
                error = None if is_sleeping else condition.result()
                try:
                    condition = programs[rank].throw(error) if error else next(programs[rank])
                    conditions[rank] = self.now + condition if isinstance(condition, (int, float)) else condition
                except StopIteration as stop:
                    results[rank] = stop.value
                except (EOFError, MemoryError, RuntimeError, TimeoutError, ValueError) as uncaught:
                    results[rank] = uncaught
            return len(results) == len(programs)

        self.run_until(resume_programs)
        return [results[rank] for rank in programs]

    def check_clean_exit(self):
        """Exits on all ranks, and checks that no message is left for a later communicator to receive, and no buffer."""
        for rank in self.ranks:
            rank.close()
            rank.propose_last_step(1)
            rank._engine.queue_command(rank._start_draining)
        self.run_until(lambda: all(rank.has_exited for rank in self.ranks))
        for rank in self.ranks:
            rank._stop_engine()
        assert self.network.count_open_transfers() == 0
        assert self.network.count_untested_transfers() == 0
        assert not self.heap.buffers and not self.heap.invalid_release_count
        assert not any(rank.abort_reason for rank in self.ranks)
