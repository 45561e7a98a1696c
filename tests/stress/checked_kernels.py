"""Inserts an AddressSanitizer check before each load and store of a kernel. It is loaded as `sitecustomize`.

Kernels use pointers, which Numba's bounds checks do not cover, and the sanitizer does not instrument JIT-compiled code.
"""

from llvmlite import ir

_INT64 = ir.IntType(64)
_CHECK_FUNCTION_NAME = "__asan_loadN"
_CHECK_FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [_INT64, _INT64])
_original_call = ir.IRBuilder.call


def _get_byte_count(value_type):
    if isinstance(value_type, ir.VectorType):
        return value_type.count * _get_byte_count(value_type.element)
    return {ir.FloatType(): 4, ir.DoubleType(): 8}.get(value_type, getattr(value_type, "width", 0) // 8)


def _is_stack_or_global(pointer):
    while isinstance(pointer, (ir.GEPInstr, ir.CastInstr)):
        pointer = pointer.operands[0]
    return isinstance(pointer, (ir.AllocaInstr, ir.GlobalValue))


def _emit_check(builder, pointer, byte_count):
    function = builder.module.globals.get(_CHECK_FUNCTION_NAME)
    if function is None:
        function = ir.Function(builder.module, _CHECK_FUNCTION_TYPE, _CHECK_FUNCTION_NAME)
    _original_call(builder, function, [builder.ptrtoint(pointer, _INT64), byte_count])


def _add_check(original_method, pointer_index):
    def emit_checked_access(builder, *operands, **options):
        pointer = operands[pointer_index]
        byte_count = 0 if _is_stack_or_global(pointer) else _get_byte_count(pointer.type.pointee)
        if byte_count:
            _emit_check(builder, pointer, _INT64(byte_count))
        return original_method(builder, *operands, **options)

    return emit_checked_access


def _emit_checked_call(builder, function, operands, *args, **options):
    if getattr(function, "name", "").startswith("llvm.masked.load"):
        pointer, _, mask, _ = operands
        lane_count = builder.ctpop(builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _INT64))
        _emit_check(builder, pointer, builder.mul(lane_count, _INT64(_get_byte_count(pointer.type.pointee.element))))
    return _original_call(builder, function, operands, *args, **options)


ir.IRBuilder.call = _emit_checked_call
ir.IRBuilder.load = _add_check(ir.IRBuilder.load, pointer_index=0)
ir.IRBuilder.store = _add_check(ir.IRBuilder.store, pointer_index=1)
