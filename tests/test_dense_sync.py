"""Ranks train one dense model: they start from rank 0's values, and an update without a collective is an error."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from helpers import create_iterator, create_optimizer, create_test_table, open_session
from tensorflow.python.training import moving_averages
from workloads import capture_log

import mx_rec
from mx_rec.tf.ops import reducers
from mx_rec.tf.replication import session_sync, update_analysis


def create_optimizer_update(optimizer_class):
    return lambda gradient, weights: optimizer_class(0.1).apply_gradients([(gradient, weights)])


def apply_slices(gradient, weights):
    slices = tf.IndexedSlices(gradient, tf.range(2), tf.constant([2]))
    return tf.train.AdamOptimizer(0.1).apply_gradients([(slices, weights)])


def apply_accumulated(gradient, weights):
    accumulator = tf.Variable(tf.zeros([2]), trainable=False)
    accumulator.assign_add(gradient)  # in another run
    return weights.assign_sub(accumulator)


def apply_in_branch(gradient, weights):
    return tf.cond(tf.timestamp() > 0, lambda: tf.group(weights.assign_sub(gradient)), tf.no_op)


def apply_with_decay(gradient, weights):
    return tf.group(weights.assign_sub(0.01 * weights), weights.assign_sub(gradient))


UPDATES = [
    create_optimizer_update(tf.train.GradientDescentOptimizer),
    create_optimizer_update(tf.train.AdamOptimizer),
    apply_slices,
    apply_accumulated,
    apply_in_branch,
    apply_with_decay,
    lambda gradient, weights: weights.assign(weights - gradient),
    lambda gradient, weights: tf.scatter_sub(weights, [0, 1], gradient),
]


def build_gradient(use_resource=True):
    weights = tf.Variable([1.0, 2.0], name="weights", use_resource=use_resource)
    features = tf.placeholder(tf.float32, [2], name="features")
    return tf.gradients(tf.reduce_sum(weights * features), weights)[0], weights


def find_unreduced(update, *fed_tensors):
    fed_names = frozenset(["features:0", *(tensor.name for tensor in fed_tensors)])
    updates = update_analysis.find_dense_updates(tf.get_default_graph(), [tf.group(update).name], fed_names)
    return {variable.op.name for variable in updates.unreduced}


def wrap_in_py_func(tensor):
    return tf.reshape(tf.py_func(np.copy, [tensor], tensor.dtype), tensor.shape)


@pytest.mark.all_versions
@pytest.mark.parametrize("use_resource", [True, False])
def test_find_dense_updates_reports_each_kind_of_update_unless_it_is_reduced(run_on_ranks, use_resource):
    # TensorFlow 2's tf.cond cannot capture a reference variable.
    has_branches = use_resource or tf.__version__.startswith("1.")
    updates = [update for update in UPDATES if has_branches or update is not apply_in_branch]

    def analyze(rank):
        results = []
        for update in updates:
            for reduce in (tf.identity, mx_rec.allreduce, wrap_in_py_func):
                with tf.Graph().as_default():
                    gradient, weights = build_gradient(use_resource)
                    results.append(find_unreduced(update(reduce(gradient), weights)))
        return results

    assert run_on_ranks(2, analyze)[0] == [{"weights"}, set(), set()] * len(updates)


def test_find_dense_updates_reports_a_gradient_that_bypasses_a_collective(run_on_ranks):
    def analyze(rank):
        weights = tf.Variable([1.0, 2.0], name="weights")
        loss = tf.reduce_sum(mx_rec.sparse_lookup(create_test_table(2), [rank], is_grad=False) * weights)
        gradient = tf.gradients(loss, weights)[0]
        gradients = [
            tf.gradients(mx_rec.allreduce(loss), weights)[0],
            gradient / mx_rec.allreduce(2.0),
            tf.reshape(mx_rec.allreduce(gradient), tf.raw_ops.Shape(input=gradient)),
        ]
        return [find_unreduced(weights.assign_sub(gradient)) for gradient in gradients]

    assert run_on_ranks(2, analyze)[0] == [{"weights"}, {"weights"}, set()]


@pytest.mark.all_versions
@pytest.mark.parametrize("use_resource", [True, False])
def test_distributed_optimizer_averages_moving_statistics(run_on_ranks, use_resource):
    def train(rank):
        mean = tf.Variable(0.0, trainable=False, use_resource=use_resource)
        update = moving_averages.assign_moving_average(mean, 4.0 * rank, 0.5, zero_debias=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        loss = tf.reduce_sum(mx_rec.sparse_lookup(create_test_table(), [rank]))
        optimizer = mx_rec.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1), create_optimizer())
        with tf.control_dependencies([update]):
            step = optimizer.minimize(loss)
        with open_session() as session:
            session.run(step)
            return session.run(mean)

    assert run_on_ranks(2, train) == [1, 1]


def test_find_dense_updates_accepts_fed_gradients_but_not_other_feeds(graph):
    gradient, weights = build_gradient()
    placeholder = tf.placeholder(tf.float32, [2])
    assert find_unreduced(weights.assign_sub(gradient), gradient) == set()
    assert find_unreduced(weights.assign_sub(placeholder), placeholder) == set()
    assert find_unreduced(weights.assign_sub(placeholder * gradient), placeholder) == {"weights"}


def test_find_dense_updates_ignores_python_functions_that_prepare_input(graph):
    weights = tf.Variable([1.0, 2.0], name="weights")
    features = tf.cast(wrap_in_py_func(create_iterator([[1, 2]], (2,))[0]), tf.float32)
    update = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(weights * features))
    assert find_unreduced(update) == {"weights"}


def test_find_dense_updates_accepts_tensorflow_collectives_and_untrainable_variables(graph):
    gradient, weights = build_gradient()
    collective_options = {"group_size": 2, "group_key": 1, "instance_key": 1, "subdiv_offsets": [0]}
    reduced = tf.raw_ops.CollectiveReduce(input=gradient, merge_op="Add", final_op="Div", **collective_options)
    local_total = tf.Variable([0.0, 0.0], trainable=False)
    assert find_unreduced([weights.assign_sub(reduced), local_total.assign_add(gradient)]) == set()


def build_lookup_model(rank):
    table = create_test_table(2, tf.ones_initializer())
    weights = tf.Variable([1.0, 2.0], name="weights")
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [rank]) * weights) * (rank + 1)
    return table, weights, [tf.train.GradientDescentOptimizer(0.5).minimize(loss), create_optimizer().minimize(loss)]


def test_run_with_unreduced_update_raises_before_any_change(run_on_ranks):
    def train(rank):
        table, weights, updates = build_lookup_model(rank)
        with open_session() as session:
            for run in (lambda: session.run(updates), session.make_callable(tf.group(updates))):
                with pytest.raises(RuntimeError, match=r"dense variable 'weights'.*mx_rec\.DistributedOptimizer"):
                    run()
            return session.run(weights).tolist(), len(table.items()[0])

    assert run_on_ranks(2, train) == [([1, 2], 0)] * 2


def test_run_with_unreduced_update_in_compat_mode_warns_once(run_on_ranks):
    def train(rank):
        _, weights, updates = build_lookup_model(rank)
        with mock.patch("mx_rec.common.process.process_settings.is_compat_mode", True), capture_log() as lines:
            with open_session() as session:
                session.run(updates)
                values = session.run(weights).tolist()
                session.run(updates)
            return values, sum("different model" in line for line in lines)

    assert run_on_ranks(2, train) == [([0.5, 1.5], 1), ([0, 1], 1)]


@pytest.mark.all_versions
@pytest.mark.parametrize("use_resource", [True, False])
def test_first_training_run_starts_from_the_values_of_rank_0(run_on_ranks, use_resource):
    def train(rank):
        initial_value = tf.constant(1.0 + rank)
        weight, frozen = (tf.Variable(initial_value, use_resource=use_resource) for _ in range(2))
        noise = tf.Variable(tf.random.uniform([], seed=rank), trainable=False)
        local_scale = tf.Variable(1.0 + rank, trainable=False)
        (gradient,) = tf.gradients(weight * (frozen * local_scale + 0 * noise), weight)
        update = weight.assign_sub(mx_rec.allreduce(gradient))
        initializer = tf.global_variables_initializer()
        tf.get_default_graph().finalize()
        spy = mock.Mock(wraps=update_analysis.find_dense_updates)
        results = []
        with tf.Session() as session, mock.patch.object(session_sync, "find_dense_updates", spy):
            for _ in range(2):
                session.run(initializer)
                results += [float(session.run(update)) for _ in range(2)]
            analysis_count = spy.call_count
            return results, analysis_count, float(session.run(noise)), float(session.run(local_scale))

    results, analysis_counts, noises, local_scales = zip(*run_on_ranks(2, train))
    assert results == ([-2, -5, -2, -5],) * 2 and analysis_counts == (2, 2)
    assert noises[0] == noises[1] and local_scales == (1, 2)


def test_first_training_run_keeps_a_layer_that_is_partitioned_by_all_to_all(run_on_ranks):
    def train(rank):
        from npu_bridge.hccl import hccl_ops

        partition = tf.Variable([1.0 + rank])
        (gradient,) = tf.gradients(tf.reduce_sum(hccl_ops.allgather(1 * partition, 2)), partition)
        with open_session() as session:
            return session.run(partition.assign_sub(gradient)).tolist()

    assert run_on_ranks(2, train) == [[-1], [0]]


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="eager programs need TensorFlow 2")
@pytest.mark.parametrize("is_traced", [True, False])
def test_eager_training_step_starts_from_the_values_of_rank_0(run_on_eager_ranks, is_traced):
    def train(rank):
        table = create_test_table(1, tf.ones_initializer())
        variables = [tensorflow.Variable(1.0 + rank)]

        def run_step():
            if len(variables) == 1:
                variables.append(tensorflow.Variable(lambda: 3.0 + rank))
            with tensorflow.GradientTape() as tape:
                loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [rank])) * (variables[0] + variables[1])
            _, *gradients = tape.gradient(loss, [table.variable, *variables])
            for variable, gradient in zip(variables, mx_rec.allreduce(gradients)):
                variable.assign_sub(gradient)

        step = tensorflow.function(run_step, autograph=False) if is_traced else run_step
        step()
        step()
        return [float(variable.numpy()) for variable in variables]

    assert run_on_eager_ranks(2, train) == [[-3, -1]] * 2


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="eager programs need TensorFlow 2")
@pytest.mark.parametrize("is_traced", [True, False])
def test_eager_training_step_with_unreduced_update_raises(run_on_eager_ranks, is_traced):
    def train(rank):
        table = create_test_table(1, tf.ones_initializer())
        reduced = tensorflow.Variable(1.0, name="reduced")
        unreduced = tensorflow.Variable(1.0, name="unreduced")
        optimizer = tf.train.AdamOptimizer(0.1)

        def run_step():
            with tensorflow.GradientTape() as tape:
                loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [rank])) * (reduced + unreduced) * (rank - 0.25)
            _, first, second = tape.gradient(loss, [table.variable, reduced, unreduced])
            optimizer.apply_gradients([(mx_rec.allreduce(first), reduced), (second, unreduced)])

        step = tensorflow.function(run_step, autograph=False) if is_traced else run_step
        with pytest.raises(RuntimeError, match="dense variable 'unreduced' from") as error_info:
            step()
            step()
        return "allreduce" in str(error_info.value)

    assert run_on_eager_ranks(2, train) == [True, True]


@pytest.mark.parametrize("library", ["horovod", "hccl"])
def test_reducer_accumulates_float16_in_float32(graph, library):
    def add_two_ranks(tensor, *_, op=None, name=None):
        return (tensor + tensor) / 2 if op == "mean" else tensor + tensor

    horovod = mock.Mock(allreduce=add_two_ranks, Average="mean", rank=lambda: 0, size=lambda: 2)
    modules = {"horovod": mock.Mock(tensorflow=horovod), "horovod.tensorflow": horovod}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict("sys.modules", modules))
        patches.enter_context(mock.patch("npu_bridge.hccl.hccl_ops.allreduce", add_two_ranks))
        patches.enter_context(mock.patch.object(reducers, "_has_hccl", lambda: True))
        value = tf.placeholder(tf.float16, [])
        mean = reducers.create_reducer(library, 0, 2).reduce(value, "mean", "gradient")
    with tf.Session() as session:
        result = session.run(mean, {value: 60000})
    assert (result.dtype, result) == (np.float16, 60000)
