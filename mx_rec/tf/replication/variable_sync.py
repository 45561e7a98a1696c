"""The parts of dense variable synchronization that sessions, eager programs, Estimators and Keras share."""

from typing import Optional, Sequence

import numpy as np

from mx_rec.common.log import logger
from mx_rec.common.process import process_settings
from mx_rec.distributed.communicator import Communicator
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.types import Variable


def get_multi_rank_communicator() -> Optional[Communicator]:
    """Returns the communicator if there is anything to synchronize: None on one rank, and after termination."""
    try:
        communicator = ConfigInitializer.get_instance().runtime.communicator
    except OSError:
        return None
    return communicator if communicator.size > 1 else None


def get_root_value(communicator: Communicator, name: str, variable: Variable) -> np.ndarray:
    """Returns the value that an eager variable has on rank 0. The arguments are those of `broadcast_variable`."""
    return communicator.broadcast(name, np.asarray(variable.numpy()))


def broadcast_variable(communicator: Communicator, name: str, variable: Variable) -> None:
    """Assigns rank 0's value to an eager variable. All ranks must call it.

    Args:
        communicator: The ranks.
        name: The name of the collective, which must be equal on all ranks.
        variable: A variable with the same shape and dtype on all ranks.
    """
    variable.assign(get_root_value(communicator, name, variable))


def report_divergence(message: str) -> None:
    """Raises RuntimeError. Under `mxrec run`, whose scripts may rely on ranks that differ, it only warns."""
    if not process_settings.is_compat_mode:
        raise RuntimeError(message)
    logger.warning("%s", message)


def report_unreduced_updates(variables: Sequence[Variable]) -> None:
    """Reports that a step updates `variables` from gradients that have not been reduced over the ranks."""
    names = sorted({variable.name.rpartition(":")[0] for variable in variables})
    other_variables = f" and {len(names) - 1} more" if len(names) > 1 else ""
    report_divergence(
        f"this step updates the dense variable {names[0]!r}{other_variables} from "
        "this rank's unreduced gradients, so each rank would train a different model. Use "
        'mx_rec.DistributedOptimizer, or pass the dense gradients through mx_rec.allreduce(gradients, "mean"). '
        "Create a variable that should differ between ranks with trainable=False"
    )
