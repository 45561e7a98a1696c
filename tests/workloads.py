"""Inputs and expected values that the unit tests and the TensorFlow tests share. It imports no framework."""

import contextlib
import logging
from typing import NamedTuple

import numpy as np
from reference import ReferenceTable, sum_by_key

EDGE_CASE_KEYS = [0, -2, 2**63 - 1, -(2**63), 7, 7 + 2**32, 7 + 2**33, 7 + 2**62, -7]
# The optimizer's module in mx_rec, and the arguments of its `create_hash_optimizer`.
OPTIMIZERS = {
    "sgd": ("gradient_descent", {"learning_rate": 0.05}),
    "sgd_with_decay": ("gradient_descent", {"learning_rate": 0.05, "weight_decay": 0.01}),
    "adagrad": ("adagrad", {"learning_rate": 0.1}),
    "adagrad_from_zero": ("adagrad", {"learning_rate": 0.1, "initial_accumulator_value": 0.0, "epsilon": 0.01}),
    "adam": ("lazy_adam", {"learning_rate": 0.02}),
    "adamw": ("adamw", {"learning_rate": 0.02, "weight_decay": 0.5}),
    "rowwise_adagrad": ("rowwise_adagrad", {"learning_rate": 0.1}),
    "ftrl": ("ftrl", {"learning_rate": 0.1}),
    "ftrl_regularized": (
        "ftrl",
        {
            "learning_rate": 0.1,
            "learning_rate_power": -0.4,
            "l1_regularization_strength": 0.7,
            "l2_regularization_strength": 0.2,
            "l2_shrinkage_regularization_strength": 0.1,
        },
    ),
}


class PolicyCase(NamedTuple):
    """The admission, eviction and lookup options of a test case. 0 disables an option."""

    alpha: float = 1
    beta: float = 0
    threshold: float = 0
    decay: float = 1
    eviction_fraction: float = 0
    time_to_live: int = 0
    has_timestamps: bool = False
    max_keys: int = 0
    order: str = "lru"
    default_value: float = 0
    padding_keys: tuple = ()


POLICIES = {
    "none": PolicyCase(),
    "admission": PolicyCase(alpha=2, threshold=7, default_value=0.25),
    "expiry_in_steps": PolicyCase(time_to_live=2, padding_keys=(0, 3)),
    "admission_and_expiry": PolicyCase(threshold=3, time_to_live=25, has_timestamps=True),
    "show_click": PolicyCase(alpha=0.5, beta=2, threshold=3, decay=0.9, eviction_fraction=0.3),
    "lru": PolicyCase(max_keys=13),
    "lfu_with_admission": PolicyCase(threshold=2, max_keys=20, order="lfu", default_value=-1),
    "all_at_once": PolicyCase(
        beta=1, threshold=2, decay=0.5, eviction_fraction=0.2, time_to_live=4, max_keys=22, padding_keys=(1,)
    ),
}


def build_initial_row(dim):
    return np.linspace(-0.5, 0.25, dim).astype(np.float32)


def create_reference(dim=3, optimizer="adam"):
    module, hyperparameters = OPTIMIZERS[optimizer]
    return ReferenceTable(build_initial_row(dim), module, **hyperparameters)


def compute_gradient(ids, rows):
    """Returns the gradient of `helpers.build_loss`, which depends on the key, the column and the row."""
    return np.asarray(ids % 5)[..., None] / 8 + np.linspace(0.5, 1, rows.shape[-1]) + rows / 10


def train_reference(reference, all_ids, scale=1.0):
    """Runs one step on the ids of all lookups and ranks, and returns the rows that each lookup read."""
    all_ids = [np.asarray(ids, np.int64) for ids in all_ids]
    all_rows = [reference.look_up(ids) for ids in all_ids]
    gradients = sum_by_key((ids, scale * compute_gradient(ids, rows)) for ids, rows in zip(all_ids, all_rows))
    reference.apply_gradients(gradients)
    return all_rows


def generate_examples(seed, rank_count, step_count, batch_size, keys):
    """Returns [rank, step, example, (click, timestamp, *ids)], with 3 ids that favor the first of `keys`."""
    random = np.random.RandomState(seed)
    shape = (rank_count, step_count, batch_size)
    ids = np.array(keys)[(random.random_sample((*shape, 3)) ** 2 * len(keys)).astype(int)]
    timestamps = 10 * np.arange(step_count)[:, None] + random.randint(1, 25, shape)
    return np.concatenate([np.stack([random.randint(2, size=shape), timestamps], -1), ids], -1)


@contextlib.contextmanager
def capture_log():
    """Yields a list that collects the messages of the mx_rec logger."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("mx_rec").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("mx_rec").removeHandler(handler)
