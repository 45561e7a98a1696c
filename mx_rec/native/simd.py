"""Compiles arithmetic on rows into vector instructions.

A function decorated with `vectorize_row` is traced on `SimdVector` values, and runs on a row 16 columns at a time.
The last vector is masked, so one compiled kernel serves every dim. No operation is reordered or fused, which keeps
results equal for every dim and thread count.
"""

from typing import Callable, List, Optional, Sequence, Union

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from mx_rec.native.intrinsics import I32, I64, IntrinsicDefinition, IrArguments, JitFunction, emit_broadcast, emit_call
from mx_rec.numerics.math_ops import MathOps

LANE_COUNT = 16
_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT32_VECTOR = ir.VectorType(I32, LANE_COUNT)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), LANE_COUNT)
_INTRINSIC_SUFFIXES = {_FLOAT32_VECTOR: f"v{LANE_COUNT}f32", _INT16_VECTOR: f"v{LANE_COUNT}i16"}

Operand = Union["SimdVector", float]
RowFunction = Callable[..., None]  # (SimdContext, *ir.Value) -> None


def _get_element_bytes(vector_type: ir.VectorType) -> int:
    return 2 if vector_type == _INT16_VECTOR else 4


def _extract_lanes(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, start: int, lane_count: int) -> ir.Value:
    """Returns `lane_count` lanes of the concatenation of `left` and `right`, from lane `start` on."""
    indices = ir.Constant(ir.VectorType(I32, lane_count), list(range(start, start + lane_count)))
    return builder.shuffle_vector(left, right, indices)


def _make_operator(
    float_instruction: str, int_instruction: str, is_reflected: bool = False
) -> Callable[["SimdVector", Operand], "SimdVector"]:
    def apply_operator(self: "SimdVector", other: Operand) -> "SimdVector":
        operands = [self.value, self.convert_operand(other)]
        if is_reflected:
            operands.reverse()
        instruction = float_instruction if self.value.type == _FLOAT32_VECTOR else int_instruction
        return SimdVector(self.builder, getattr(self.builder, instruction)(*operands))

    return apply_operator


class SimdVector:
    """16 float32 or uint32 values, whose Python operators emit LLVM instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    def convert_operand(self, operand: Operand) -> ir.Value:
        """Returns the LLVM value of `operand`. A Python number becomes a constant of this vector's type."""
        if isinstance(operand, SimdVector):
            return operand.value
        return ir.Constant(self.value.type, [operand] * LANE_COUNT)

    def full_like(self, constant: float) -> "SimdVector":
        """Returns a vector of the same type with `constant` in every lane."""
        return SimdVector(self.builder, self.convert_operand(constant))

    __add__ = _make_operator("fadd", "add")
    __radd__ = __add__
    __mul__ = _make_operator("fmul", "mul")
    __rmul__ = __mul__
    __sub__ = _make_operator("fsub", "sub")
    __rsub__ = _make_operator("fsub", "sub", is_reflected=True)
    __truediv__ = _make_operator("fdiv", "udiv")
    __xor__ = _make_operator("", "xor")
    __and__ = _make_operator("", "and_")
    __or__ = _make_operator("", "or_")
    __lshift__ = _make_operator("", "shl")
    __rshift__ = _make_operator("", "lshr")

    def __gt__(self, other: Operand) -> "SimdVector":
        return SimdVector(self.builder, self.builder.fcmp_ordered(">", self.value, self.convert_operand(other)))

    def __lt__(self, other: Operand) -> "SimdVector":
        return SimdVector(self.builder, self.builder.fcmp_ordered("<", self.value, self.convert_operand(other)))

    def is_nan(self) -> "SimdVector":
        return SimdVector(self.builder, self.builder.fcmp_unordered("uno", self.value, self.value))


class SimdContext(MathOps):
    """Loads, stores and math functions for the 16 columns of a row that one loop iteration processes."""

    def __init__(self, builder: ir.IRBuilder, first_column: ir.Value, column_count: Optional[ir.Value]) -> None:
        """Creates the context of one vector.

        Args:
            builder: Receives the instructions.
            first_column: The column of lane 0.
            column_count: How many lanes lie within the row, or None if all do.
        """
        self._builder = builder
        self._first_column = first_column
        self._column_count = column_count
        self._mask = None
        if column_count is not None:
            counts = emit_broadcast(builder, builder.trunc(column_count, I32), LANE_COUNT)
            self._mask = builder.icmp_signed("<", ir.Constant(_INT32_VECTOR, list(range(LANE_COUNT))), counts)

    @property
    def column_indices(self) -> SimdVector:
        lane_indices = SimdVector(self._builder, ir.Constant(_INT32_VECTOR, list(range(LANE_COUNT))))
        return self.broadcast(self._first_column) + lane_indices

    @property
    def first_vector(self) -> "SimdContext":
        """The context of columns 0 to 15, for a reduction of the whole row into one vector."""
        return SimdContext(self._builder, I64(0), None)

    @property
    def unmasked(self) -> "SimdContext":
        """This context without its mask, for padded rows. A load that follows a store made in pieces would stall."""
        return SimdContext(self._builder, self._first_column, None)

    def broadcast(self, scalar: ir.Value) -> SimdVector:
        """Returns a float32, or the low 32 bits of an int64, in every lane."""
        element = self._builder.trunc(scalar, I32) if scalar.type == I64 else scalar
        return SimdVector(self._builder, emit_broadcast(self._builder, element, LANE_COUNT))

    def load_scalars(self, address: ir.Value, scalar_count: int) -> List[SimdVector]:
        """Loads `scalar_count` consecutive float32s, and returns each of them in every lane of a vector."""
        vectors = []
        for scalar_address in self.get_strided_addresses(address, I64(4), scalar_count):
            pointer = self._builder.inttoptr(scalar_address, ir.FloatType().as_pointer())
            vectors.append(self.broadcast(self._builder.load(pointer)))
        return vectors

    def get_strided_addresses(self, start: ir.Value, stride: ir.Value, address_count: int) -> List[ir.Value]:
        return [self._builder.add(start, self._builder.mul(stride, I64(index))) for index in range(address_count)]

    def load(self, row: ir.Value, masked_value: float = 1.0) -> SimdVector:
        """Loads float32s. Lanes outside the row get `masked_value`; 1 keeps divisions off the CPU's slow paths."""
        return SimdVector(self._builder, self._load_vector(row, _FLOAT32_VECTOR, masked_value))

    def store(self, row: ir.Value, vector: SimdVector) -> None:
        self._store_vector(row, vector.value)

    def load_uint16(self, row: ir.Value) -> SimdVector:
        """Loads 16-bit values, and returns their bits as uint32s."""
        return SimdVector(self._builder, self._builder.zext(self._load_vector(row, _INT16_VECTOR, 0), _INT32_VECTOR))

    def store_uint16(self, row: ir.Value, bits: SimdVector) -> None:
        """Stores the low 16 bits of each lane."""
        self._store_vector(row, self._builder.trunc(bits.value, _INT16_VECTOR))

    def store_scalar(self, address: ir.Value, vector: SimdVector) -> None:
        """Stores lane 0 of a vector whose lanes are all equal."""
        pointer = self._builder.inttoptr(address, ir.FloatType().as_pointer())
        self._builder.store(self._builder.extract_element(vector.value, I32(0)), pointer)

    def set_flag_unless_all(self, condition: SimdVector, flag_address: ir.Value) -> None:
        """Sets the int64 at `flag_address` to 1 unless `condition` is true in all lanes."""
        builder = self._builder
        mask_type = ir.IntType(LANE_COUNT)
        is_any_false = builder.icmp_signed("!=", builder.bitcast(condition.value, mask_type), mask_type(-1))
        with builder.if_then(is_any_false, likely=False):
            builder.store(I64(1), builder.inttoptr(flag_address, I64.as_pointer()))

    def _get_pointer(self, row: ir.Value, vector_type: ir.VectorType) -> ir.Value:
        offset = self._builder.mul(self._first_column, I64(_get_element_bytes(vector_type)))
        return self._builder.inttoptr(self._builder.add(row, offset), vector_type.as_pointer())

    def _load_vector(self, row: ir.Value, vector_type: ir.VectorType, masked_value: float) -> ir.Value:
        builder = self._builder
        pointer = self._get_pointer(row, vector_type)
        alignment = _get_element_bytes(vector_type)
        if self._mask is None:
            return builder.load(pointer, align=alignment)
        fill = ir.Constant(vector_type, [masked_value] * LANE_COUNT)
        result = cgutils.alloca_once(builder, vector_type)
        # A masked load also waits for the memory under its masked lanes, so the common dims avoid it.
        is_multiple_of_four = builder.icmp_signed("==", builder.and_(self._column_count, I64(3)), I64(0))
        with builder.if_else(is_multiple_of_four) as (then_block, else_block):
            with then_block:
                builder.store(builder.select(self._mask, self._load_groups_of_four(pointer, alignment), fill), result)
            with else_block:
                suffix = _INTRINSIC_SUFFIXES[vector_type]
                name = f"llvm.masked.load.{suffix}.p0{suffix}"
                builder.store(emit_call(builder, name, vector_type, pointer, I32(alignment), self._mask, fill), result)
        return builder.load(result)

    def _load_groups_of_four(self, pointer: ir.Value, alignment: int) -> ir.Value:
        """Loads 4, 8 or 12 columns. The lanes past the end of the row repeat its last four columns."""
        builder = self._builder
        last_group = builder.sub(builder.lshr(self._column_count, I64(2)), I64(1))
        group_pointer = builder.bitcast(pointer, ir.VectorType(pointer.type.pointee.element, 4).as_pointer())
        groups = []
        for group in range(3):
            clamped_group = builder.select(builder.icmp_signed("<", last_group, I64(group)), last_group, I64(group))
            groups.append(builder.load(builder.gep(group_pointer, [clamped_group]), align=alignment))
        low_lanes = _extract_lanes(builder, groups[0], groups[1], 0, 8)
        high_lanes = _extract_lanes(builder, groups[2], groups[2], 0, 8)
        return _extract_lanes(builder, low_lanes, high_lanes, 0, LANE_COUNT)

    def _store_vector(self, row: ir.Value, value: ir.Value) -> None:
        builder = self._builder
        pointer = self._get_pointer(row, value.type)
        element_bytes = _get_element_bytes(value.type)
        if self._mask is None:
            builder.store(value, pointer, align=element_bytes)
            return
        # One store per set bit of the column count. On AMD CPUs without AVX-512, a masked store is much slower.
        address = builder.ptrtoint(pointer, I64)
        width = LANE_COUNT
        while width > 1:
            width //= 2
            low_lanes = _extract_lanes(builder, value, value, 0, width)
            high_lanes = _extract_lanes(builder, value, value, width, width)
            stored_count = builder.and_(self._column_count, I64(width))
            is_stored = builder.icmp_signed("!=", stored_count, I64(0))
            with builder.if_then(is_stored):
                builder.store(low_lanes, builder.inttoptr(address, low_lanes.type.as_pointer()), align=element_bytes)
            value = builder.select(is_stored, high_lanes, low_lanes)
            address = builder.add(address, builder.mul(stored_count, I64(element_bytes)))

    def _call_math_intrinsic(self, name: str, *operands: SimdVector) -> SimdVector:
        full_name = f"llvm.{name}.{_INTRINSIC_SUFFIXES[_FLOAT32_VECTOR]}"
        values = [operand.value for operand in operands]
        return SimdVector(self._builder, emit_call(self._builder, full_name, _FLOAT32_VECTOR, *values))

    def sqrt(self, x: SimdVector) -> SimdVector:
        return self._call_math_intrinsic("sqrt", x)

    def pow(self, x: SimdVector, y: SimdVector) -> SimdVector:
        return self._call_math_intrinsic("pow", x, y)

    def floor(self, x: SimdVector) -> SimdVector:
        return self._call_math_intrinsic("floor", x)

    def ceil(self, x: SimdVector) -> SimdVector:
        return self._call_math_intrinsic("ceil", x)

    def minimum(self, x: SimdVector, y: SimdVector) -> SimdVector:
        return self.where(x > y, y, x)

    def maximum(self, x: SimdVector, y: SimdVector) -> SimdVector:
        return self.where(y > x, y, x)

    def where(self, condition: SimdVector, x: SimdVector, y: SimdVector) -> SimdVector:
        return SimdVector(self._builder, self._builder.select(condition.value, x.value, y.value))

    def bitwise_and(self, x: SimdVector, y: Operand) -> SimdVector:
        return x & y

    def bitwise_xor(self, x: SimdVector, y: Operand) -> SimdVector:
        return x ^ y

    def shift_right(self, x: SimdVector, bit_count: int) -> SimdVector:
        return x >> bit_count

    def bitcast_to_bits(self, x: SimdVector) -> SimdVector:
        return SimdVector(self._builder, self._builder.bitcast(x.value, _INT32_VECTOR))

    def bitcast_to_float(self, x: SimdVector) -> SimdVector:
        return SimdVector(self._builder, self._builder.bitcast(x.value, _FLOAT32_VECTOR))

    def convert_to_float(self, x: SimdVector) -> SimdVector:
        return SimdVector(self._builder, self._builder.sitofp(x.value, _FLOAT32_VECTOR))


def _emit_row_loop(function: RowFunction, builder: ir.IRBuilder, dim: ir.Value, argument_tuple: ir.Value) -> None:
    arguments = cgutils.unpack_tuple(builder, argument_tuple)
    tail_start = builder.and_(dim, I64(-LANE_COUNT))
    with cgutils.for_range_slice(builder, I64(0), tail_start, I64(LANE_COUNT)) as (first_column, _):
        function(SimdContext(builder, first_column, None), *arguments)
    with builder.if_then(builder.icmp_signed("<", tail_start, dim)):
        function(SimdContext(builder, tail_start, builder.sub(dim, tail_start)), *arguments)


def vectorize_row(function: RowFunction) -> JitFunction:
    """Makes `function(simd, *arguments)` callable from kernels as `function(dim, (arguments...))`."""

    @intrinsic
    def run_on_row(_: object, dim: types.Type, arguments: types.BaseTuple) -> IntrinsicDefinition:
        def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> None:
            _emit_row_loop(function, builder, *args)

        return types.void(types.int64, arguments), generate_code

    return run_on_row


def vectorize_row_variants(functions: Sequence[RowFunction]) -> JitFunction:
    """Works like `vectorize_row`, with an extra first argument: a compile-time constant index into `functions`."""

    @intrinsic
    def run_on_row(
        _: object, variant: types.Type, dim: types.Type, arguments: types.BaseTuple
    ) -> Optional[IntrinsicDefinition]:
        if not isinstance(variant, types.IntegerLiteral):
            return None  # Numba retries with the literal type

        def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> None:
            _emit_row_loop(functions[variant.literal_value], builder, *args[1:])

        return types.void(variant, types.int64, arguments), generate_code

    return run_on_row
