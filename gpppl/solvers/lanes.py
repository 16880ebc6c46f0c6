"""A SIMD vector of float64 for Numba, so that one loop runs several independent recursions.

Numba's auto-vectorizer does not handle recursions with this much state. LLVM maps the explicit
vector type to the registers of the host CPU, whatever their width.
"""

import operator
from collections.abc import Callable, Sequence
from math import factorial, log

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 8
"""Two AVX2 registers. The second hides the latency of the first."""

type _Intrinsic = tuple[Signature, Callable[..., ir.Value]] | None

_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_INTEGER_VECTOR = ir.VectorType(ir.IntType(64), LANE_COUNT)
_FLAGS = ("contract",)
MAX_DECAY_EXPONENT = 200.0
"""e⁻²⁰⁰ is negligible, and its products are not subnormal, which would be slow."""
_ROUNDING_SHIFT = 1.5 * 2.0**52
"""Adding this rounds to an integer, which is left in the low bits of the mantissa."""
_LOG_2_PARTS = (0.693145751953125, 1.4286068203094173e-06)
"""The first has 17 significant bits, so its product with an exponent is exact."""
_EXP_DEGREE = 13


class Lanes(types.Type):
    """The Numba type of `LANE_COUNT` floats, with elementwise `+`, `-`, `*` and `/`."""

    def __init__(self) -> None:
        super().__init__(name="gpppl.Lanes")


_LANES = Lanes()


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: Lanes) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _pack_values(builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
    vector = _VECTOR(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, cgutils.int32_t(lane))
    return vector


def _make_constant(value: float) -> ir.Value:
    return _VECTOR([value] * LANE_COUNT)


def _define_intrinsic(signature: Signature, emit: Callable[..., ir.Value]) -> _Intrinsic:
    """`emit` takes the IR builder and the arguments. Floats are converted to vectors first."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        operands = [
            _pack_values(builder, [value] * LANE_COUNT) if value.type == _VECTOR.element else value
            for value in arguments
        ]
        return emit(builder, *operands)

    return signature, generate_code


def _overload_operators(instruction: str, *operators: Callable[..., object]) -> None:
    def emit_instruction(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, instruction)(left, right, flags=_FLAGS)

    @intrinsic
    def apply_instruction(context: object, left: types.Type, right: types.Type) -> _Intrinsic:
        return _define_intrinsic(_LANES(left, right), emit_instruction)

    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        # Numba requires the same annotations here as on the lambda.
        if _LANES in (left, right) and {left, right} <= {_LANES, types.float64}:
            return lambda left, right: apply_instruction(left, right)
        return None

    for function in operators:
        overload(function)(select_implementation)


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub, operator.isub)
_overload_operators("fmul", operator.mul, operator.imul)
_overload_operators("fdiv", operator.truediv)


@intrinsic
def broadcast_scalar(context: object, value: types.Type) -> _Intrinsic:
    """Return a vector with `value` in every lane."""
    return _define_intrinsic(_LANES(types.float64), lambda builder, vector: vector)


@intrinsic(prefer_literal=True)
def allocate_vectors(context: object, count: types.Type) -> _Intrinsic:
    """Return a pointer to `count` uninitialized vectors on the stack. `count` is a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    return _define_intrinsic(
        types.CPointer(_LANES)(count),
        lambda builder, _: cgutils.alloca_once(builder, _VECTOR, size=count.literal_value),
    )


@intrinsic
def get_lane(context: object, vector: types.Type, lane: types.Type) -> _Intrinsic:
    """Return one entry of `vector`."""
    return _define_intrinsic(types.float64(_LANES, types.intp), ir.IRBuilder.extract_element)


@intrinsic
def gather_values(
    context: object,
    array: types.Type,
    indices: types.Type,
    stride: types.Type,
    offset: types.Type,
) -> _Intrinsic:
    """Return `array.flat[indices * stride + offset]`, for C-contiguous arrays, unchecked."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        data = context.make_array(array)(context, builder, arguments[0]).data
        index_data = context.make_array(indices)(context, builder, arguments[1]).data
        first = builder.gep(data, [arguments[3]])
        values = []
        for lane in range(LANE_COUNT):
            index = builder.load(builder.gep(index_data, [cgutils.intp_t(lane)]))
            values.append(builder.load(builder.gep(first, [builder.mul(index, arguments[2])])))
        return _pack_values(builder, values)

    return _LANES(array, indices, types.intp, types.intp), generate_code


def _emit_minimum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", right, left), right, left)


@intrinsic
def compute_minimum(context: object, left: types.Type, right: types.Type) -> _Intrinsic:
    """Return the elementwise minimum. A NaN in `left` is preserved."""
    return _define_intrinsic(_LANES(left, right), _emit_minimum)


@intrinsic
def select_positive(
    context: object, condition: types.Type, value: types.Type, default: types.Type
) -> _Intrinsic:
    """Return `value` in the lanes where `condition` > 0, and `default` in the others."""

    def emit_select(builder: ir.IRBuilder, condition: ir.Value, *choices: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", condition, _make_constant(0.0)), *choices)

    return _define_intrinsic(_LANES(condition, value, default), emit_select)


def _emit_decay(builder: ir.IRBuilder, s: ir.Value) -> ir.Value:
    def multiply_add(left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
        return builder.fadd(builder.fmul(left, right, flags=_FLAGS), addend, flags=_FLAGS)

    # e⁻ˢ = 2ᵏ e⁻ʳ, with r = s + k log 2 and |r| ≤ (log 2)/2.
    shifted = multiply_add(s, _make_constant(-1 / log(2)), _make_constant(_ROUNDING_SHIFT))
    exponent = builder.fsub(shifted, _make_constant(_ROUNDING_SHIFT))
    remainder = s
    for part in _LOG_2_PARTS:
        remainder = multiply_add(exponent, _make_constant(part), remainder)
    # Estrin's scheme on the higher terms has a shorter dependency chain than Horner's.
    terms = [_make_constant((-1) ** k / factorial(k)) for k in range(1, _EXP_DEGREE + 1)]
    power = remainder
    while len(terms) > 1:
        pairs = [terms[k : k + 2] for k in range(0, len(terms), 2)]
        terms = [multiply_add(p[1], power, p[0]) if len(p) == 2 else p[0] for p in pairs]
        power = builder.fmul(power, power)
    series = multiply_add(terms[0], remainder, _make_constant(1.0))
    bits = builder.shl(
        builder.bitcast(shifted, _INTEGER_VECTOR), _INTEGER_VECTOR([52] * LANE_COUNT)
    )
    return builder.bitcast(builder.add(builder.bitcast(series, _INTEGER_VECTOR), bits), _VECTOR)


@intrinsic
def compute_decay(context: object, s: types.Type) -> _Intrinsic:
    """Return e⁻ˢ to within rounding, for 0 ≤ s ≤ `MAX_DECAY_EXPONENT`."""
    return _define_intrinsic(_LANES(_LANES), _emit_decay)


@intrinsic
def compute_square_root(context: object, value: types.Type) -> _Intrinsic:
    """Return the elementwise square root, which is NaN for a negative entry."""

    def emit_call(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        name = f"llvm.sqrt.v{LANE_COUNT}f64"
        signature = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), [vector]
        )

    return _define_intrinsic(_LANES(_LANES), emit_call)


def _emit_row_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, arguments[0]).data
    if array.ndim > 1:
        data = builder.bitcast(data, _VECTOR.as_pointer())
    return builder.gep(data, [arguments[1]])


def _get_row_type(array: types.Type) -> types.Type:
    return _LANES if array.ndim > 1 else types.float64


@intrinsic
def load_row(context: object, array: types.Type, index: types.Type) -> _Intrinsic:
    """Return `array[index]`, unchecked, for a C-contiguous shape (n,) or (n, `LANE_COUNT`)."""

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.load(_emit_row_pointer(context, builder, signature, arguments), align=8)

    return _get_row_type(array)(array, types.intp), generate_code


@intrinsic
def store_row(
    context: object, array: types.Type, index: types.Type, value: types.Type
) -> _Intrinsic:
    """Set `array[index]`, unchecked, for an array that `load_row` accepts."""

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        pointer = _emit_row_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], pointer, align=8)
        return context.get_dummy_value()

    return types.void(array, types.intp, _get_row_type(array)), generate_code
