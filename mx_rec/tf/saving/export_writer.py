"""Writes the tables and the dense variables of a SavedModel, and adds its graph to a builder."""

import contextlib
import copy
import itertools
import os
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from mx_rec.checkpoint import files, staging
from mx_rec.checkpoint.background import PrefetchIterator
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.row_export import count_exported_rows
from mx_rec.common.log import logger
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.tf.saving.export_graph import ExportedSubgraph
from mx_rec.tf.saving.export_table import Columns, create_blank_row, get_variable_name, iterate_local_columns
from mx_rec.tf.saving.gfile import translate_tf_errors
from mx_rec.tf.types import Graph, Session, Tensor, TensorLike, tf

_SHARD_BYTES = 32 << 20

SignatureDef = Any  # the protocol buffer
Signatures = Dict[str, SignatureDef]


def _create_cpu_session() -> Session:
    return tf.Session(config=tf.ConfigProto(device_count={"GPU": 0}))


def _concatenate_blocks(blocks: List[Columns]) -> Columns:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _merge_small_blocks(blocks: Iterable[Columns]) -> Iterator[Columns]:
    """Yields the rows of `blocks` in blocks of at least `_SHARD_BYTES`, except for the last, and none that is empty."""
    buffered_blocks: List[Columns] = []
    byte_count = 0
    for block in blocks:
        buffered_blocks.append(block)
        byte_count += sum(values.nbytes for values in block.values())
        if byte_count >= _SHARD_BYTES:
            merged_block = _concatenate_blocks(buffered_blocks)
            buffered_blocks.clear()  # frees them while the merged block is written
            byte_count = 0
            yield merged_block
    if byte_count:
        yield _concatenate_blocks(buffered_blocks)


class _ShardWriter:
    """Writes slices of variables as small TensorFlow checkpoints, which are later merged without being read.

    Attributes:
        shard_prefixes: The prefixes of the checkpoints that it has written.
    """

    def __init__(self, base_prefix: str) -> None:
        self._base_prefix = base_prefix
        self.shard_prefixes: List[str] = []

    def write_shard(self, values: Dict[str, np.ndarray], slice_specs: Sequence[str] = ()) -> None:
        """Writes `values`, which are keyed by variable name. Without `slice_specs`, each is a whole variable."""
        prefix = f"{self._base_prefix}-{len(self.shard_prefixes)}"
        self.shard_prefixes.append(prefix)
        with tf.Graph().as_default(), tf.device("/device:CPU:0"), translate_tf_errors(prefix, "write"):
            placeholders = [tf.placeholder(tf.as_dtype(value.dtype)) for value in values.values()]
            save_op = tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=list(values),
                shape_and_slices=slice_specs or [""] * len(placeholders),
                tensors=placeholders,
            )
            with _create_cpu_session() as session:
                session.run(save_op, dict(zip(placeholders, values.values())))

    def write_rows(self, table_name: str, blocks: Iterable[Columns], start_row: int, total_row_count: int) -> int:
        """Writes `blocks` as consecutive rows of a table's variables. Returns the index after the last row."""
        for columns in _merge_small_blocks(blocks):
            row_count = len(columns["keys"])
            slice_specs = []
            for values in columns.values():
                full_shape = " ".join(map(str, (total_row_count, *values.shape[1:])))
                slice_specs.append(f"{full_shape} {start_row},{row_count}{':-' * (values.ndim - 1)}")
            self.write_shard({get_variable_name(table_name, name): columns[name] for name in columns}, slice_specs)
            start_row += row_count
        return start_row


class _MergingSaver(tf.train.Saver):
    """A Saver whose variables have already been written as shards, which it only merges."""

    shard_prefixes: Sequence[str] = ()

    def save(self, sess: Optional[Session], save_path: str, **_: Any) -> None:
        with tf.Graph().as_default(), _create_cpu_session() as session:
            if self.shard_prefixes:
                session.run(
                    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=self.shard_prefixes, destination_prefix=save_path)
                )


def _get_tensor_name_fields(signatures: Signatures, direction: str) -> List[Tuple[object, str]]:
    """Returns the fields that store tensor names in the "inputs" or "outputs", as (message, field name) pairs."""
    fields: List[Tuple[object, str]] = []
    for signature in signatures.values():
        for info in getattr(signature, direction).values():
            if info.HasField("coo_sparse"):
                fields += [(info.coo_sparse, f"{part}_tensor_name") for part in ("values", "indices", "dense_shape")]
            elif info.HasField("composite_tensor"):
                fields += [(component, "name") for component in info.composite_tensor.components]
            else:
                fields.append((info, "name"))
    return fields


def get_signature_tensors(signatures: Signatures, direction: str, graph: Graph) -> Dict[str, Tensor]:
    """Returns the tensors of `graph` that `signatures` name as "inputs" or "outputs", by tensor name."""
    names = {getattr(message, field) for message, field in _get_tensor_name_fields(signatures, direction)}
    return {name: graph.get_tensor_by_name(name) for name in sorted(names)}


class SavedModelWriter:
    """One export of a model with tables, in which all ranks take part.

    Args:
        ranks: The ranks.
        session: The session that has the values of the dense variables.
        signatures: The SignatureDefs to serve, by name.
        quantize: The encoding of the tables' rows.
        constants: Maps the tensors that become constants to their values.
    """

    def __init__(
        self,
        ranks: RankGroup,
        session: Session,
        signatures: Signatures,
        quantize: Optional[str],
        constants: Dict[Tensor, TensorLike],
    ) -> None:
        self._ranks = ranks
        self._session = session
        self._signatures = signatures
        self._quantize = quantize
        inputs = get_signature_tensors(signatures, "inputs", session.graph)
        outputs = get_signature_tensors(signatures, "outputs", session.graph)
        self._subgraph = ExportedSubgraph(session.graph, inputs, outputs, constants)
        self._row_counts: Dict[str, int] = {}  # by table name, including the blank row
        self._shard_prefixes: List[str] = []  # of all ranks

    def _write_table(self, shard_writer: _ShardWriter, table: ShardedTable) -> None:
        """Writes the blank row, and then each rank's rows in rank order."""
        rank = self._ranks.rank
        name = table.storage.name
        counts_by_rank = self._ranks.run_on_all_ranks(lambda: count_exported_rows(table))
        total_row_count = 1 + sum(counts_by_rank)
        start_row = 0 if rank == 0 else 1 + sum(counts_by_rank[:rank])
        expected_end_row = 1 + sum(counts_by_rank[: rank + 1])
        self._row_counts[name] = total_row_count
        if not any(counts_by_rank) and rank == 0:
            logger.warning("table %r is exported without any row; has it been trained or restored?", name)

        def write_local_rows() -> None:
            blank_blocks = [create_blank_row(table.storage, self._quantize)] if rank == 0 else []
            local_blocks = iterate_local_columns(table, self._quantize)
            with contextlib.closing(local_blocks), PrefetchIterator(local_blocks) as prefetched_blocks:
                blocks = itertools.chain(blank_blocks, prefetched_blocks)
                end_row = shard_writer.write_rows(name, blocks, start_row, total_row_count)
            if end_row != expected_end_row:
                raise RuntimeError(f"table {name!r} was trained while it was being exported; export it between steps")

        self._ranks.run_on_all_ranks(write_local_rows)

    def _write_dense_variables(self, shard_writer: _ShardWriter) -> None:
        if self._subgraph.variable_values:
            values = self._session.run(self._subgraph.variable_values)
            shard_writer.write_shard({name: np.asarray(value) for name, value in values.items()})

    @contextlib.contextmanager
    def stage_variables(self, parent_directory: str) -> Iterator[str]:
        """Writes all variables into a temporary directory in rank 0's `parent_directory`, and yields that directory.

        All ranks must call it.
        """
        ranks = self._ranks
        ranks.check_equal_on_ranks("tables and quantize", [sorted(self._subgraph.tables), self._quantize])
        with staging.create_shared_temporary_directory(ranks, parent_directory, staging.EXPORTING_PREFIX) as directory:
            shard_directory = os.path.join(directory, "shards")
            shard_writer = _ShardWriter(os.path.join(shard_directory, str(ranks.rank)))
            ranks.run_on_root(lambda: files.create_directory(shard_directory))
            ranks.check_shared_directory(directory, "export")
            for _, table in sorted(self._subgraph.tables.items()):
                with table.storage.pause_tier_movement():
                    self._write_table(shard_writer, table)
            ranks.run_on_root(lambda: self._write_dense_variables(shard_writer))
            self._shard_prefixes = list(itertools.chain(*ranks.run_on_all_ranks(lambda: shard_writer.shard_prefixes)))
            yield directory

    def add_meta_graph(self, builder: tf.saved_model.Builder, tags: Sequence[str]) -> None:
        """Adds the serving graph and the variables to `builder`. One rank calls it, inside `stage_variables`."""
        with tf.Graph().as_default():
            serving_graph = self._subgraph.build_copy(self._row_counts, self._quantize)
            signatures = copy.deepcopy(self._signatures)
            for direction, copies in (("inputs", serving_graph.inputs), ("outputs", serving_graph.outputs)):
                for message, field in _get_tensor_name_fields(signatures, direction):
                    setattr(message, field, copies[getattr(message, field)].name)
            saver = _MergingSaver(allow_empty=True)
            saver.shard_prefixes = self._shard_prefixes
            builder.add_meta_graph_and_variables(
                None,
                tags,
                signatures,
                serving_graph.assets,
                main_op=serving_graph.main_op,
                strip_default_attrs=True,
                saver=saver,
            )
