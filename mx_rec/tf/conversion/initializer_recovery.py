"""Recovers the initializer of a dense variable from the ops that compute its initial value, without running them."""

from typing import NamedTuple, Optional

import numpy as np

from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.tf.conversion.variable_reads import ConversionUnsupportedError
from mx_rec.tf.initializers import RecoveredInitializer
from mx_rec.tf.types import Operation, Tensor, TensorShape, Variable, tf


class _ValueDistribution(NamedTuple):
    """The distribution of each value of a tensor."""

    kind: Distribution
    location: float
    scale: float = 0.0


_DISTRIBUTIONS_BY_OP_TYPE = {
    "RandomUniform": _ValueDistribution(Distribution.UNIFORM, 0.5, 0.5),
    "RandomStandardNormal": _ValueDistribution(Distribution.NORMAL, 0.0, 1.0),
    "RandomNormal": _ValueDistribution(Distribution.NORMAL, 0.0, 1.0),
    "TruncatedNormal": _ValueDistribution(Distribution.TRUNCATED_NORMAL, 0.0, 1.0),
}


def _get_repeated_value(constant_op: Operation) -> Optional[float]:
    """Returns the value of a constant that stores only one, without expanding it to the constant's shape."""
    proto = constant_op.get_attr("value")
    stored_count = len(proto.float_val) + len(proto.half_val) + len(proto.double_val)
    if constant_op.outputs[0].shape.num_elements() > 1 and (proto.tensor_content or stored_count > 1):
        return None
    scalar_proto = type(proto)()
    scalar_proto.CopyFrom(proto)
    scalar_proto.ClearField("tensor_shape")
    return float(tf.make_ndarray(scalar_proto))


def _apply_arithmetic(
    op_type: str, left: _ValueDistribution, right: _ValueDistribution
) -> Optional[_ValueDistribution]:
    """Returns the distribution of a binary op's result, or None unless it is a shift or scaling by a constant."""
    if right.kind is Distribution.CONSTANT:
        if op_type == "Sub":
            return _apply_arithmetic("Add", left, _ValueDistribution(Distribution.CONSTANT, -right.location))
        if op_type == "RealDiv" and right.location:
            return _apply_arithmetic("Mul", left, _ValueDistribution(Distribution.CONSTANT, 1 / right.location))
    operand = right if left.kind is Distribution.CONSTANT else left
    constant = left if left.kind is Distribution.CONSTANT else right
    if constant.kind is not Distribution.CONSTANT:
        return None
    if op_type in ("Add", "AddV2"):
        return operand._replace(location=operand.location + constant.location)
    if op_type == "Mul":
        return operand._replace(
            location=operand.location * constant.location, scale=operand.scale * abs(constant.location)
        )
    return None


def _infer_distribution(tensor: Tensor, variable_shape: TensorShape) -> Optional[_ValueDistribution]:
    """Returns None unless the values of `tensor` are independent samples, or all equal one constant."""
    op = tensor.op
    base_type = op.type.replace("Stateless", "").replace("V2", "")
    if base_type in _DISTRIBUTIONS_BY_OP_TYPE:
        return _DISTRIBUTIONS_BY_OP_TYPE[base_type] if tensor.shape == variable_shape else None
    if op.type == "Const":
        value = _get_repeated_value(op)
        return None if value is None else _ValueDistribution(Distribution.CONSTANT, value)
    if op.type in ("Fill", "Identity") or (op.type == "Cast" and tensor.dtype.is_floating):
        return _infer_distribution(op.inputs[-1], variable_shape)
    if op.type not in ("Add", "AddV2", "Sub", "Mul", "RealDiv"):
        return None
    left, right = (_infer_distribution(operand, variable_shape) for operand in op.inputs)
    if left is None or right is None:
        return None
    return _apply_arithmetic(op.type, left, right)


def recover_initializer(variable: Variable) -> RecoveredInitializer:
    """Returns the initializer of `variable`, or raises ConversionUnsupportedError if it has no equivalent."""
    initial_value = variable.initializer.inputs[1]
    row_count = int(variable.shape[0])
    distribution = _infer_distribution(initial_value, variable.shape)
    if distribution is not None and np.isfinite([distribution.location, distribution.scale]).all():
        initializer = Initializer(distribution.kind, (distribution.location,), distribution.scale)
        return RecoveredInitializer(initializer, row_count)
    values = tf.get_static_value(initial_value)
    if values is None or not np.isfinite(np.float32(values)).all():
        raise ConversionUnsupportedError(
            f"its initial value comes from {initial_value.op.name!r} ({initial_value.op.type}), and is neither a "
            "finite constant nor a sample of a uniform or normal distribution"
        )
    zeros = Initializer(Distribution.CONSTANT, (0.0,))
    return RecoveredInitializer(zeros, row_count, np.reshape(values, (row_count, -1)))
