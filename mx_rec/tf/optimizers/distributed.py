"""`DistributedOptimizer`, which trains dense variables and tables on gradients that are averaged over the ranks."""

import re
import weakref
from typing import Any, Iterable, List, Optional, Sequence

from mx_rec.common.validation import make_argument_error
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.graphs import is_in_control_flow, isolated_scope, replace_input, require_graph_mode
from mx_rec.tf.ops.dense_collectives import add_initializer_broadcast, allreduce
from mx_rec.tf.optimizers.base import CustomizedOptimizer, SparseOptimizer
from mx_rec.tf.optimizers.gradients import build_train_op, find_graph_table
from mx_rec.tf.table_scope import get_dense_and_sparse_variable
from mx_rec.tf.types import GradientPair, Operation, Optimizer, Tensor, Variable, tf

_MOVING_AVERAGE_UPDATE = re.compile(r"(^|/)(AssignMovingAvg|AssignNewValue)")

_averaged_updates: "weakref.WeakSet[Operation]" = weakref.WeakSet()


def _average_moving_statistics() -> None:
    """Makes batch normalization's updates, which take a new value or a difference, use the mean over the ranks."""
    for update in tf.get_collection(tf.GraphKeys.UPDATE_OPS):
        op = getattr(update, "op", update)
        is_moving_average = op.type.startswith("Assign") and _MOVING_AVERAGE_UPDATE.search(op.name)
        if is_moving_average and not is_in_control_flow(op) and op not in _averaged_updates:
            with isolated_scope(op.graph):
                replace_input(op, 1, allreduce(op.inputs[1], "mean"))
            _averaged_updates.add(op)


class DistributedOptimizer(tf.train.Optimizer):
    """An optimizer for dense variables and tables together, on gradients that are averaged over the ranks.

    `compute_gradients` returns this rank's local gradients, and `apply_gradients` averages them. Whatever a program
    does in between, such as clipping, therefore cannot make the ranks' variables differ.

    Args:
        dense: An optimizer from `tf.compat.v1.train`, for the dense variables.
        sparse: An optimizer from `mx_rec.optimizers`, or a `CustomizedOptimizer`, for the tables.
        name: The name scope of the update.
    """

    def __init__(self, dense: Optimizer, sparse: Optimizer, name: str = "DistributedOptimizer") -> None:
        if not isinstance(dense, tf.train.Optimizer) or isinstance(dense, SparseOptimizer):
            raise make_argument_error("dense", dense, "a built-in optimizer from tf.compat.v1.train")
        if not isinstance(sparse, CustomizedOptimizer):
            raise make_argument_error("sparse", sparse, "an optimizer from mx_rec.optimizers, or a CustomizedOptimizer")
        super().__init__(False, name)
        self.dense = dense
        self.sparse: Optimizer = sparse

    def variables(self) -> List[Variable]:
        """Returns the dense variables of both optimizers."""
        return [*self.dense.variables(), *self.sparse.variables()]

    def compute_gradients(
        self, loss: Tensor, var_list: Optional[Sequence[Variable]] = None, *args: Any, **kwargs: Any
    ) -> List[GradientPair]:
        """Returns this rank's local (gradient, variable) pairs.

        Args:
            loss: The tensor to differentiate.
            var_list: The variables. The default is all trainable variables and tables of the default graph.
            *args: Passed to the dense optimizer's `compute_gradients`.
            **kwargs: Passed to the dense optimizer's `compute_gradients`.
        """
        if var_list is None:
            dense_variables, table_variables = get_dense_and_sparse_variable()
            var_list = dense_variables + table_variables
        return self.dense.compute_gradients(loss, var_list, *args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Iterable[GradientPair], global_step: Optional[Variable] = None, name: Optional[str] = None
    ) -> Operation:
        """Returns an op that averages the gradients over the ranks and applies them.

        It also makes the initializers of the existing global variables broadcast the values of rank 0.

        Args:
            grads_and_vars: The (gradient, variable) pairs of dense variables and tables.
            global_step: A variable to increment after the update.
            name: The name of the op. The default is the optimizer's name.

        Raises:
            RuntimeError: In an eager program.
            ValueError: If all gradients are None.
        """
        require_graph_mode("DistributedOptimizer, unlike mx_rec.keras.DistributedOptimizer and allreduce,")
        pairs = [(gradient, variable) for gradient, variable in grads_and_vars if gradient is not None]
        if not pairs:
            raise ValueError("grads_and_vars has no gradient for any variable")
        sparse_pairs = [pair for pair in pairs if find_graph_table(pair[1]) is not None]
        dense_pairs = [pair for pair in pairs if find_graph_table(pair[1]) is None]
        communicator = ConfigInitializer.get_instance().runtime.communicator
        with tf.name_scope(name, self.get_name()) as scope:
            if communicator.size > 1:  # one rank needs neither rewrite of the graph
                for variable in tf.global_variables():
                    add_initializer_broadcast(communicator, variable)
                _average_moving_statistics()
            # Even on one rank this makes slices dense, so that no optimizer's result depends on the rank count.
            mean_gradients = allreduce([gradient for gradient, _ in dense_pairs], "mean")
            mean_pairs = list(zip(mean_gradients, [variable for _, variable in dense_pairs]))
            updates = [self.dense.apply_gradients(mean_pairs)] if mean_pairs else []
            if sparse_pairs:
                updates.append(self.sparse.apply_gradients(sparse_pairs, average=True))
            return build_train_op(updates, global_step, scope)
