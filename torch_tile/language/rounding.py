"""Arithmetic with a chosen rounding. Each operation finds the nearest float64, and on which side the true result is."""

from collections.abc import Callable
from typing import Any

from torch_tile.language import scalars
from torch_tile.language.dtypes import DType
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.trace import current, emit
from torch_tile.language.values import Value, apply, convert, select

_FLOAT64 = DType("float64")
_MODES = ("rn", "rz", "ru", "rd")
# Below this, the error of a float64 operation may be too small to hold.
_TINY = 2.0**-900

# The nearest result, and a number with the sign of the true one minus that.
Result = tuple[Value, Value]


def _wide(number: Any) -> Value:
    return convert(number, _FLOAT64)


def _named(value: Value) -> Value:
    return value if current().is_conditional else Value(emit().let(here(), "rounding", value))


def _scale(size: Value, factor: float) -> Value:
    return select(abs(size) < _wide(_TINY), _wide(factor), _wide(1))


def _sum(a: Value, b: Value) -> Result:
    total, is_larger = a + b, abs(a) >= abs(b)
    return total, select(is_larger, b, a) - (total - select(is_larger, a, b))


def _product(a: Value, b: Value) -> Result:
    product = a * b
    scale = _scale(select((a == 0) | (b == 0), _wide(1), product), 2.0**560)
    return product, apply("fma", a * scale, b * scale, -product * scale * scale)


def _quotient(a: Value, b: Value) -> Result:
    quotient, scale = a / b, _scale(a, 2.0**200)
    remainder = apply("fma", -quotient * scale, b, a * scale)
    return quotient, select(b < 0, -remainder, remainder)


def _root(a: Value) -> Result:
    root, scale = apply("sqrt", a), _scale(a, 2.0**100)
    return root, apply("fma", -root * scale, root * scale, a * scale * scale)


def _directed(result: Result, dtype: DType, mode: str, overflows: Value) -> Value:
    nearest, error = map(_named, result)
    narrow = convert(nearest, dtype)
    error = select(overflows, -nearest, select(nearest == narrow, error, nearest - narrow))
    is_up = {"ru": True, "rd": False, "rz": (nearest < 0) | ((nearest == 0) & (error < 0))}[mode]
    moves = select(is_up, error > 0, error < 0)
    toward = convert(select(is_up, float("inf"), float("-inf")), dtype)
    return select(moves, scalars.nextafter(narrow, toward), narrow)


def _operation(nearest: Callable[..., Value], exact: Callable[..., Result], arity: int) -> Callable[..., Value]:
    def rounded(*arguments: Any, rounding_mode: str = "rn") -> Value:
        mode = arguments[arity] if len(arguments) > arity else rounding_mode
        if mode not in _MODES:
            fail(f"the rounding modes are {', '.join(_MODES)}, not {mode!r}", ValueError)
        operands = scalars.reals(*arguments[:arity])
        dtype = operands[0].dtype
        if mode == "rn":
            return nearest(*operands)
        if dtype.bits < 16 or (arity == 3 and dtype == _FLOAT64):
            unsupported(f"this operation on {dtype} rounds only to nearest, not in the mode {mode!r}")
        wide = [_wide(operand) for operand in operands]
        result, error = exact(*wide)
        if mode == "rd" and exact in (_sum, _difference, _fused):
            # Terms that cancel give minus zero in this mode alone.
            result = -exact(-wide[0], *wide[1:-1], -wide[-1])[0]
        overflows = scalars.And(scalars.isinf(result), *(scalars.isfinite(x) for x in wide))
        return _directed((result, error), dtype, mode, overflows & (wide[-1] != 0 if exact is not _fused else True))

    return rounded


def _difference(a: Value, b: Value) -> Result:
    return _sum(a, -b)


def _fused(a: Value, b: Value, c: Value) -> Result:
    """A product of narrower floats is exact."""
    return _sum(a * b, c)


def _reciprocal(a: Value) -> Result:
    return _quotient(_wide(1), a)


def _divide(a: Value, b: Value) -> Value:
    """Fast math leaves float64 alone, and rounding such a quotient again gives what rounding once would."""
    return convert(_wide(a) / _wide(b), a.dtype)


ieee_add = _operation(Value.__add__, _sum, 2)
ieee_sub = _operation(Value.__sub__, _difference, 2)
ieee_mul = _operation(Value.__mul__, _product, 2)
ieee_fmaf = _operation(scalars.fma, _fused, 3)
ieee_fdiv = _operation(_divide, _quotient, 2)
ieee_frcp = _operation(lambda a: _divide(convert(1, a.dtype), a), _reciprocal, 1)
ieee_fsqrt = _operation(scalars.sqrt, _root, 1)


def ieee_frsqrt(x: Any) -> Value:
    (real,) = scalars.reals(x)
    return convert(1 / apply("sqrt", _wide(real)), real.dtype)
