"""An Estimator for several ranks."""

import os
import tempfile
from typing import Any, Callable, Optional, Sequence, Tuple, Union

from mx_rec.common.log import logger
from mx_rec.distributed.launcher import get_world
from mx_rec.tf.internals.estimators import get_estimator_class
from mx_rec.tf.types import Structure, tf

from .npu_config import RunConfig
from .npu_hook import NPUBroadcastGlobalVariablesHook

EstimatorSpec = Any  # tf.estimator.EstimatorSpec, which TensorFlow 2.16 removed
ModelDirectory = Union[str, os.PathLike, None]


def _agree_on_model_directory(local_directory: ModelDirectory) -> ModelDirectory:
    """Returns rank 0's directory. Scripts may pass a different one on each rank, but the ranks write one checkpoint."""
    world = get_world()
    if world.size == 1:
        return local_directory
    root_directory = world.all_gather_object(None if world.rank else local_directory or tempfile.mkdtemp())[0]
    if local_directory and local_directory != root_directory:
        logger.info("model_dir is rank 0's, %s, and not %s", root_directory, local_directory)
    return root_directory


class NPUEstimator(get_estimator_class("Estimator")):  # type: ignore[misc]
    """An Estimator whose training starts from rank 0's dense variables. All ranks must construct it.

    Args:
        model_fn: As for `tf.estimator.Estimator`.
        model_dir: The checkpoint directory. All ranks use rank 0's.
        config: As for `tf.estimator.Estimator`.
        params: As for `tf.estimator.Estimator`.
        job_start_file: Ignored.
        warm_start_from: As for `tf.estimator.Estimator`.
    """

    def __init__(
        self,
        model_fn: Optional[Callable[..., EstimatorSpec]] = None,
        model_dir: ModelDirectory = None,
        config: Optional[RunConfig] = None,
        params: object = None,
        job_start_file: str = "",
        warm_start_from: object = None,
    ) -> None:
        model_directory = _agree_on_model_directory(model_dir or getattr(config, "model_dir", None))
        if config is not None and config.model_dir:
            config = config.replace(model_dir=model_directory)
        super().__init__(model_fn, model_directory, config, params, warm_start_from)

    def _assert_members_are_not_overridden(self) -> None:
        """Disables the base class's check, which would reject the override of `train`."""

    def train(
        self,
        input_fn: Callable[..., Structure],
        hooks: Optional[Sequence[tf.train.SessionRunHook]] = None,
        *args: Any,
        **kwargs: Any,
    ) -> "NPUEstimator":
        """Trains the model, and returns this estimator.

        Args:
            input_fn: Returns this rank's input.
            hooks: They run after the hook that broadcasts the dense variables.
            *args: The other positional arguments of `Estimator.train`.
            **kwargs: Its keyword arguments.
        """
        return super().train(input_fn, [NPUBroadcastGlobalVariablesHook(), *(hooks or ())], *args, **kwargs)


def NPUEstimatorSpec(
    *args: Any, host_call: Optional[Tuple[Callable[..., Structure], Structure]] = None, **kwargs: Any
) -> EstimatorSpec:
    """Returns a `tf.estimator.EstimatorSpec`.

    Args:
        *args: Its positional arguments.
        host_call: A function, and a list or dict of its arguments. Its results run with the training op.
        **kwargs: Its keyword arguments.
    """
    spec = get_estimator_class("EstimatorSpec")(*args, **kwargs)
    if host_call is None or spec.train_op is None:
        return spec
    function, tensors = host_call
    results = function(**tensors) if isinstance(tensors, dict) else function(*tensors)
    return spec._replace(train_op=tf.group(spec.train_op, results))
