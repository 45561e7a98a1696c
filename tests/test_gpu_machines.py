"""Whole programs on machines with mock GPUs. Each test starts new processes, because a GPU choice cannot be undone."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from helpers import build_training, create_dataset, create_test_table, run_to_end
from mock_gpu import get_gpu_usage, run_on_mock_gpus
from workloads import create_reference, train_reference

import mx_rec
from mx_rec.tf.internals.estimators import HAS_ESTIMATORS

requires_eager = pytest.mark.skipif(tf.__version__.startswith("1."), reason="eager programs need TensorFlow 2")
BATCHES = np.random.RandomState(0).randint(20, size=(2, 4, 3))  # [rank, step, id]


def get_cache_device():
    return mx_rec.ConfigInitializer.get_instance().device


def run_dense_op(config=None, device=None):
    with tf.Graph().as_default():
        create_dataset([[1]])  # TensorFlow 2 starts its eager context when a graph gets a function
        with tf.device(device):
            value = tf.placeholder(tf.float32, [])
            square = tf.square(value)
        with tf.Session(config=config) as session:
            assert session.run(square, {value: 3}) == 9


def train_through_device_prefetch(rank, transformation, use_modifier, config=None):
    """Rank 1 has one batch fewer than rank 0."""
    with tf.Graph().as_default():
        iterator = tf.data.make_initializable_iterator(create_dataset(BATCHES[rank, : 4 - rank]).apply(transformation))
        table = create_test_table()
        train = build_training(table, iterator.get_next())[1]
        if use_modifier:
            mx_rec.modify_graph_and_start_emb_cache()
        with tf.Session(config=config) as session:
            session.run([tf.global_variables_initializer(), iterator.initializer])
            return len(run_to_end(session, train)), table.items()


def test_graph_programs_on_two_ranks_train_on_separate_gpus():
    def run_programs(rank):
        tf.disable_eager_execution()
        mx_rec.init()
        assert get_cache_device() == "/device:GPU:0"
        config_without_grappler = tf.ConfigProto()
        config_without_grappler.graph_options.rewrite_options.disable_meta_optimizer = True
        programs = [
            (tf.data.experimental.prefetch_to_device("/GPU:0"), True),
            (tf.data.experimental.copy_to_device("/GPU:0"), False),
            (lambda dataset: dataset, False, config_without_grappler),
        ]
        results = [train_through_device_prefetch(rank, *program) for program in programs]
        run_dense_op(tf.ConfigProto(gpu_options=tf.GPUOptions(visible_device_list=str(rank))))
        run_dense_op(device=f"/GPU:{rank}")
        assert tf.test.is_gpu_available()
        with pytest.raises(RuntimeError, match="set_visible_devices before init"):
            run_dense_op(tf.ConfigProto(gpu_options=tf.GPUOptions(visible_device_list=str(1 - rank))))
        return results, get_gpu_usage()

    results, usages = zip(*run_on_mock_gpus(run_programs, gpu_count=2, ranks=2))
    assert [(usage.created, usage.used) for usage in usages] == [({0}, {0}), ({1}, {1})]
    assert all("ResourceScatterUpdate" in usage.ops for usage in usages)
    reference = create_reference()
    for step in BATCHES[:, :3].swapaxes(0, 1):
        train_reference(reference, step)
    for program_results in zip(*results):
        step_counts, items = zip(*program_results)
        assert step_counts == (3, 3)
        reference.assert_items_match(*items)


def test_pooled_lookup_without_ids_passes_no_empty_queries_to_searchsorted():
    def run_program(rank):
        tf.disable_eager_execution()
        mx_rec.init()
        ids = tf.sparse_placeholder(tf.int64, [None, None])
        rows = mx_rec.sparse_lookup(create_test_table(), ids, combiner="sum")
        with tf.Session() as session:
            no_ids = tf.SparseTensorValue(np.zeros([0, 2], np.int64), np.zeros([0], np.int64), [2, 1])
            return session.run(rows, {ids: no_ids}).tolist(), get_gpu_usage()

    ((rows, usage),) = run_on_mock_gpus(run_program)
    assert rows == [[0, 0, 0]] * 2
    assert "UpperBound" in usage.ops and usage.empty_inputs.isdisjoint([("UpperBound", 1), ("LowerBound", 1)])


@pytest.mark.skipif(not HAS_ESTIMATORS, reason="Estimators ended with TensorFlow 2.15")
def test_estimators_on_two_ranks_train_on_separate_gpus(tmp_path):
    def model_fn(features, mode):
        rows, train = build_training(create_test_table(name="items"), features)
        step = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.reduce_sum(rows), train_op=tf.group(train, step))

    def run_program(rank):
        mx_rec.init()
        tf.estimator.Estimator(model_fn, str(tmp_path)).train(lambda: create_dataset(BATCHES[rank]))
        return get_gpu_usage()

    usages = run_on_mock_gpus(run_program, gpu_count=2, ranks=2)
    assert [(usage.created, usage.used) for usage in usages] == [({0}, {0}), ({1}, {1})]


def test_init_with_more_ranks_than_gpus_shares_them_with_memory_growth():
    def run_program(rank):
        mx_rec.init()
        run_dense_op(tf.ConfigProto())
        return get_cache_device(), get_gpu_usage()

    devices, usages = zip(*run_on_mock_gpus(run_program, gpu_count=2, ranks=3))
    assert devices == (None, None, None)
    assert [(usage.created, usage.preallocated) for usage in usages] == [({0}, set()), ({1}, {1}), ({0}, set())]


@pytest.mark.slow(sample_every=3)
@pytest.mark.parametrize(
    ("choice", "expected_gpus"), [("first_gpu", [0, 1]), ("visible_devices", [2, 1]), ("device_index", [2, 1])]
)
def test_init_with_gpu_selected_by_program_uses_only_that_gpu(choice, expected_gpus):
    def run_program(rank):
        if choice == "visible_devices":
            config = tf.config.experimental
            config.set_visible_devices(config.list_physical_devices("GPU")[2 - rank], "GPU")
        device = {"first_gpu": "/GPU:0", "device_index": f"/GPU:{2 - rank}"}.get(choice)
        mx_rec.init(device=device)
        run_dense_op(tf.ConfigProto())
        devices = [get_cache_device()]
        mx_rec.terminate_config_initializer()
        mx_rec.init(device=device)
        run_dense_op()
        return [*devices, get_cache_device()], get_gpu_usage().created

    assert run_on_mock_gpus(run_program, gpu_count=3, ranks=2) == [
        (["/device:GPU:0"] * 2, {gpu}) for gpu in expected_gpus
    ]


@requires_eager
@pytest.mark.parametrize("first_call", ["eager_op", "is_gpu_available"])
def test_eager_programs_that_start_tensorflow_before_init_compute_on_separate_gpus(first_call):
    def run_program(rank):
        if first_call == "eager_op":
            tensorflow.data.Dataset.range(1)
        else:
            tf.test.is_gpu_available()
        mx_rec.init(device="host")
        table = create_test_table()
        weights = tensorflow.Variable(np.ones([3, 1], np.float32))
        score = tensorflow.function(lambda ids: tf.matmul(mx_rec.sparse_lookup(table, ids, is_train=False), weights))
        dataset = tensorflow.data.Dataset.from_tensor_slices(BATCHES[rank])
        assert len([score(ids) for ids in mx_rec.prefetch(dataset)]) == 4
        return weights.device[-5:], get_gpu_usage()

    devices, usages = zip(*run_on_mock_gpus(run_program, gpu_count=2, ranks=2))
    assert "MatMul" in usages[1].ops and 1 in usages[1].used and usages[0].used == {0}
    assert devices == ("GPU:0", "GPU:1")


@requires_eager
def test_keras_layers_without_init_use_separate_gpus():
    def run_program(rank):
        import keras

        model = keras.Sequential([mx_rec.keras.Embedding(4, "sum"), keras.layers.Dense(1)])
        model(BATCHES[rank])
        return get_gpu_usage()

    usages = run_on_mock_gpus(run_program, gpu_count=2, ranks=2)
    assert [(usage.created, usage.used) for usage in usages] == [({0}, {0}), ({1}, {1})]
