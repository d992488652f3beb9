"""Functions of scalars. Mixed operands are promoted as the operators' are."""

import builtins
import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_tile.language.dtypes import BOOL, FLOAT32, INT32, UINT8, UINT32, DType
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.values import (
    Value,
    apply,
    as_condition,
    as_value,
    binary,
    common_type,
    convert,
    is_scalar,
)
from torch_tile.language.values import plain as _plain
from torch_tile.language.values import select as _select
from torch_tile.language.vectors import Vector, as_vector, bits_as, lanewise, regrouped


def _folding(function: Callable[..., Value]) -> Callable[..., Any]:
    """Python integers give a Python integer."""

    @functools.wraps(function)
    def folded(*operands: Any, **options: Any) -> Any:
        result = function(*operands, **options)
        return result if any(isinstance(operand, Value) for operand in operands) else _plain(result)

    return lanewise(folded)


def _operation(op: str) -> Callable[..., Any]:
    def function(a: Any, b: Any) -> Value:
        if op in ("//", "mod", "trunc_div", "trunc_mod") and as_value(b).constant == 0:
            fail("division by zero", ZeroDivisionError)
        return binary(op, a, b)

    return _folding(function)


floordiv, floormod, truncdiv, truncmod = map(_operation, ("//", "mod", "trunc_div", "trunc_mod"))
bitwise_and, bitwise_or, bitwise_xor = map(_operation, ("and", "or", "xor"))
shift_left, shift_right, pow = map(_operation, ("shift_left", "shift_right", "pow"))


@_folding
def min(a: Any, b: Any, *more: Any) -> Value:
    return functools.reduce(functools.partial(binary, "min"), (b, *more), as_value(a))


@_folding
def max(a: Any, b: Any, *more: Any) -> Value:
    return functools.reduce(functools.partial(binary, "max"), (b, *more), as_value(a))


@_folding
def abs(x: Any) -> Value:
    return builtins.abs(as_value(x))


def ceildiv(a: Any, b: Any) -> Any:
    a, b = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (a, b))
    return floordiv(a + (b - 1), b)


def align_up(x: Any, y: Any) -> Any:
    return ceildiv(x, y) * y


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return min(max(dst, min_val), max_val)


@lanewise
def bitwise_not(x: Any) -> Value:
    return ~as_value(x)


@lanewise
def Select(condition: Any, true_value: Any, false_value: Any) -> Value:
    return _select(condition, true_value, false_value)


def And(*conditions: Any) -> Value:
    return functools.reduce(operator.and_, map(as_condition, conditions))


def Or(*conditions: Any) -> Value:
    return functools.reduce(operator.or_, map(as_condition, conditions))


def Not(condition: Any) -> Value:
    return ~as_condition(condition)


def likely(cond: Any) -> Any:
    return cond


def ldg(load_or_buf: Any, index: Any = None) -> Any:
    return load_or_buf if index is None else load_or_buf[index]


# Real functions.


def reals(*operands: Any) -> list[Value]:
    dtype = common_type(*operands)
    return [convert(operand, dtype if dtype.is_float else FLOAT32) for operand in operands]


def _real(op: str) -> Callable[..., Value]:
    return lanewise(lambda *operands: apply(op, *reals(*operands)))


def _rounding(op: str) -> Callable[[Any], Value]:
    return lanewise(lambda x: apply(op, as_value(x)) if as_value(x).dtype.is_float else as_value(x))


def _in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """A formula of several steps, which a narrow type rounds only at the end."""

    @functools.wraps(function)
    def widened(*operands: Any) -> Value:
        given = reals(*operands)
        return convert(function(*(convert(x, common_type(x, 0.0)) for x in given)), given[0].dtype)

    return lanewise(widened)


exp, exp2, exp10, expm1 = map(_real, ("exp", "exp2", "exp10", "expm1"))
log, log2, log10, log1p = map(_real, ("log", "log2", "log10", "log1p"))
sqrt, rsqrt, erf, erfc = map(_real, ("sqrt", "rsqrt", "erf", "erfc"))
sin, cos, tan, asin, acos, atan, atan2 = map(_real, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_real, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
fmod, copysign, fma = map(_real, ("fmod", "copy_sign", "fma"))
floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "round"))


@lanewise
def round(x: Any, rounding_mode: str = "ties-to-even") -> Value:
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        fail(f"rounding_mode is ties-to-even or ties-away-from-zero, not {rounding_mode!r}")
    if rounding_mode == "ties-to-even" or not as_value(x).dtype.is_float:
        return nearbyint(x)
    whole = trunc(x)
    return _select(abs(x - whole) >= 0.5, whole + copysign(1, x), whole)


@_in_float32
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@_in_float32
def hypot(x: Value, y: Value) -> Value:
    large, small = binary("max", abs(x), abs(y)), binary("min", abs(x), abs(y))
    scaled = _select(large == 0, large, large * sqrt(1 + (small / large) ** 2))
    return _select(isinf(large), large, _select(isnan(x) | isnan(y), x + y, scaled))


def ldexp(x: Any, exponent: Any) -> Value:
    (real,) = reals(x)
    # Three exact powers of two reach across the range of float64.
    power = clamp(convert(exponent, INT32), -2200, 2200)
    result = convert(real, DType("float64"))
    for part in (power // 3, (power + 1) // 3, (power + 2) // 3):
        result = result * reinterpret((part + 1023).astype("int64") << 52, "float64")
    return convert(result, real.dtype)


def nextafter(x: Any, y: Any) -> Value:
    start, goal = reals(x, y)
    bits = bits_as(start, DType(f"uint{start.dtype.bits}"))
    one = convert(1, bits.dtype)
    step = bits_as(_select((goal > start) == (start > 0), bits + one, bits - one), start.dtype)
    moved = _select(start == 0, copysign(bits_as(one, start.dtype), goal), step)
    return _select(isnan(start) | isnan(goal), start + goal, _select(start == goal, goal, moved))


@lanewise
def isnan(x: Any) -> Value:
    return as_value(x) != as_value(x)


@lanewise
def isinf(x: Any) -> Value:
    return builtins.abs(convert(x, common_type(x, 0.0))) == math.inf


@lanewise
def isfinite(x: Any) -> Value:
    return builtins.abs(convert(x, common_type(x, 0.0))) < math.inf


@lanewise
def fast_rcp(x: Any) -> Value:
    return 1 / reals(x)[0]


# Bits and types.


@lanewise
def popcount(x: Any) -> Value:
    return apply("pop_count", as_value(x))


@lanewise
def clz(x: Any) -> Value:
    return convert(apply("leading_zeros", as_value(x)), INT32)


@lanewise
def ffs(x: Any) -> Any:
    """The place of the lowest set bit, counting from 1, or 0 if there is none."""
    bits = as_value(x)
    return bits.dtype.bits - clz(bits & -bits)


def fns(mask: Any, base: Any, offset: Any) -> Value:
    """The place of the `offset`-th set bit from bit `base` on, downward if it is negative, or 0xFFFFFFFF."""
    bits, first, count = convert(mask, UINT32), convert(base, INT32), convert(offset, INT32)
    above = bits & convert(-1, UINT32) << first
    below = bits & convert(-1, UINT32) >> 31 - first
    pool = _select(count > 0, above, _select(count < 0, below, above & below))
    total = convert(popcount(pool), INT32)
    lower = _select(count < 0, total + count, binary("max", count - 1, 0))
    # The last place with no more than `lower` set bits beneath it.
    place = as_value(0)
    for step in (16, 8, 4, 2, 1):
        beneath = convert(popcount(pool & (convert(1, UINT32) << place + step) - 1), INT32)
        place = _select(beneath <= lower, place + step, place)
    return convert(_select((lower >= 0) & (lower < total), place, -1), UINT32)


def infinity(dtype: Any) -> Value:
    dtype = DType(dtype)
    if dtype == "float8_e5m2":
        return bits_as(convert(0x7C, UINT8), dtype)
    if not dtype.is_float or dtype.bits < 16:
        fail(f"{dtype} has no infinity. Use T.max_value")
    return convert(math.inf, dtype)


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.bits == 4:
        return (-6.0, 6.0) if dtype.is_float else (-8, 7) if dtype.is_signed else (0, 15)
    if dtype == BOOL:
        return False, True
    facts = (torch.finfo if dtype.is_float else torch.iinfo)(dtype.as_torch())
    return facts.min, facts.max


def min_value(dtype: Any) -> Any:
    return DType(dtype)(_limits(DType(dtype))[0])


def max_value(dtype: Any) -> Any:
    return DType(dtype)(_limits(DType(dtype))[1])


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Any:
    if round not in ("", "rn") or rbits is not None or not sat:
        unsupported("T.cast rounds to nearest even and saturates to 8-bit floats. Its other modes are for Blackwell")
    return DType(dtype)(value)


def Cast(dtype: Any, value: Any) -> Any:
    return DType(dtype)(value)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    if isinstance(value, str | torch.dtype):
        warnings.warn(f"{here().prefix}T.reinterpret takes the value first, then the dtype", stacklevel=2)
        value, dtype = dtype, value
    target = DType("int64" if isinstance(dtype, str) and dtype == "handle" else dtype)
    if is_scalar(value) and target.lanes == 1:
        return bits_as(as_value(value), target)
    vector = Vector([as_value(value)]) if is_scalar(value) else as_vector(value)
    if vector.element.bits * len(vector.lanes) != target.bits * target.lanes:
        fail(f"{vector.dtype} cannot be reinterpreted as {target}: their widths differ")
    result = regrouped(vector, target.element)
    return result.lanes[0] if target.lanes == 1 else result


def evaluate(value: Any) -> None:
    """Operations take effect when they are called, so nothing is left to do."""
