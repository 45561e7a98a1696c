"""The by-address optimizers, loss-scaling wrappers, and custom optimizers in scripts."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_loss, create_optimizer, create_test_table, open_session
from reference import ReferenceTable, assert_close
from saving import read_table_contents
from workloads import build_initial_row, create_reference, train_reference

import mx_rec
from mx_rec.constants.constants import ASCEND_SPARSE_LOOKUP_ID_OFFSET, ASCEND_SPARSE_LOOKUP_LOCAL_EMB
from mx_rec.optimizers import adagrad_by_addr, gradient_descent_by_addr, lazy_adam_by_addr
from mx_rec.optimizers.base import CustomizedOptimizer

BATCHES = np.random.RandomState(0).randint(-1, 12, (3, 6, 5))  # [rank, step, id]
BY_ADDRESS = {
    "adam": (lazy_adam_by_addr.create_hash_optimizer_by_address, "lazy_adam", {}),
    "adagrad": (adagrad_by_addr.create_hash_optimizer_by_address, "adagrad", {}),
    "sgd": (gradient_descent_by_addr.create_hash_optimizer_by_addr, "gradient_descent", {"weight_decay": 1e-4}),
}


@contextlib.contextmanager
def enable_dynamic_expansion():
    config = mx_rec.ConfigInitializer.get_instance()
    config.use_dynamic_expansion = True
    try:
        yield
    finally:
        config.use_dynamic_expansion = False


def get_collections():
    return tf.get_collection(ASCEND_SPARSE_LOOKUP_LOCAL_EMB), tf.get_collection(ASCEND_SPARSE_LOOKUP_ID_OFFSET)


def build_two_lookup_loss(table, ids):
    return sum(build_loss(part, mx_rec.sparse_lookup(table, part)) for part in (ids, ids[:2]))


def run_steps(rank, train, ids):
    with open_session() as session:
        for batch in BATCHES[rank]:
            session.run(train, {ids: batch})


def train_on_all_batches(reference, rank_count, scale=1.0):
    for step in BATCHES[:rank_count].swapaxes(0, 1):
        train_reference(reference, [*step, *step[:, :2]], scale)
    return reference


@pytest.mark.all_versions
@pytest.mark.parametrize(
    ("optimizer_name", "rank_count", "placement"),
    [("adam", 2, "run_on_ranks"), ("adagrad", 2, "run_on_device_ranks"), ("sgd", 1, "run_on_ranks")],
)
def test_by_address_optimizer_with_scaled_and_clipped_gradients_matches_reference(
    request, optimizer_name, rank_count, placement
):
    def run_training(rank):
        with enable_dynamic_expansion():
            tables = [create_test_table(3), create_test_table(5), create_test_table(2)]
        ids = tf.placeholder(tf.int64, [None])
        loss = build_two_lookup_loss(tables[1], ids) + build_two_lookup_loss(tables[0], ids)
        mx_rec.sparse_lookup(tables[2], ids, is_train=False)
        rows, addresses = get_collections()
        assert [entry.shape.as_list() for entry in rows + addresses] == [[None, 5], [None, 3], [None], [None]]
        gradients, _ = tf.clip_by_global_norm([gradient / 64 for gradient in tf.gradients(loss * 64, rows)], 1e6)
        run_steps(
            rank, BY_ADDRESS[optimizer_name][0](learning_rate=0.05).apply_gradients(zip(gradients, addresses)), ids
        )
        return [table.items() for table in tables[:2]]

    results = request.getfixturevalue(placement)(rank_count, run_training)
    for dim, shards in zip((3, 5), zip(*results)):
        reference = ReferenceTable(
            build_initial_row(dim), BY_ADDRESS[optimizer_name][1], learning_rate=0.05, **BY_ADDRESS[optimizer_name][2]
        )
        train_on_all_batches(reference, rank_count).assert_items_match(*shards)


def test_dynamic_expansion_trains_through_variable_and_addresses_are_keys(graph):
    with enable_dynamic_expansion():
        table = create_test_table()
    ids = tf.placeholder(tf.int64, [None])
    run_steps(0, create_optimizer().minimize(build_two_lookup_loss(table, ids)), ids)
    train_on_all_batches(create_reference(), 1).assert_items_match(table.items())
    with open_session() as session:
        assert sorted(session.run(get_collections()[1][0], {ids: [9, 4, 9]})) == [4, 9]


@pytest.mark.all_versions
def test_address_collection_misuse_raises(graph):
    with enable_dynamic_expansion():
        table = create_test_table()
    losses = [tf.reduce_sum(mx_rec.sparse_lookup(table, [key])) for key in (1, 2)]
    (rows,), (addresses,) = get_collections()
    with pytest.raises(ValueError, match="comes from 2"):
        create_optimizer().apply_gradients([(sum(tf.gradients(loss, rows)[0] for loss in losses), addresses)])
    weight = tf.Variable(1.0)
    train = [create_optimizer().minimize(losses[0]), tf.train.AdamOptimizer().minimize(weight * tf.nn.l2_loss(rows))]
    with open_session() as session, pytest.raises(tf.errors.OpError, match="only a handle"):
        session.run(train)


@pytest.mark.all_versions
@pytest.mark.parametrize(
    ("optimizer_name", "field"), [("adam", "_lr"), ("sgd", "_learning_rate"), ("adagrad", "_learning_rate")]
)
def test_learning_rate_divided_in_place_takes_effect(graph, optimizer_name, field):
    optimizer = BY_ADDRESS[optimizer_name][0](tf.constant(0.4))
    table = create_test_table()
    ids = tf.placeholder(tf.int64, [None])
    assert isinstance(optimizer, tf.train.Optimizer)
    setattr(optimizer, field, getattr(optimizer, field) / 32)
    run_steps(0, optimizer.minimize(4 * build_two_lookup_loss(table, ids)), ids)
    reference = ReferenceTable(
        build_initial_row(3), BY_ADDRESS[optimizer_name][1], learning_rate=0.4 / 32, **BY_ADDRESS[optimizer_name][2]
    )
    train_on_all_batches(reference, 1, 4).assert_items_match(table.items())


class DecayingDescent(tf.train.GradientDescentOptimizer, CustomizedOptimizer):
    """Only the overridden method decays, so the test fails if TensorFlow selects the one for resource variables."""

    def __init__(self):
        self.optimizer_type = "decaying_descent"
        super()._get_name(name="DecayingDescent")
        super().__init__(learning_rate=0.05, name=self.unique_name)
        self._slot_num = 0
        self._derivative = 1

    def get_slot_init_values(self):
        return []

    def _apply_sparse_duplicate_indices(self, grad, var):
        change = (grad.values + 0.01 * tf.gather(var, grad.indices)) * self._learning_rate_tensor
        return tf.scatter_nd_add(var, tf.expand_dims(grad.indices, 1), -change)


class CustomAdagrad(tf.train.Optimizer, CustomizedOptimizer):
    def __init__(self):
        super().__init__(False, "CustomAdagrad")

    def get_slot_init_values(self):
        return [0.9]

    def _create_slots(self, var_list):
        for var in var_list:
            self._get_or_make_slot(var, tf.constant(0.9, shape=var.shape), "squares", self._name)

    def _resource_apply_sparse(self, grad, handle, indices):
        slot = self.get_slot(handle, "squares")
        squares = tf.gather(slot, indices) + grad**2
        row_changes = tf.IndexedSlices(0.1 * grad / tf.sqrt(squares), indices)
        return tf.group(slot.scatter_update(tf.IndexedSlices(squares, indices)), handle.scatter_sub(row_changes))


class BuiltinAdam(tf.train.AdamOptimizer, CustomizedOptimizer):
    def __init__(self):
        super().__init__(0.02)


class DerivedDescent(mx_rec.gradient_descent.CustomizedGradientDescent):
    def __init__(self):
        super().__init__(1.0)

    def _apply_sparse_duplicate_indices(self, grad, var):
        return tf.scatter_sub(var, grad.indices, 0.05 * grad.values)


CUSTOM_OPTIMIZERS = {
    "sgd_with_decay": DecayingDescent,
    "adagrad": CustomAdagrad,
    "adam": BuiltinAdam,
    "sgd": DerivedDescent,
}


@pytest.mark.slow(sample_every=3)
@pytest.mark.all_versions
@pytest.mark.parametrize("optimizer_name", CUSTOM_OPTIMIZERS)
@pytest.mark.parametrize(
    ("placement", "rank_count"),
    [("run_on_ranks", 1), ("run_on_ranks", 3), ("run_on_device_ranks", 1), ("run_on_device_ranks", 2)],
)
def test_custom_optimizer_matches_reference(request, optimizer_name, placement, rank_count):
    def run_training(rank):
        tables = [create_test_table(device_vocabulary_size=8), create_test_table(5)]
        ids = tf.placeholder(tf.int64, [None])
        optimizer = mx_rec.DistributedOptimizer(tf.train.AdamOptimizer(), CUSTOM_OPTIMIZERS[optimizer_name]())
        train = optimizer.minimize(
            sum(build_two_lookup_loss(table, ids) for table in tables), tf.train.create_global_step()
        )
        assert len(tf.global_variables()) == len(tables) + 1 + 2 * (optimizer_name == "adam")
        run_steps(rank, train, ids)
        return [table.items() for table in tables]

    for dim, shards in zip((3, 5), zip(*request.getfixturevalue(placement)(rank_count, run_training))):
        train_on_all_batches(create_reference(dim, optimizer_name), rank_count, 1 / rank_count).assert_items_match(
            *shards
        )


def test_custom_optimizer_with_policies_tiers_and_checkpoints_matches_dense_variable(graph, tmp_path):
    class CenteredRmsProp(tf.train.RMSPropOptimizer, CustomizedOptimizer):
        pass

    tiers = {"host_vocabulary_size": 2, "ssd_vocabulary_size": 99, "ssd_data_path": tmp_path}
    table = create_test_table(padding_keys=0, **tiers)
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config={"access_threshold": 2})
    dense_rows = tf.Variable(np.tile(build_initial_row(3), (6, 1)))
    losses = build_loss(ids, rows), build_loss(ids[1:-1], tf.gather(dense_rows, ids[1:-1]))
    train = [
        CenteredRmsProp(0.1, momentum=0.5, centered=True).minimize(losses[0], var_list=[table.variable]),
        tf.train.RMSPropOptimizer(0.1, momentum=0.5, centered=True).minimize(losses[1]),
    ]
    saver = tf.train.Saver()
    with open_session() as session:
        for step in range(8):  # the first key is padding, and the last is never admitted
            session.run(train, {ids: [0, *[1 + step % 5, 1 + step % 3] * 2, 10 + step]})
            before = read_table_contents(table)
            saver.restore(session, saver.save(session, tmp_path / "model"))
            assert read_table_contents(table) == before
        assert table.items()[0].tolist() == [*range(6)] and len(before[1][1]) == 4 * 3
        assert_close(table.items()[1], session.run(dense_rows))
