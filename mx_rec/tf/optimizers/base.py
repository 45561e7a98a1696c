"""The base classes of the optimizers for tables: `CustomizedOptimizer` for custom ones, and `SparseOptimizer`."""

import collections
import functools
from typing import Any, Callable, ClassVar, Counter, Dict, Iterable, List, Optional, Sequence, Tuple, Union

from mx_rec.common.patching import wrap_method
from mx_rec.common.validation import check_string
from mx_rec.numerics.optimizers import OptimizerConfig
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.eager import track_child
from mx_rec.tf.internals.graphs import is_eager_program
from mx_rec.tf.internals.optimizers import defines_sparse_update
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.math_ops import TensorFlowMathOps
from mx_rec.tf.ops.table_ops import build_updates
from mx_rec.tf.ops.tracing import FunctionCache, call_in_graph
from mx_rec.tf.optimizers.custom import apply_to_copies, get_unique_keys
from mx_rec.tf.optimizers.gradients import build_train_op, get_gradient_scale, group_gradients_by_table
from mx_rec.tf.table_scope import get_dense_and_sparse_variable
from mx_rec.tf.types import Gradient, GradientPair, Graph, Operation, Optimizer, Tensor, TensorLike, Variable, tf

LearningRate = Union[float, Tensor, Callable[[], TensorLike]]


def check_learning_rate(learning_rate: LearningRate, config: OptimizerConfig) -> LearningRate:
    """Returns a tensor or a callable unchanged, and a constant as a float that `config` allows."""
    if tf.is_tensor(learning_rate) or callable(learning_rate):
        return learning_rate
    return config.check_learning_rate(learning_rate)


def convert_to_scalar(value: Union[TensorLike, Callable[[], TensorLike]]) -> Tensor:
    """Returns `value`, or the result of calling it, as a float32 scalar."""
    return tf.reshape(tf.cast(value() if callable(value) else value, tf.float32), [])


class CustomizedOptimizer:
    """A mixin that lets an optimizer for dense variables train tables.

    In each step the optimizer updates a variable with the rows of that step's keys, and slots to match. The table
    stores the slots with the rows.
    """

    unique_name = ""
    base_name = ""
    name_counter: ClassVar[Counter[str]] = collections.Counter()
    _slot_num = 0
    _derivative = 1
    _has_builtin_rule: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Scripts list TensorFlow's class first among the bases, so an inherited method would never be called.
        if hasattr(cls, "apply_gradients") and not cls._has_builtin_rule:
            wrap_method(cls, "apply_gradients", apply_to_copies)

    def _get_name(self, name: str = "CustomizedOptimizer") -> None:
        """Sets `base_name` to `name`, and `unique_name` to `name` with a counter."""
        self.base_name = name
        self.unique_name = f"{name}_{CustomizedOptimizer.name_counter[name]}"
        CustomizedOptimizer.name_counter[name] += 1

    @property
    def slot_num(self) -> int:
        """The number of state vectors per key."""
        return self._slot_num

    @property
    def derivative(self) -> int:
        """1 if the update is linear in the gradient, and otherwise 2."""
        return self._derivative

    @staticmethod
    def sum_same_id_gradients(grad: Tensor, var: Variable, is_expansion: bool = False) -> Tuple[Tensor, Tensor]:
        """Returns one gradient per key, and the keys' row indices in `var`.

        Args:
            grad: The values of the gradient. They are already summed by key.
            var: The variable that the optimizer updates in place of the table.
            is_expansion: Accepted for Ascend mx_rec's scripts; it has no effect.
        """
        table = ConfigInitializer.get_instance().sparse_embed_config.get_table_instance(var)
        return grad, get_unique_keys(table.table_name)

    @staticmethod
    def _process_grad_value_mask(var: Variable, grad_value: Tensor) -> Tensor:
        """Returns `grad_value`, because padding keys never reach an optimizer."""
        return grad_value

    def get_slot_init_values(self) -> Optional[Sequence[float]]:
        """Returns the initial value of each slot, in order of creation, or None to use the slots' initializers."""
        return None


def control_update_op_decorator(apply_sparse: Callable[..., Operation]) -> Callable[..., Operation]:
    """Returns `apply_sparse`, because rows and state are always loaded before an optimizer's ops run."""
    return apply_sparse


class _ScalarVariables:
    """The graph component with the variables of each optimizer's scalar state, by their names."""

    def __init__(self) -> None:
        self.by_optimizer: Dict[Optimizer, Dict[str, Variable]] = {}


def get_optimizer_variables(graph: Graph) -> List[Variable]:
    """Returns the dense variables of all sparse optimizers in `graph`."""
    by_optimizer = get_graph_state(graph).get_component(_ScalarVariables).by_optimizer
    return [variable for scalars in by_optimizer.values() for variable in scalars.values()]


class SparseOptimizer(tf.train.Optimizer, CustomizedOptimizer):
    """An optimizer that applies the update rule of an `OptimizerConfig` in the tables' kernels.

    Among the bases of a subclass it precedes the matching TensorFlow optimizer, which stores the learning rate.

    Args:
        *args: The positional arguments of that TensorFlow optimizer.
        config: The update rule and its settings.
        name: The name scope of the optimizer's ops and variables.
        **kwargs: The keyword arguments of that TensorFlow optimizer.
    """

    _has_builtin_rule = True

    def __init__(self, *args: Any, config: OptimizerConfig, name: str, **kwargs: Any) -> None:
        super().__init__(*args, name=check_string("name", name, 200), **kwargs)
        self._optimizer_config = config
        self._eager_functions: FunctionCache = {}
        self._eager_scalars: Dict[str, Variable] = {}
        ConfigInitializer.get_instance().optimizer_config.optimizer_instance = self
        if is_eager_program():  # now, so that a checkpoint that is restored before the first step includes them
            self._get_or_create_scalars()

    @property
    def slot_num(self) -> int:
        return len(self._optimizer_config.get_initial_state())

    @property
    def derivative(self) -> int:
        return 2 if self.slot_num else 1

    def create_state(self, table: BaseTable) -> None:
        """Gives a table this optimizer's state, which it would otherwise get when the first update is built.

        Args:
            table: A table that has no optimizer state, or already has this one.
        """
        table.storage.require_optimizer_state(self._optimizer_config.get_initial_state())

    def compute_gradients(
        self, loss: Tensor, var_list: Optional[Sequence[Variable]] = None, *args: Any, **kwargs: Any
    ) -> List[GradientPair]:
        """Returns this rank's (gradient, variable) pairs. The indices of a table's gradient are its distinct keys.

        Args:
            loss: The tensor to differentiate.
            var_list: The tables' variables. The default is all tables of the default graph.
            *args: Passed to `tf.train.Optimizer.compute_gradients`.
            **kwargs: Passed to `tf.train.Optimizer.compute_gradients`.
        """
        variables = get_dense_and_sparse_variable()[1] if var_list is None else var_list
        return super().compute_gradients(loss, variables, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert()
    def apply_gradients(
        self,
        grads_and_vars: Iterable[GradientPair],
        global_step: Optional[Variable] = None,
        name: Optional[str] = None,
        *,
        average: bool = False,
    ) -> Operation:
        """Returns an op that combines each key's gradients over the ranks, and updates the key once.

        Args:
            grads_and_vars: The (gradient, variable) pairs of tables.
            global_step: A variable to increment after the update.
            name: The name of the op. The default is the optimizer's name.
            average: Whether a key's gradient is the mean over the ranks, regardless of its table's setting.

        Raises:
            ValueError: If a variable is not a table's, or no table has a gradient.
        """
        if self._has_custom_update():
            apply_gradients = tf.train.Optimizer.apply_gradients
            return apply_to_copies(apply_gradients, self, grads_and_vars, global_step, name, average=average)
        pairs = list(grads_and_vars)
        gradients = [gradient for gradient, _ in pairs]
        targets = [target for _, target in pairs]
        with tf.name_scope(name, self.get_name()) as scope:
            scalars = self._get_or_create_scalars()
            hyperparameters = self._build_hyperparameters(scalars)
            build = functools.partial(self._build_updates, targets, average)
            cache_key = (average, *map(id, targets))
            updates = call_in_graph(self._eager_functions, cache_key, build, gradients, hyperparameters)
            with tf.control_dependencies(updates):
                for scalar_name, value in self._optimizer_config.advance_scalars(scalars).items():
                    updates.append(scalars[scalar_name].assign(value, read_value=False))
            return build_train_op(updates, global_step, scope)

    def _has_custom_update(self) -> bool:
        """Returns whether a subclass overrides the arithmetic with a sparse update method."""
        classes = type(self).__mro__
        return any(map(defines_sparse_update, classes[: classes.index(SparseOptimizer)]))

    def _read_learning_rate(self) -> LearningRate:
        """Returns the TensorFlow optimizer's attribute, which a loss-scaling wrapper may have changed."""
        return self._learning_rate

    def _get_scalars(self) -> Dict[str, Variable]:
        """Returns the variables of the scalar state that exist in the default graph or the eager program."""
        if is_eager_program():
            return self._eager_scalars
        return get_graph_state().get_component(_ScalarVariables).by_optimizer.setdefault(self, {})

    def _get_or_create_scalars(self) -> Dict[str, Variable]:
        initial_values = self._optimizer_config.get_initial_scalars()
        if not initial_values:
            return {}
        scalars = self._get_scalars()
        if not scalars:
            with tf.init_scope():
                for name, value in initial_values.items():
                    scalars[name] = tf.Variable(value, trainable=False, name=name, dtype=tf.float32, use_resource=True)
                    if tf.executing_eagerly():
                        track_child(self, scalars[name], name)
        return scalars

    def _build_hyperparameters(self, scalars: Dict[str, Variable]) -> Tensor:
        """Returns the hyperparameters of the update rule for the current step, as a float32 vector."""
        learning_rate = convert_to_scalar(self._read_learning_rate())
        values = self._optimizer_config.compute_hyperparameters(TensorFlowMathOps(), learning_rate, scalars)
        return tf.stack([value if value is learning_rate else convert_to_scalar(value) for value in values])

    def _build_updates(
        self, targets: List[Variable], average: bool, gradients: List[Gradient], hyperparameters: Tensor
    ) -> List[Operation]:
        table_gradients = group_gradients_by_table(zip(gradients, targets))
        rule = self._optimizer_config.get_update_rule()
        initial_values = [value for _, value in self._optimizer_config.get_initial_state()]
        scales = {table: get_gradient_scale(table, average) for table in table_gradients}
        # The update op takes the gradient's scale, followed by the rule's hyperparameters.
        vectors = {scale: tf.concat([[scale], hyperparameters], 0) for scale in set(scales.values())}
        for table in table_gradients:
            table.storage.register_update_rule(rule, initial_values)
        updates = build_updates(table_gradients, rule, {table: vectors[scale] for table, scale in scales.items()})
        # A tf.function runs its stateful ops in program order, and cannot return an op.
        return [] if is_eager_program() else updates
