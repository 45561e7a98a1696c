"""The phases of a group of tables as ops start them, in the native progress loop, on a fake MPI."""

import functools
import itertools

import numpy as np
import pytest
from fake_mpi import SimulatedJob
from local_table import LocalTableConfig, build_shard, get_update_rule

from mx_rec.config import Sharding, ShardingSpec
from mx_rec.distributed.group_kernel import Phase, PhaseSpec
from mx_rec.distributed.table_group import GroupMember, TableGroup
from mx_rec.storage.batch_plan import BatchPlan
from mx_rec.storage.errors import KernelError
from mx_rec.storage.kernel_set import EMPTY

SEEDS = range(3)
DIM = 3
RULE = get_update_rule("sgd", 1)[0]
SUBTRACT_GRADIENT = np.float32([1, 1, 0])  # the gradient scale, the learning rate and the weight decay


@pytest.fixture
def make_job(monkeypatch):
    return functools.partial(SimulatedJob, monkeypatch)


class Tables:
    """One rank's part of a group of tables, and the ops of its phases."""

    def __init__(self, communicator, shardings=("row",), name="lookup"):
        self.communicator = communicator
        ranks = tuple(range(communicator.size))
        members = []
        for index, sharding in enumerate(map(Sharding, shardings)):
            spec = ShardingSpec(sharding, ranks[-1:] if sharding is Sharding.TABLE else ranks)
            shard = build_shard(LocalTableConfig(len(ranks), optimizer="sgd", dim=DIM), spec, communicator.rank)
            shard.communicator = communicator
            members.append(GroupMember(shard, f"{name} {index}"))
        self.group = TableGroup(members)
        call_functions = communicator.call_functions
        self._lookup = self.group.bind_phase(PhaseSpec(Phase.LOOKUP), [1] * len(members), call_functions)
        self._update = self.group.bind_phase(PhaseSpec(Phase.UPDATE, RULE), [4] * len(members), call_functions)
        self._output_types = [np.float32, np.int64] * len(members)

    @property
    def hit_count(self):
        return self.communicator.plan_cache.queues[self.group.members[0].name].hit_count

    def prepare_plans(self, ids):
        return [member.table.prepare_send_plan(np.array(ids, np.int64)) for member in self.group.members]

    def prefetch_batch(self, batch_id):
        self.group.prefetch_keys(batch_id, self.prepare_plans(make_ids(batch_id, self.communicator.rank)), 2)

    def look_up(self, plans):
        inputs = [EMPTY if plan is None else plan.buffer for plan in plans]
        return self.communicator.call_kernel(self._lookup, inputs, self._output_types)

    def train_step(self, ids, skipped_index=None, hyperparameters=SUBTRACT_GRADIENT):
        """Adds 1 to the row of each key for every rank that has it. Returns each table's rows by key from before."""
        plans = [None if index == skipped_index else plan for index, plan in enumerate(self.prepare_plans(ids))]
        outputs = yield from self.look_up(plans)
        inputs = []
        for plan, rows, receive_plan in zip(plans, outputs[::2], outputs[1::2]):
            inputs += [EMPTY] * 4 if plan is None else [plan.buffer, -np.ones_like(rows), hyperparameters, receive_plan]
        yield from self.communicator.call_kernel(self._update, inputs, self._output_types)
        return [plan and dict(zip(plan.keys.tolist(), rows)) for plan, rows in zip(plans, outputs[::2])]


def make_ids(batch_id, rank):
    return np.arange(12) + 100 * batch_id + 5 * rank


@pytest.mark.parametrize("seed", SEEDS)
def test_group_of_all_shardings_with_absent_member_trains_with_three_messages_per_peer(make_job, seed):
    def run_rank(communicator):
        tables = Tables(communicator, ("row", "row", "table", "column", "replicated"))
        ids = [7, communicator.rank + 10] if communicator.rank else []
        before = yield from tables.train_step(ids, skipped_index=1)
        after = yield from tables.train_step(ids, skipped_index=1)
        assert before.pop(1) is None and after.pop(1) is None
        changes = [[np.round(new[key] - old[key], 5).tolist() for key in ids] for old, new in zip(before, after)]
        return changes, communicator.sent_message_count

    job = make_job(3, seed)
    changes, message_counts = zip(*job.run_programs(run_rank))
    assert changes == ([[]] * 4, *[[[[2] * DIM, [1] * DIM]] * 4] * 2)
    assert message_counts == (2 * 3 * 2,) * 3
    job.check_clean_exit()


def test_member_absent_on_one_rank_fails_with_mismatch(make_job):
    def run_rank(communicator):
        return Tables(communicator, ("row", "row")).train_step(range(20), skipped_index=communicator.rank or None)

    job = make_job(2)
    assert all(
        "another rank runs a lookup that this one does not" in str(error) for error in job.run_programs(run_rank)
    )
    job.check_clean_exit()


def test_update_with_invalid_hyperparameter_fails_with_error_of_table(make_job):
    job = make_job(2)
    errors = job.run_programs(lambda rank: Tables(rank).train_step([1, 2], None, np.float32([1, np.nan, 0])))
    assert any(isinstance(error, KernelError) for error in errors)
    assert all("table 'table' got a learning rate" in str(error) for error in errors)
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
def test_prefetched_plan_is_used_once_and_only_for_identical_keys(make_job, seed):
    def run_rank(communicator):
        tables = Tables(communicator, ("replicated",))
        for batch_id in range(3):
            tables.prefetch_batch(batch_id)
        yield 1.0
        hit_counts = []
        for batch_id in (9, 1, 1, 0, 2):
            outputs = yield from tables.look_up(tables.prepare_plans(make_ids(batch_id, communicator.rank)))
            expected_ids = np.concatenate([make_ids(batch_id, rank) for rank in range(3)])
            assert np.array_equal(BatchPlan(outputs[1]).get_ids(), expected_ids)
            hit_counts.append(tables.hit_count)
        return hit_counts

    job = make_job(3, seed)
    assert job.run_programs(run_rank) == [[0, 1, 1, 1, 2]] * 3
    job.check_clean_exit()


@pytest.mark.parametrize("seed", SEEDS)
def test_prefetched_keys_that_one_rank_never_uses_leave_no_open_transfer(make_job, seed):
    def run_rank(communicator):
        evaluation = Tables(communicator, name="evaluation")
        training = Tables(communicator)
        for batch_id in range(60 * communicator.rank):
            evaluation.prefetch_batch(batch_id)
        for step, batch_id in zip(range(15), itertools.count(-1, -1)):
            training.prefetch_batch(batch_id)
            yield from training.train_step(make_ids(step, communicator.rank))

    job = make_job(2, seed)
    assert job.run_programs(run_rank) == [None, None]
    job.run_for(1)
    assert job.network.count_open_transfers() == 0
    assert all(queue.entry_count <= 10 for rank in job.ranks for queue in rank.plan_cache.queues.values())
    # Of 10 batches each: the sender's requests with 3 buffers, the receiver's parts, and both ranks' cache entries.
    assert len(job.heap.buffers) <= 10 * (4 + 1 + 2)
    job.check_clean_exit()
