"""`export_saved_model`, and the same export through TensorFlow's SavedModel builder and Estimators."""

import inspect
import os
import tempfile
from typing import Any, Callable, Dict, Optional, Union

from mx_rec.checkpoint import files
from mx_rec.checkpoint.errors import CheckpointError, translate_errors
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.common.patching import wrap_method
from mx_rec.common.validation import check_choice, check_path, make_argument_error
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.estimators import Estimator
from mx_rec.tf.internals.saver import get_export_directory, unwrap_session
from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.saving.export_table import QUANTIZATIONS
from mx_rec.tf.saving.export_writer import SavedModelWriter, Signatures, get_signature_tensors
from mx_rec.tf.saving.gfile import translate_tf_errors
from mx_rec.tf.saving.guards import check_before_export
from mx_rec.tf.types import Graph, Session, Tensor, TensorLike, tf


def _create_rank_group(operation_name: str) -> RankGroup:
    return RankGroup(ConfigInitializer.get_instance().runtime.communicator, operation_name)


def _build_tensor_info(tensor: Tensor) -> tf.TensorInfo:
    dtype = tensor.dtype.base_dtype.as_datatype_enum
    return tf.TensorInfo(name=tensor.name, dtype=dtype, tensor_shape=tensor.shape.as_proto())


def _parse_signature_tensors(direction: str, tensors: object, graph: Graph) -> Dict[str, tf.TensorInfo]:
    """Validates the argument "inputs" or "outputs". Only the inputs may be empty, and they must be distinct."""
    if not isinstance(tensors, dict) or (not tensors and direction == "outputs"):
        raise make_argument_error(direction, tensors, "a dict from names to tensors")
    for key, tensor in tensors.items():
        if not isinstance(key, str) or not isinstance(tensor, tf.Tensor) or getattr(tensor, "graph", None) is not graph:
            allowed = "a dense tensor of the session's graph, under a string key"
            raise make_argument_error(f"{direction}[{key!r}]", tensor, allowed)
    if direction == "inputs" and len({tensor.name for tensor in tensors.values()}) < len(tensors):
        raise make_argument_error(direction, tensors, "distinct tensors")
    return {key: _build_tensor_info(tensor) for key, tensor in tensors.items()}


def _check_constants(constants: object, graph: Graph) -> Dict[Tensor, TensorLike]:
    if constants is None:
        return {}
    if not isinstance(constants, dict) or any(getattr(tensor, "graph", None) is not graph for tensor in constants):
        raise make_argument_error("constants", constants, "a dict from tensors of the session's graph to their values")
    return constants


def _check_destination_is_empty(path: str) -> None:
    if files.exists(path) and (not files.is_directory(path) or files.list_directory(path)):
        raise CheckpointError(f"{path} exists already; export to a new directory")


def _write_and_rename(writer: SavedModelWriter, temporary_path: str, path: str) -> None:
    with translate_tf_errors(temporary_path, "write"):
        builder = tf.saved_model.Builder(temporary_path)
        writer.add_meta_graph(builder, [tf.saved_model.SERVING])
        builder.save()
    with translate_errors(path, "write"):
        if files.exists(path):
            files.remove_tree(path)
        files.rename_file(temporary_path, path)
        if not files.exists(os.path.join(path, "saved_model.pb")):
            raise CheckpointError(f"the file system of {path} cannot rename a directory; export elsewhere and copy it")


def export_saved_model(
    sess: Session,
    path: Union[str, bytes, os.PathLike],
    inputs: Dict[str, Tensor],
    outputs: Dict[str, Tensor],
    quantize: Optional[str] = None,
    constants: Optional[Dict[Tensor, TensorLike]] = None,
) -> None:
    """Writes a SavedModel of built-in ops that computes `outputs` from `inputs`, with all lookups in evaluation mode.

    All ranks must call it, between steps. The directory appears only once it is complete.

    Args:
        sess: An open session or monitored session.
        path: The directory to create, which must be missing or empty. All ranks must pass the same one.
        inputs: The distinct dense tensors that a request feeds, by their names in the signature.
        outputs: The dense tensors that a request returns, by their names in the signature.
        quantize: The encoding of the tables' rows: None for float32, "float16", or "int8" with one scale per row.
        constants: Maps tensors, such as an `is_training` placeholder, to the values that replace them in the export.

    Raises:
        ValueError: If an argument is invalid, or the outputs depend on an op that cannot be served.
        CheckpointError: If `path` is not empty or cannot be written.
    """
    ranks = _create_rank_group("export_saved_model()")
    session = unwrap_session(sess)
    if not isinstance(session, (tf.Session, tf.InteractiveSession)):
        raise make_argument_error("sess", sess, "an open session")
    path = check_path("path", path)
    destination = path.rstrip("/") if "://" in path else os.path.realpath(path)
    check_choice("quantize", quantize, QUANTIZATIONS)
    constants = _check_constants(constants, session.graph)
    signature = tf.saved_model.build_signature_def(
        _parse_signature_tensors("inputs", inputs, session.graph),
        _parse_signature_tensors("outputs", outputs, session.graph),
        tf.saved_model.PREDICT_METHOD_NAME,
    )
    check_before_export(session)
    signatures = {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature}
    writer = SavedModelWriter(ranks, session, signatures, quantize, constants)
    ranks.check_equal_on_ranks("path", path)
    ranks.run_on_root(lambda: _check_destination_is_empty(destination))
    with writer.stage_variables(os.path.dirname(destination)) as staging_directory:
        ranks.run_on_root(lambda: _write_and_rename(writer, os.path.join(staging_directory, "model"), destination))


def _check_inputs_are_independent(signatures: Signatures, graph: Graph) -> None:
    """Raises if there are several signatures and one input is computed from another: all inputs become placeholders."""
    inputs = get_signature_tensors(signatures, "inputs", graph).values()
    if len(signatures) == 1:
        return
    input_ops = {tensor.op for tensor in inputs}
    for tensor in inputs:
        if not input_ops.isdisjoint(iterate_ancestors(parent.op for parent in tensor.op.inputs)):
            raise ValueError(f"the input {tensor.name!r} is computed from another; export each signature separately")


def add_meta_graph_with_tables(
    original: Callable[..., None], builder: tf.saved_model.Builder, *args: Any, **kwargs: Any
) -> None:
    """Wraps `Builder.add_meta_graph_and_variables`. All ranks call it, and rank 0's builder writes the model."""
    if not get_graph_state().tables:
        original(builder, *args, **kwargs)
        return
    arguments = inspect.signature(original).bind(builder, *args, **kwargs).arguments
    session = unwrap_session(arguments["sess"])
    signatures = arguments.get("signature_def_map")
    if not signatures:
        raise ValueError("a graph with tables needs a signature_def_map, which selects the subgraph to serve")
    _check_inputs_are_independent(signatures, session.graph)
    check_before_export(session)
    ranks = _create_rank_group("the export of a SavedModel")
    writer = SavedModelWriter(ranks, session, signatures, quantize=None, constants={})
    with writer.stage_variables(get_export_directory(builder)):
        ranks.run_on_root(lambda: writer.add_meta_graph(builder, arguments["tags"]))

    def save_on_root(original_save: Callable[[bool], bytes], as_text: bool = False) -> bytes:
        return os.fsencode(ranks.run_on_root(lambda: os.fsdecode(original_save(as_text))))

    wrap_method(builder, "save", save_on_root)


def export_estimator(
    original: Callable[..., bytes], estimator: Estimator, export_dir_base: str, *args: Any, **kwargs: Any
) -> bytes:
    """Wraps `Estimator._export_all_saved_models`, so that all ranks return rank 0's directory.

    Each rank would name a directory after its local time and rename it, so the other ranks use a temporary one.
    """
    if not ConfigInitializer.is_running() or ConfigInitializer.get_instance().runtime.communicator.size == 1:
        return original(estimator, export_dir_base, *args, **kwargs)
    ranks = _create_rank_group("the export of an Estimator")
    with tempfile.TemporaryDirectory() as temporary_directory:
        base_directory = export_dir_base if ranks.rank == 0 else temporary_directory
        export_directory = original(estimator, base_directory, *args, **kwargs)
    return os.fsencode(ranks.run_on_root(lambda: os.fsdecode(export_directory)))
