"""The framework-neutral table, trained through `TableGroup` on `LocalCommunicator`, as a new front end would."""

import functools
import gc

import numpy as np
import pytest
from reference import PolicyReferenceTable, assert_close, sum_by_key
from workloads import EDGE_CASE_KEYS, POLICIES, build_initial_row, compute_gradient, create_reference, train_reference

from mx_rec.config import PolicyConfig, TableConfig, TableNeeds
from mx_rec.distributed.collectives import AllToAll, EndOfData, IteratorState, run_locally, wait_for_completion
from mx_rec.distributed.communicator import LocalCommunicator
from mx_rec.distributed.table_group import AccessCountRequest, GroupMember, LookupRequest, TableGroup, UpdateRequest
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.numerics.math_ops import NumpyMathOps
from mx_rec.numerics.optimizers import AdamConfig
from mx_rec.runtime.context import FrontEnd, Runtime
from mx_rec.runtime.table import Table

KEYS = np.array([-1, *EDGE_CASE_KEYS, *range(10, 30)], np.int64)
LEARNING_RATE = 0.02  # as in `create_reference`
NO_VALUES = np.empty(0, np.int64)


@pytest.fixture
def runtime():
    """Not through `start_runtime`, which would replace the runtime of the other tests in this process."""
    runtime = Runtime(seed=0, bind_cpu=False, front_end=FrontEnd())
    yield runtime
    runtime.close()


def create_table(runtime, name="table", dim=3, policy=None):
    initializer = Initializer(Distribution.CONSTANT, tuple(build_initial_row(dim)))
    config = TableConfig(name, dim, initializer, policy=policy)
    return Table(config, TableNeeds(name, dim), runtime, runtime.eager_registry)


def generate_ids(step, table_index=0):
    return np.random.RandomState(100 * step + table_index).choice(KEYS, 16)


def sum_gradients(plan, ids, rows):
    gradients = sum_by_key([(ids, compute_gradient(ids, rows))])
    return np.array([gradients[key] for key in plan.keys.tolist()], np.float32)


class Trainer:
    """A minimal front end, which trains tables with Adam on the gradient `compute_gradient`."""

    def __init__(self, tables):
        self.group = TableGroup([GroupMember(table.sharded_table, table.table_name) for table in tables])
        self._tables = [table.sharded_table for table in tables]
        self._optimizer = AdamConfig()
        self._scalars = self._optimizer.get_initial_scalars()
        self._rule = self._optimizer.get_update_rule()
        self._step = 0
        for table in tables:
            table.storage.register_update_rule(self._rule, [value for _, value in self._optimizer.get_initial_state()])

    def _count_accesses(self, plans, received_keys):
        requests = [
            AccessCountRequest(plan, NO_VALUES, NO_VALUES, functools.partial(received_keys.__setitem__, index))
            if table.storage.key_metadata is not None
            else None
            for index, (table, plan) in enumerate(zip(self._tables, plans))
        ]
        wait_for_completion(lambda on_done: self.group.start_access_counting(requests, on_done, self._step))

    def train_step(self, ids_by_table):
        """Runs one step, and returns the rows that each table's lookup has read."""
        self._step += 1
        plans = [table.prepare_send_plan(ids) for table, ids in zip(self._tables, ids_by_table)]
        self.group.prefetch_keys(self._step, plans, depth=1)
        received_keys = [None] * len(plans)
        receive_plans = [None] * len(plans)
        self._count_accesses(plans, received_keys)
        lookups = [
            LookupRequest(
                plan,
                rows=np.empty((plan.unique_count, table.key_router.dim), np.float32),
                received_keys=received_keys[index],
                on_plan_received=functools.partial(receive_plans.__setitem__, index),
            )
            for index, (table, plan) in enumerate(zip(self._tables, plans))
        ]
        wait_for_completion(functools.partial(self.group.start_lookup, lookups))
        rows_by_table = [
            table.key_router.expand_rows(lookup.plan, lookup.rows) for table, lookup in zip(self._tables, lookups)
        ]
        hyperparameters = self._optimizer.compute_hyperparameters(NumpyMathOps(), LEARNING_RATE, self._scalars)
        self._scalars = self._optimizer.advance_scalars(self._scalars)
        updates = [
            UpdateRequest(plan, sum_gradients(plan, ids, rows), np.float32([1, *hyperparameters]), receive_plan)
            for plan, ids, rows, receive_plan in zip(plans, ids_by_table, rows_by_table, receive_plans)
        ]
        wait_for_completion(functools.partial(self.group.start_update, updates, self._rule))
        for table in self._tables:
            if table.storage.key_metadata is not None:
                run_locally(table.enforce_key_limit())
        return rows_by_table


@pytest.mark.parametrize("dims", [[3], [3, 17, 1]])
def test_table_group_training_matches_reference(runtime, dims):
    tables = [create_table(runtime, f"table_{index}", dim) for index, dim in enumerate(dims)]
    references = [create_reference(dim) for dim in dims]
    trainer = Trainer(tables)
    for step in range(6):
        ids_by_table = [generate_ids(step, index) for index in range(len(dims))]
        for reference, ids, rows in zip(references, ids_by_table, trainer.train_step(ids_by_table)):
            assert_close(rows, train_reference(reference, [ids])[0])
    for table, reference in zip(tables, references):
        reference.assert_items_match(table.items())
        assert_close(table.get(KEYS), reference.look_up(KEYS, is_train=False))


def test_table_group_training_with_key_limit_on_one_member_matches_reference(runtime):
    policy = POLICIES["lru"]
    tables = [create_table(runtime, "limited", policy=PolicyConfig(max_keys=policy.max_keys)), create_table(runtime)]
    references = [
        PolicyReferenceTable(build_initial_row(3), "lazy_adam", policy, learning_rate=LEARNING_RATE),
        create_reference(),
    ]
    trainer = Trainer(tables)
    for step in range(6):
        ids = generate_ids(step)
        references[0].record_accesses([(ids, 0 * ids)], [])
        for reference, rows in zip(references, trainer.train_step([ids, ids])):
            assert_close(rows, train_reference(reference, [ids])[0])
    assert tables[0].stats()["evicted"] > 0
    for table, reference in zip(tables, references):
        reference.assert_items_match(table.items())


def test_table_group_with_wrong_request_count_raises(runtime):
    table = create_table(runtime)
    with pytest.raises(ValueError, match=r"one entry per member \(1\), but has 2"):
        wait_for_completion(functools.partial(Trainer([table]).group.start_lookup, [None, None]))


def test_table_reset_after_assign_removes_rows(runtime):
    table = create_table(runtime, dim=2)
    table.assign([5, 6, 5], [[1, 2], [3, 4], [5, 6]])
    assert table.get([[5], [6], [7]]).tolist() == [[[5, 6]], [[3, 4]], [[0, 0]]]
    table.reset()
    assert table.size() == 0


def test_table_referenced_only_by_group_is_closed(runtime):
    group = TableGroup([GroupMember(create_table(runtime).sharded_table, "lookup")])
    gc.collect()
    assert group.members[0].table.storage.is_closed


def test_local_communicator_collectives_return_their_input():
    communicator = LocalCommunicator()
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert communicator.all_gather_object("gather", {1: (2, 3)}) == [{1: (2, 3)}]
    assert communicator.all_to_all("exchange", [values.ravel()]).offsets == [0, 6]
    np.testing.assert_array_equal(communicator.all_reduce("reduce", values, "mean"), values)
    np.testing.assert_array_equal(communicator.broadcast("broadcast", values), values)
    with pytest.raises(EndOfData):
        communicator.wait_at_end_of_data(IteratorState("input"))


def test_local_communicator_with_output_of_wrong_size_raises():
    def send_two_values():
        yield AllToAll([np.zeros(2)], output=np.empty(3))

    with pytest.raises(ValueError, match=r"sent \[2\] values, but the output has 3"):
        LocalCommunicator().run_collective("exchange", send_two_values())
