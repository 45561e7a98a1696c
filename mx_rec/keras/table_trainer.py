"""A layer's sparse optimizer, with its step count and a learning rate that may follow the model optimizer's."""

import math
import weakref
from typing import Any, Dict, Mapping, NamedTuple, Optional, Tuple, Type, Union

import numpy as np

from mx_rec.common.validation import check_number
from mx_rec.keras import serialization
from mx_rec.keras.internals import WeightStore, get_backend_variable, get_learning_rate_variable, is_initialized, keras
from mx_rec.numerics.optimizers import DEFAULT_LEARNING_RATE
from mx_rec.tf.optimizers import builtin
from mx_rec.tf.optimizers.base import SparseOptimizer
from mx_rec.tf.table import Table
from mx_rec.tf.types import IndexedSlices, TensorLike, Variable, tensorflow, tf

LearningRate = Union[float, keras.optimizers.schedules.LearningRateSchedule, None]


class _OptimizerChoice(NamedTuple):
    optimizer_class: Type[SparseOptimizer]
    default_options: Mapping[str, float]  # only those in which Keras's default differs from the class's


_KERAS_ADAGRAD_DEFAULTS = {"initial_accumulator_value": 0.1}
# A layer's config stores these names.
OPTIMIZERS = {
    "adam": _OptimizerChoice(builtin.CustomizedLazyAdam, {}),
    "adamw": _OptimizerChoice(builtin.CustomizedAdamW, {}),
    "adagrad": _OptimizerChoice(builtin.CustomizedAdagrad, _KERAS_ADAGRAD_DEFAULTS),
    "rowwise_adagrad": _OptimizerChoice(builtin.CustomizedRowwiseAdagrad, _KERAS_ADAGRAD_DEFAULTS),
    "sgd": _OptimizerChoice(builtin.CustomizedGradientDescent, {}),
    "ftrl": _OptimizerChoice(builtin.CustomizedFtrl, {}),
}

_initial_rates: "weakref.WeakKeyDictionary[keras.Optimizer, float]" = weakref.WeakKeyDictionary()


def _read_learning_rate(optimizer: keras.Optimizer) -> Optional[float]:
    """Returns the learning rate of `optimizer`, or None if it is not a variable that can be read now."""
    variable = get_learning_rate_variable(optimizer)
    with tf.init_scope():
        is_readable = variable is not None and tf.executing_eagerly() and is_initialized(variable)
        return float(get_backend_variable(variable).numpy()) if is_readable else None


def _has_taken_steps(optimizer: keras.Optimizer) -> bool:
    """Distinguishes a loaded optimizer from a new one with the same learning rate."""
    with tf.init_scope():
        return is_initialized(optimizer.iterations) and bool(optimizer.iterations.numpy())


def record_initial_rate(optimizer: keras.Optimizer) -> None:
    """Records the current learning rate as the initial one, unless `optimizer` is built and has one already."""
    if not (optimizer.built and optimizer in _initial_rates):
        learning_rate = _read_learning_rate(optimizer)
        if learning_rate is not None:
            _initial_rates[optimizer] = learning_rate


class _LearningRateTracker:
    """Tracks the factor by which the model optimizer's learning rate has changed, also across a save and load."""

    def __init__(self) -> None:
        self._optimizer: Optional[weakref.ref[keras.Optimizer]] = None
        self._loaded_rates: Optional[Tuple[float, float]] = None

    def compute_factor(self, optimizer: keras.Optimizer) -> TensorLike:
        """Returns the current learning rate of `optimizer` divided by its initial one, or 1 if that is undefined."""
        if optimizer not in _initial_rates:
            record_initial_rate(optimizer)
        if self._loaded_rates is not None:
            # `load_model` constructs the optimizer with the learning rate that it had when it was saved.
            initial_rate, saved_rate = self._loaded_rates
            if _initial_rates.get(optimizer) == saved_rate and _has_taken_steps(optimizer):
                _initial_rates[optimizer] = initial_rate
            self._loaded_rates = None
        self._optimizer = weakref.ref(optimizer)
        variable = get_learning_rate_variable(optimizer)
        if variable is None or not _initial_rates.get(optimizer):
            return 1.0
        return tf.cast(variable, tf.float32) / _initial_rates[optimizer]

    def get_rates(self) -> Optional[Tuple[float, float]]:
        """Returns the initial and the current learning rate of the model's optimizer, for saving."""
        optimizer = None if self._optimizer is None else self._optimizer()
        if self._loaded_rates is not None or optimizer is None or optimizer not in _initial_rates:
            return self._loaded_rates
        current_rate = _read_learning_rate(optimizer)
        return None if current_rate is None else (_initial_rates[optimizer], current_rate)

    def load_rates(self, initial_rate: float, saved_rate: float) -> None:
        self._loaded_rates = (initial_rate, saved_rate)


class TableTrainer(tensorflow.Module):
    """The optimizer of one layer's table.

    Args:
        table: The table to train.
        optimizer_name: A key of `OPTIMIZERS`.
        learning_rate: A number or a schedule. With None the learning rate follows the model optimizer's, until
            something else assigns `rate`.
        optimizer_options: The optimizer's other arguments.
    """

    def __init__(
        self, table: Table, optimizer_name: str, learning_rate: LearningRate, optimizer_options: Dict[str, Any]
    ) -> None:
        schedule: Optional[keras.optimizers.schedules.LearningRateSchedule] = None
        if learning_rate is None:
            initial_rate = DEFAULT_LEARNING_RATE
        elif isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule):
            schedule = learning_rate
            initial_rate = learning_rate(0)
        else:
            initial_rate = check_number("learning_rate", learning_rate, 0)
        optimizer_class, default_options = OPTIMIZERS[optimizer_name]
        # `tf.train.Checkpoint` stores the names of the public attributes.
        self.table = table
        self.schedule = schedule
        self.rate = tensorflow.Variable(initial_rate, False, dtype=tf.float32)
        # The last value that `follow_optimizer` assigned to `rate`, or NaN once something else has assigned it.
        self.followed_rate = (
            tensorflow.Variable(initial_rate, False, dtype=tf.float32) if learning_rate is None else None
        )
        self.steps = tensorflow.Variable(0, False, dtype=tf.int64)
        self.optimizer = optimizer_class(self.rate, **{**default_options, **optimizer_options})
        self.optimizer.create_state(table)
        self._tracker = _LearningRateTracker()

    def apply_gradient(self, gradient: IndexedSlices) -> None:
        """Updates the table's rows, and counts one step."""
        if self.schedule is not None:
            self.rate.assign(self.schedule(self.steps))
        self.optimizer.apply_gradients([(gradient, self.table.variable)])
        self.steps.assign_add(1)

    def follow_optimizer(self, model_optimizer: keras.Optimizer) -> None:
        """Scales the default learning rate by the factor by which that of `model_optimizer` has changed."""
        if self.followed_rate is not None:
            is_following = tf.equal(self.rate, self.followed_rate)
            scaled_rate = DEFAULT_LEARNING_RATE * self._tracker.compute_factor(model_optimizer)
            self.rate.assign(tf.where_v2(is_following, scaled_rate, self.rate))
            self.followed_rate.assign(tf.where_v2(is_following, scaled_rate, math.nan))

    def set_learning_rate(self, learning_rate: float) -> None:
        """Assigns the learning rate, which then no longer follows the model optimizer's."""
        if self.schedule is not None:
            raise TypeError("learning_rate cannot be set on a layer that was created with a LearningRateSchedule")
        self.rate.assign(learning_rate)
        if self.followed_rate is not None:
            self.followed_rate.assign(math.nan)

    def get_step_variables(self) -> Dict[str, Variable]:
        """Returns the variables that depend on the step count, by stored name. They belong with the table's state."""
        variables = {serialization.STEP_COUNT_KEY: self.steps}
        for index, variable in enumerate(self.optimizer.variables()):
            variables[serialization.OPTIMIZER_VARIABLE_KEY.format(index=index)] = variable
        return variables

    def _get_saved_variables(self) -> Dict[str, Variable]:
        variables = {**self.get_step_variables(), serialization.LEARNING_RATE_KEY: self.rate}
        if self.followed_rate is not None:
            variables[serialization.FOLLOWED_RATE_KEY] = self.followed_rate
        return variables

    def save_state(self, store: WeightStore) -> None:
        for name, variable in self._get_saved_variables().items():
            store[name] = variable.numpy()
        model_rates = self._tracker.get_rates()
        if model_rates is not None:
            store[serialization.MODEL_RATES_KEY] = np.array(model_rates)

    def load_state(self, store: WeightStore) -> None:
        names = set(store.keys())
        for name, variable in self._get_saved_variables().items():
            if name in names:
                variable.assign(np.asarray(store[name]))
        has_only_rate = serialization.LEARNING_RATE_KEY in names and serialization.FOLLOWED_RATE_KEY not in names
        if self.followed_rate is not None and has_only_rate:
            self.followed_rate.assign(DEFAULT_LEARNING_RATE)  # any other saved learning rate was set explicitly
        if serialization.MODEL_RATES_KEY in names:
            self._tracker.load_rates(*np.asarray(store[serialization.MODEL_RATES_KEY]).tolist())
