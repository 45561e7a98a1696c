"""`Placement`, the interface that builds a table's fetches and updates for the memory that holds its rows."""

import abc
from typing import List, NamedTuple, Optional, Sequence

from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.storage.batch_plan import AccessMode
from mx_rec.tf.ops.bridge import Handler, OpBinding
from mx_rec.tf.ops.graph_state import GraphTable
from mx_rec.tf.ops.pooling import Bags
from mx_rec.tf.types import DType, IndexedSlices, Operation, Tensor


class FetchSpec(NamedTuple):
    """The inputs of one lookup's fetch.

    Attributes:
        name: The lookup's name.
        plan: Of this rank's ids.
        count_outputs: Empty, or after a count the plan to fetch by. With several ranks that is the receive plan, and
            the offset of each rank's keys in it follows.
        is_train: Whether absent keys are created.
        default_row: For keys without a row; None for zeros.
        bags: Set if the rows are pooled.
    """

    name: str
    plan: Tensor
    count_outputs: List[Tensor]
    is_train: bool
    default_row: Optional[Tensor]
    bags: Optional[Bags]

    @property
    def counted_plan(self) -> Tensor:
        """The plan, as a tensor that waits for the count if there is one."""
        return self.count_outputs[0] if self.count_outputs else self.plan

    @property
    def access_mode(self) -> AccessMode:
        return AccessMode.TRAIN if self.is_train else AccessMode.EVALUATE


class FetchOps(NamedTuple):
    """What a placement has built for one lookup.

    Attributes:
        op: Outputs the rows, and has the gradient "MxRecFetch". Its last input is the table's gradient sink.
        binding: Of a host op that runs whenever `op` does.
        receive_plan: For a training lookup with several ranks.
    """

    op: Operation
    binding: OpBinding
    receive_plan: Optional[Tensor]


class UpdateSpec(NamedTuple):
    """The inputs of one table's update.

    Attributes:
        table: The table.
        plan: Of this rank's keys.
        gradient: Has one float32 entry per key of `plan`.
        hyperparameters: The gradient scale, followed by the rule's hyperparameters.
    """

    table: GraphTable
    plan: Tensor
    gradient: IndexedSlices
    hyperparameters: Tensor


class Placement(abc.ABC):
    """Builds the ops that access rows, in host memory or in a device cache. An implementation has no state."""

    @abc.abstractmethod
    def get_plan_inputs(self, ids: Tensor, bags: Optional[Bags]) -> List[Tensor]:
        """Returns the tensors from which a lookup's plan is made.

        Args:
            ids: The lookup's int64 ids.
            bags: Their partition, if the rows are pooled.
        """

    @abc.abstractmethod
    def build_fetch(self, table: GraphTable, fetch: FetchSpec) -> FetchOps:
        """Builds the ops that read a lookup's rows, from other ranks if necessary.

        Args:
            table: The table to read.
            fetch: The lookup's inputs.
        """

    @abc.abstractmethod
    def build_pooling(self, table: GraphTable, fetched: Tensor, ids: Tensor, bags: Bags, plan: Tensor) -> Tensor:
        """Returns one pooled row per bag.

        Args:
            table: The table that was read.
            fetched: The output of `build_fetch`'s op.
            ids: The lookup's flat ids.
            bags: Their partition.
            plan: The lookup's plan.
        """

    @abc.abstractmethod
    def build_gradient_sums(
        self, table: GraphTable, plan: Tensor, keys: Tensor, gradients: Tensor, bags: Optional[Bags]
    ) -> Tensor:
        """Returns one float32 gradient per key.

        Args:
            table: The table that was read.
            plan: Maps ids to keys.
            keys: The unique keys of `plan`.
            gradients: Of the output of `build_fetch`'s op; without `bags` one per id.
            bags: The lookup's, if it pools.
        """

    @abc.abstractmethod
    def build_updates(self, updates: Sequence[UpdateSpec], rule: UpdateRule) -> List[Operation]:
        """Returns one op per table that applies its gradient, on the keys' owners if there are several ranks.

        Args:
            updates: One per table. They share one exchange.
            rule: The optimizer's arithmetic.
        """

    @abc.abstractmethod
    def build_storage_op(
        self, table: GraphTable, op_type: str, handler: Handler, inputs: Sequence[Tensor], output_types: Sequence[DType]
    ) -> List[Tensor]:
        """Builds a host op whose handler may call any method of the table's storage, and returns its outputs.

        Args:
            table: The table whose storage it calls.
            op_type: Its TensorFlow type.
            handler: Does the work. It must hold no tensor.
            inputs: Its inputs.
            output_types: The dtypes of its outputs.
        """
