"""Restores a checkpoint's dense part, which may lack the variables that hold a sparse optimizer's step count."""

import re
from typing import Callable, List, Optional, Sequence, Set

from mx_rec.checkpoint.reader import Checkpoint
from mx_rec.common.log import logger
from mx_rec.numerics.update_rules import LAZY_ADAM
from mx_rec.tf.internals.saver import clone_saver, get_var_list
from mx_rec.tf.optimizers.base import get_optimizer_variables
from mx_rec.tf.saving import coverage
from mx_rec.tf.saving.gfile import translate_tf_errors
from mx_rec.tf.types import Session, Variable, tf

_BETA_POWER_PATTERN = r"(?:.*/)?(beta[12]_power)(?:_\d+)?"


def _parse_beta_power_name(variable_name: str) -> Optional[str]:
    """Returns "beta1_power" or "beta2_power" for such a variable with any scope and suffix, and otherwise None."""
    match = re.fullmatch(_BETA_POWER_PATTERN, variable_name)
    return None if match is None else match[1]


def _count_adam_updates(checkpoint: Checkpoint, saved_names: Sequence[str]) -> int:
    entries = [checkpoint.get_table(name).entry for name in saved_names]
    adam_entries = [entry for entry in entries if list(dict(entry.optimizer_state)) == list(LAZY_ADAM.state_names)]
    return max((entry.progress.update_count for entry in adam_entries), default=0)


def _recover_step_counts(
    session: Session,
    variables: List[Variable],
    checkpoint: Checkpoint,
    saved_names: Sequence[str],
    unused_names: Set[str],
    read_tensor: Callable[[str], object],
) -> None:
    """Sets the variables that hold beta1 and beta2 to the power of the next step.

    Args:
        session: the session that is being restored.
        variables: those of the sparse optimizers that the dense part lacks.
        checkpoint: the checkpoint, which has the tables' update counts unless it is in the layout of Ascend mx_rec.
        saved_names: the names in the checkpoint of the tables that are being restored.
        unused_names: the names in the dense part that no variable is restored from.
        read_tensor: returns a value in the dense part.
    """
    session.run([variable.initializer for variable in variables])
    update_count = _count_adam_updates(checkpoint, saved_names)
    # Ascend mx_rec saves the powers under TensorFlow's default names.
    candidate_names = sorted(unused_names) if checkpoint.id is None else []
    reset_names = []
    for variable in variables:
        power_name = _parse_beta_power_name(variable.op.name)
        matching_names = [name for name in candidate_names if power_name and _parse_beta_power_name(name) == power_name]
        if matching_names:
            candidate_names.remove(matching_names[0])
            value = read_tensor(matching_names[0])
        elif power_name and update_count:
            value = float(session.run(variable)) ** (update_count + 1)
        else:
            reset_names.append(variable.op.name)
            continue
        session.run(variable.initializer, {variable.initializer.inputs[1]: value})
    if reset_names:
        message = "the sparse optimizer's step count is reset: %s lacks %s"
        logger.warning(message, checkpoint.prefix, " and ".join(reset_names))


def restore_dense_variables(
    builtin_restore: Callable[[tf.train.Saver, Session, str], None],
    saver: tf.train.Saver,
    session: Session,
    saved_names: Sequence[str],
    checkpoint: Checkpoint,
) -> None:
    """Restores the Saver's dense variables. `saved_names` are the names of its tables in the checkpoint."""
    if not coverage.has_dense_variables(saver):
        return
    prefix = checkpoint.dense_prefix
    with translate_tf_errors(prefix + ".index", "read"):
        reader = tf.train.NewCheckpointReader(prefix)
    optimizer_variable_ids = set(map(id, get_optimizer_variables(session.graph)))
    entries = coverage.list_keyed_entries(get_var_list(saver))
    missing_variables = [
        entry
        for key, entry in entries
        if id(entry) in optimizer_variable_ids and not reader.has_tensor(key or entry.op.name)
    ]
    if missing_variables:
        used_names = {key or getattr(entry, "name", "").split(":")[0] for key, entry in entries}
        unused_names = set(reader.get_variable_to_shape_map()) - used_names
        _recover_step_counts(session, missing_variables, checkpoint, saved_names, unused_names, reader.get_tensor)
        remaining_var_list = coverage.exclude_entries(get_var_list(saver), missing_variables)
        if not remaining_var_list:
            return
        saver = clone_saver(saver, remaining_var_list, session.graph)
    with session.graph.as_default():
        builtin_restore(saver, session, prefix)
