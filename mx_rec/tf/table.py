"""The table that `create_table` returns."""

from typing import Optional

import numpy as np

from mx_rec.common.validation import make_argument_error
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.graphs import is_eager_program, isolated_scope
from mx_rec.tf.keys import compute_string_keys
from mx_rec.tf.ops.graph_state import GraphTable, get_graph_state
from mx_rec.tf.ops.graph_tables import add_graph_table
from mx_rec.tf.ops.table_variable import TableVariable, create_table_variable
from mx_rec.tf.types import Graph, tf


class Table(BaseTable):
    """An embedding table of a graph or of an eager program. Each rank stores the part that the sharding assigns to it.

    With `key_dtype=tf.string`, `get` and `assign` take strings as well as their fingerprints.
    """

    _eager_variable: Optional[TableVariable] = None

    @property
    def variable(self) -> TableVariable:
        """The table's handle in the default graph or in an eager program. It holds no rows.

        Gradients, the sparse optimizers, savers and initializers take it in place of an embedding matrix.
        """
        if self.graph is not None:
            graph_table = self._find_in_default_graph() or get_graph_state(self.graph).tables[self.unique_name]
            return graph_table.variable
        if self._eager_variable is None:
            with tf.init_scope():
                self._eager_variable = create_table_variable(self, [])
        return self._eager_variable

    def add_to_graph(self, graph: Graph) -> None:
        """Creates the table's variable in a graph.

        Args:
            graph: The graph that owns the table, or one that borrows it.
        """
        config = ConfigInitializer.get_instance()
        collections = [config.train_params_config.ascend_global_hashtable_collection]
        if graph is self.graph:
            collections.append(tf.GraphKeys.GLOBAL_VARIABLES)
        with isolated_scope(graph):
            variable = create_table_variable(self, collections)
        add_graph_table(graph, self, variable, config.use_dynamic_expansion)

    def get_graph_table(self) -> GraphTable:
        """Returns the table's state in the default graph. A function of an eager program gets one on first use.

        Raises:
            ValueError: If the table belongs to another graph.
        """
        graph_table = self._find_in_default_graph()
        if graph_table is not None:
            return graph_table
        if self.graph is None and is_eager_program():
            return add_graph_table(tf.get_default_graph(), self, self.variable, uses_addresses=False)
        owner = "an eager program" if self.graph is None else "another graph"
        raise ValueError(
            f"table {self.table_name!r} belongs to {owner}, as a variable would. Call create_table here, and copy "
            "the rows with Saver.restore, mx_rec.warm_start or assign()"
        )

    def _find_in_default_graph(self) -> Optional[GraphTable]:
        graph_table = get_graph_state().tables.get(self.unique_name)
        return graph_table if graph_table is not None and graph_table.table is self else None

    def _convert_keys(self, keys: object) -> np.ndarray:
        if self.key_dtype != tf.string:
            return super()._convert_keys(keys)
        strings = np.array(keys, object)
        if strings.size and all(isinstance(key, (str, bytes)) for key in strings.flat):
            return compute_string_keys(strings)
        try:
            return super()._convert_keys(keys)
        except ValueError:
            raise make_argument_error("keys", keys, "strings, or integers that fit in 64 bits") from None
