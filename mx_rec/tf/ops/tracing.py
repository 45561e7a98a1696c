"""Lets eager programs and gradient tapes use ops and gradients that were written for graphs.

An eager call runs a cached tf.function. Within one, a tape records a lookup as a single op, whose gradient is
`tf.gradients` of the real ops.
"""

from typing import Callable, Dict, Hashable, NoReturn, Sequence

from mx_rec.tf.internals.eager import create_function, pause_recording, record_operation
from mx_rec.tf.internals.graphs import is_eager_program
from mx_rec.tf.types import Structure, Tensor, tf

FunctionCache = Dict[Hashable, Callable[..., Structure]]


def call_in_graph(
    cache: FunctionCache, key: Hashable, build: Callable[..., Structure], *inputs: Structure
) -> Structure:
    """Returns `build(*inputs)`, through a tf.function if TensorFlow is executing eagerly.

    Args:
        cache: Keeps the tf.functions.
        key: Identifies everything that `build` depends on besides `inputs`.
        build: Builds ops in the default graph.
        *inputs: Its arguments.
    """
    if not tf.executing_eagerly():
        return build(*inputs)
    if key not in cache:
        cache[key] = create_function(build)
    return cache[key](*inputs)


def record_as_single_op(build: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Returns `build()`, which an eager program's tapes record as one op of `inputs`."""
    if not is_eager_program():
        return build()
    with pause_recording():
        result = build()
    if result.dtype.is_floating:
        record_operation(result, inputs, lambda gradient: tf.gradients(result, list(inputs), gradient))
    return result


def attach_gradient(gradient_name: str, result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Returns an identity of `result` whose op also takes `inputs`, and has the gradient registered as `gradient_name`.

    Unlike `tf.custom_gradient`, this does not keep the graph alive.
    """
    with tf.get_default_graph().gradient_override_map({"IdentityN": gradient_name}):
        return tf.identity_n([result, *inputs])[0]


def _reject_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "the gradient of a table, or of pooling weights, cannot be differentiated again. Outside a tf.function, "
        "TensorFlow also attempts that if a tape is recording while another tape, or a persistent one, differentiates "
        "a lookup; use a tf.function, or stop the recording first"
    )


for _op_type in ("MxRecSum", "MxRecScaledSum", "MxRecWeightGradients", "MxRecFirstOrder"):
    tf.RegisterGradient(_op_type)(_reject_second_derivative)


def forbid_second_derivative(gradient: Tensor, implicit_inputs: Sequence[Tensor] = ()) -> Tensor:
    """Returns `gradient`, such that differentiating it raises. TensorFlow might otherwise treat it as a constant.

    Args:
        gradient: The output of a kernel op.
        implicit_inputs: Tensors on which it depends mathematically, but which are not inputs of that op.
    """
    if is_eager_program():  # tapes do not record the bridge's ops
        record_operation(gradient, [*gradient.op.inputs, *implicit_inputs], _reject_second_derivative)
    if not implicit_inputs:
        return gradient
    return attach_gradient("MxRecFirstOrder", gradient, implicit_inputs)
