"""The message protocol, the dense collectives, the end of data and the watchdog, on a fake MPI."""

import contextlib
import functools
import itertools
import threading
import types

import numpy as np
import pytest
from fake_mpi import SimulatedJob

from mx_rec.distributed import dense
from mx_rec.distributed.collectives import AllToAll, Channel, EndOfData, IteratorState
from mx_rec.distributed.end_of_data import agree_on_batch_count
from mx_rec.distributed.mpi import engine
from mx_rec.native.call_frame import call_kernel

SEEDS = range(5)
TIMEOUT = 60
NUMPY_REDUCTIONS = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
NO_VALUES = np.empty(0, np.int64)


@pytest.fixture
def make_job(monkeypatch):
    """Returns a factory of jobs whose limits are tiny, so that small arrays take the code paths of large ones."""
    monkeypatch.setattr(engine, "_MAX_CHUNK_BYTES", 40)
    monkeypatch.setattr(dense, "_MIN_SCATTER_BYTES", 32)
    return functools.partial(SimulatedJob, monkeypatch)


@pytest.fixture
def make_job_with_timeout(make_job):
    return functools.partial(make_job, timeout=TIMEOUT, tick_seconds=0.03)


def exchange_parts(parts, outputs):
    outputs.append((yield AllToAll(parts)).values.tolist())


def gather_values(communicator, channel, values, step=None):
    outputs = []
    yield communicator.submit_collective(
        channel, exchange_parts([np.array(values, np.int64)] * communicator.size, outputs), step
    )
    return outputs[0]


def reduce_values(communicator, values, reduction="sum"):
    kernel = communicator.create_all_reduce_kernel(values.dtype, reduction)
    binding = communicator.bind_kernel(Channel("sum"), kernel, communicator.call_functions)
    return (yield from communicator.call_kernel(binding, [values], [values.dtype]))[0]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", [2, 4])
def test_collectives_started_in_different_orders_match_by_name(make_job, size, seed):
    job = make_job(size, seed)

    def make_part(channel, repetition, source, destination):
        length = (channel * 5 + repetition + source * 3 + destination) % 13
        return np.arange(length) + 1000 * channel + 100 * source + 10 * destination

    def run_rank(communicator):
        outputs = {channel: [] for channel in range(8)}
        futures = []
        for repetition in range(2):
            for channel in job.random.sample(range(8), 8):
                parts = [make_part(channel, repetition, communicator.rank, rank) for rank in range(size)]
                futures.append(communicator.submit_collective(str(channel), exchange_parts(parts, outputs[channel])))
                yield job.random.random() / 100
        yield from futures
        return outputs

    for rank, outputs in enumerate(job.run_programs(run_rank)):
        for channel, repetition in itertools.product(range(8), range(2)):
            expected = np.concatenate([make_part(channel, repetition, source, rank) for source in range(size)])
            assert outputs[channel][repetition] == expected.tolist()
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
def test_part_unmatched_while_many_others_complete_keeps_its_values(make_job, seed):
    def run_rank(communicator):
        outputs = []
        collective = exchange_parts([np.full(4, -1)] * 2, outputs)
        future = communicator.submit_collective("late", collective) if communicator.rank == 0 else None
        for step in range(10):
            assert (yield from gather_values(communicator, "step", [step] * 4)) == [step] * 8
        yield future or communicator.submit_collective("late", collective)
        return outputs

    job = make_job(2, seed)
    assert job.run_programs(run_rank) == [[[-1] * 8]] * 2
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
def test_parts_taken_in_reverse_order_deliver_matching_arrays(make_job, seed):
    def run_rank(communicator):
        outputs = [[] for _ in range(6)]
        collectives = [exchange_parts([np.full(8, index)] * 2, outputs[index]) for index in range(6)]
        if communicator.rank == 0:
            yield from [communicator.submit_collective(str(index), collectives[index]) for index in range(6)]
        else:
            for index in reversed(range(6)):
                yield communicator.submit_collective(str(index), collectives[index])
        return outputs

    job = make_job(2, seed)
    assert job.run_programs(run_rank) == [[[[index] * 16] for index in range(6)]] * 2
    job.check_clean_exit()


def test_collective_with_failed_allocation_leaves_no_open_transfer(make_job):
    def raise_memory_error(*_):
        raise MemoryError("no buffer")

    job = make_job(2)
    job.ranks[1]._requests._allocate = raise_memory_error
    futures = [rank.submit_collective("sum", exchange_parts([np.arange(9)] * 2, [])) for rank in job.ranks]
    job.run_until(futures[1].done)
    assert isinstance(futures[1].result(), MemoryError)
    job.check_clean_exit()


def test_proposed_last_step_arrives_before_next_collective_completes(make_job):
    def run_rank(communicator):
        if communicator.rank == 2:
            communicator.propose_last_step(7)
        yield from gather_values(communicator, "step", [1])
        return communicator.proposed_last_step

    assert make_job(3).run_programs(run_rank)[:2] == [7, 7]


@pytest.mark.parametrize("reduction", list(NUMPY_REDUCTIONS))
@pytest.mark.parametrize(("size", "length"), [(2, 11), (3, 0), (3, 2), (4, 11)])
def test_allreduce_gives_all_ranks_the_result_in_rank_order(make_job, size, length, reduction):
    values = np.random.RandomState(0).randn(size, length).astype(np.float32)
    expected = functools.reduce(NUMPY_REDUCTIONS[reduction], values) / (size if reduction == "mean" else 1)
    results = make_job(size).run_programs(
        lambda communicator: reduce_values(communicator, values[communicator.rank], reduction)
    )
    np.testing.assert_array_equal(results, [expected] * size)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
@pytest.mark.parametrize("reduction", ["sum", "max", "min", "prod"])
def test_allreduce_of_other_types_matches_numpy(make_job, reduction, dtype):
    values = (np.random.RandomState(0).randn(3, 5) * 1e6).astype(dtype)
    if dtype == np.float64:
        values[[0, 2], [0, 1]] = np.nan
    results = make_job(3).run_programs(
        lambda communicator: reduce_values(communicator, values[communicator.rank], reduction)
    )
    np.testing.assert_array_equal(results, [functools.reduce(NUMPY_REDUCTIONS[reduction], values)] * 3)


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize(
    ("reduction", "values", "expected"),
    [
        ("mean", [40_000] * 3, 40_000),
        ("sum", [40_000, 40_000, -40_000], 40_000),
        ("sum", [2048, 1, 1], 2050),
        ("prod", [512, 512, 1 / 512], 512),
    ],
)
def test_allreduce_of_float16_accumulates_in_float32(make_job, length, reduction, values, expected):
    def run_rank(communicator):
        return reduce_values(communicator, np.full(length, values[communicator.rank], np.float16), reduction)

    np.testing.assert_array_equal(make_job(3).run_programs(run_rank), np.full((3, length), expected))


def test_allreduce_of_different_sizes_fails_on_all_ranks(make_job):
    errors = make_job(2).run_programs(lambda communicator: reduce_values(communicator, np.ones(communicator.rank + 1)))
    assert all(isinstance(error, ValueError) and "tensors of [1, 2] values" in str(error) for error in errors)


def test_broadcast_gives_all_ranks_the_values_of_rank_0(make_job):
    def run_rank(communicator):
        result = np.empty(9, np.int64)
        yield communicator.submit_collective(
            "copy", dense.broadcast(np.arange(9) + communicator.rank, result, communicator.rank, 3)
        )
        return result.tolist()

    assert make_job(3).run_programs(run_rank) == [list(range(9))] * 3


def make_channel(communicator, name, is_training):
    iterator = IteratorState(f"the input of {name}")
    run_with_empty_input = None if is_training else lambda: exchange_parts([NO_VALUES] * communicator.size, [])
    return Channel(name, [iterator], run_with_empty_input)


def request_batch(iterator, step):
    call_kernel(*iterator.bind_request_counter(), [], NO_VALUES, step)


def run_epoch(communicator, channel, batch_count, steps, max_step_count=100):
    """Returns, for each step, the ranks that contributed a batch."""
    (iterator,) = channel.iterators
    iterator.restart(batch_count, 0)
    communicator.restart_iterator(iterator)
    contributors = []
    with contextlib.suppress(EndOfData):
        for index, step in zip(range(max_step_count), steps):
            request_batch(iterator, step)
            if index == batch_count:
                yield communicator.submit_end_of_data(iterator)
            values = yield from gather_values(communicator, channel, [communicator.rank] * 4, step)
            contributors.append(values[::4])
    return contributors


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("batch_counts", [(3, 3), (5, 7, 0), (5, 7, 3), (1, 4, 1, 2)])
def test_uneven_data_stops_training_at_shortest_rank_and_evaluates_every_batch(make_job, batch_counts, seed):
    def run_rank(communicator):
        channels = [make_channel(communicator, "training", True), make_channel(communicator, "evaluation", False)]
        steps = itertools.count()
        epochs = []
        for channel in channels * 2:
            epochs.append((yield from run_epoch(communicator, channel, batch_counts[communicator.rank], steps)))
        return epochs

    job = make_job(len(batch_counts), seed)
    contributors = [[rank for rank, count in enumerate(batch_counts) if count > step] for step in range(7)]
    expected = [[contributors[: min(batch_counts)], contributors[:count]] * 2 for count in batch_counts]
    assert job.run_programs(run_rank) == expected
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
def test_new_iterator_with_name_of_exhausted_one_starts_same_epoch_on_all_ranks(make_job, seed):
    def run_rank(communicator):
        steps = itertools.count()
        step_counts = []
        for is_training, batch_count in ((True, 2 * communicator.rank), (False, 2 - 2 * communicator.rank)):
            channel = make_channel(communicator, "step", is_training)
            step_counts.append(len((yield from run_epoch(communicator, channel, batch_count, steps))))
        return step_counts

    job = make_job(2, seed)
    assert job.run_programs(run_rank) == [[0, 2], [0, 0]]
    job.check_clean_exit()


def test_uneven_training_data_logs_unread_batch_count(make_job, caplog):
    def run_rank(communicator):
        return run_epoch(
            communicator, make_channel(communicator, "training", True), 3 + 4 * communicator.rank, itertools.count()
        )

    make_job(2).run_programs(run_rank)
    assert "rank 0 ran out of data; this rank used 3 and leaves 4 of its 7 batches unread" in caplog.text


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shares_iterator", [False, True])
def test_evaluation_with_step_limit_releases_exhausted_rank(make_job, shares_iterator, seed):
    def run_rank(communicator):
        training = make_channel(communicator, "training", True)
        evaluation = make_channel(communicator, "evaluation", False)
        if shares_iterator:
            evaluation.attach_iterators(training.iterators)
        steps = itertools.count()
        step_counts = []
        for _ in range(2):
            step_counts.append(
                len((yield from run_epoch(communicator, evaluation, 1 + 5 * communicator.rank, steps, 4)))
            )
            step_counts.append(len((yield from run_epoch(communicator, training, 3, steps))))
        return step_counts

    job = make_job(2, seed)
    assert job.run_programs(run_rank) == [[1, 3] * 2, [4, 3] * 2]
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("batch_count", [0, 1])
@pytest.mark.parametrize("delay_seconds", [0, 0.6, TIMEOUT / 4])
def test_exhausted_rank_joins_collective_without_iterator_even_if_it_starts_it_late(
    make_job_with_timeout, delay_seconds, batch_count, seed
):
    def run_rank(communicator):
        iterator = IteratorState("input")
        channel = Channel("constant lookup", (), lambda: exchange_parts([NO_VALUES] * 2, []))
        iterator.step_channels = {channel.id: channel}
        for step in range(3):
            request_batch(iterator, step)
            if communicator.rank == 0 and step == batch_count:
                end_of_data = communicator.submit_end_of_data(iterator)
                yield delay_seconds
                yield from gather_values(communicator, channel, [0], step)
                yield end_of_data
            yield from gather_values(communicator, channel, [communicator.rank], step)
        request_batch(iterator, 3)
        yield communicator.submit_end_of_data(iterator)

    job = make_job_with_timeout(2, seed)
    assert [type(result) for result in job.run_programs(run_rank)] == [EndOfData] * 2
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
def test_exhausted_rank_keeps_serving_while_peer_waits_in_collective_of_other_thread(make_job, seed):
    def run_rank(communicator):
        evaluation = make_channel(communicator, "evaluation", False)
        training = Channel("training")
        training.thread = threading.current_thread()
        kernel = communicator.create_all_reduce_kernel(NO_VALUES.dtype, "sum")
        binding = communicator.bind_kernel(training, kernel, communicator.call_functions)
        concurrent_step = communicator.call_kernel(binding, [np.ones(1, np.int64)], [np.int64], step=-1)
        if communicator.rank == 1:
            next(concurrent_step)
            yield 1
        contributors = yield from run_epoch(communicator, evaluation, 2 * communicator.rank, itertools.count())
        return contributors

    job = make_job(2, seed)
    assert job.run_programs(run_rank) == [[], [[1], [1]]]
    job.check_clean_exit()


@pytest.mark.parametrize(("is_train", "expected_count"), [(True, 1), (False, 3)])
def test_agree_on_batch_count_takes_min_in_training_and_max_in_evaluation(is_train, expected_count):
    communicator = types.SimpleNamespace(all_gather_object=lambda name, count: [count, 1, 3, 1])
    assert agree_on_batch_count(communicator, "loop", 2, is_train) == (expected_count, 1)


def test_internal_eof_error_is_not_end_of_data(make_job):
    def read_truncated_file():
        yield AllToAll([NO_VALUES] * 2)
        raise EOFError("truncated")

    def run_rank(communicator):
        yield communicator.submit_collective("step", read_truncated_file())

    assert [type(result) for result in make_job(2).run_programs(run_rank)] == [EOFError] * 2


def test_watchdog_with_absent_ranks_names_them_within_timeout_and_fails_later_collectives(make_job_with_timeout):
    def run_rank(communicator):
        if communicator.rank == 0:
            with pytest.raises(TimeoutError, match="ranks 1, 2 did not enter lookup within 54 s, at step 5"):
                yield from gather_values(communicator, "lookup", [1] * 4)
            yield from gather_values(communicator, "sum", [1])

    job = make_job_with_timeout(3)
    assert "did not enter lookup" in str(job.run_programs(run_rank)[0])
    assert job.now < TIMEOUT
    job.check_clean_exit()


def test_watchdog_with_ranks_in_different_collectives_names_both_early(make_job_with_timeout):
    job = make_job_with_timeout(2)
    errors = job.run_programs(
        lambda communicator: gather_values(communicator, ["lookup", "sum"][communicator.rank], [1] * 4)
    )
    assert all("lookup" in str(error) and "sum" in str(error) and "waits in" in str(error) for error in errors)
    assert job.now < TIMEOUT / 10
    job.check_clean_exit()


def test_watchdog_with_late_rank_waits_for_it(make_job_with_timeout):
    def run_rank(communicator):
        yield communicator.rank * TIMEOUT * 0.85
        return (yield from gather_values(communicator, "sum", [communicator.rank]))

    assert make_job_with_timeout(2).run_programs(run_rank) == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("has_cancelled", "expected"),
    [(False, "has finished at step 5"), (True, "has cancelled its collectives at step 5: a run timed out")],
)
def test_collective_after_rank_has_closed_fails_with_its_reason(make_job_with_timeout, has_cancelled, expected):
    job = make_job_with_timeout(2)
    if has_cancelled:
        job.ranks[1].submit_collective("lookup", exchange_parts([np.arange(9)] * 2, []))
        job.ranks[1].cancel_pending_collectives("a run timed out")
    else:
        job.ranks[1].close()
    future = job.ranks[0].submit_collective("sum", exchange_parts([np.arange(9)] * 2, []))
    job.run_until(future.done)
    assert f"rank 1 {expected}" in str(future.result())
    job.check_clean_exit()


def test_heartbeat_with_stopped_rank_aborts_job_within_timeout(make_job_with_timeout):
    job = make_job_with_timeout(3)
    job.ranks[2].is_stopped = True
    job.run_until(lambda: job.ranks[0].abort_reason)
    assert job.ranks[0].abort_reason.startswith("it received no heartbeat from rank 2 for 42 s (MXREC_TIMEOUT=60)")
    assert 0.7 * TIMEOUT < job.now < 0.85 * TIMEOUT


@pytest.mark.parametrize("condition", ["idle", "suspended", "one rank closed", "one rank exiting"])
def test_heartbeat_with_live_ranks_does_not_abort_job(make_job_with_timeout, condition):
    job = make_job_with_timeout(2)
    if condition == "suspended":
        job.now += 10 * TIMEOUT
    if condition.startswith("one rank"):
        job.ranks[0].close()
        job.ranks[0]._is_draining = condition == "one rank exiting"
    job.run_for(1.5 * TIMEOUT)
    assert [rank.abort_reason for rank in job.ranks] == [None, None]
    job.check_clean_exit()
