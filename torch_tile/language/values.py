"""Run-time scalars, and how Python's operators and numbers map onto them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from torch_tile import _C
from torch_tile.language.dtypes import BOOL, FLOAT32, INT32, INT64, OF_SCALAR, DType, promote
from torch_tile.language.errors import fail

_BITWISE = ("and", "or", "xor")
_SPELLINGS = {"mod": "%", "and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}


def _operator(op: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if not is_scalar(other):
            return NotImplemented  # type: ignore[no-any-return]
        return binary(op, other, self) if reflected else binary(op, self, other)

    return method


class Value(_C.Expr):
    """A scalar of the kernel. An expression that reads memory does so in the statement that uses it."""

    @property
    def dtype(self) -> DType:
        return OF_SCALAR[self.scalar]

    @property
    def value(self) -> bool | int | float:
        known = self.constant
        if known is None:
            fail(
                f"{self} is known only at run time, but Python needs its value here. Use T.min, T.max or "
                "T.if_then_else, and mark helpers that branch with @T.macro",
            )
        return known

    def astype(self, dtype: Any) -> Value:
        converted: Value = DType(dtype)(self)
        return converted

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and", reflected=True)
    __or__, __ror__ = _operator("or"), _operator("or", reflected=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", reflected=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", reflected=True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return apply("neg", self) if self.dtype.is_float else binary("sub", convert(0, self.dtype), self)

    def __pos__(self) -> Value:
        return Value(self)

    def __abs__(self) -> Value:
        return (
            apply("abs", self) if self.dtype.is_float else binary("max", self, -self if self.dtype.is_signed else self)
        )

    def __invert__(self) -> Value:
        return apply("not", self) if self.dtype == BOOL else self ^ convert(-1, self.dtype)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        return self.value.__index__()  # type: ignore[union-attr]

    def __hash__(self) -> int:
        known = self.constant
        return hash(self.structural_hash if known is None else known)

    def __repr__(self) -> str:
        return str(self)


def is_scalar(thing: Any) -> bool:
    return isinstance(thing, Value | numbers.Real)


def dtype_of(scalar: Any) -> DType:
    """Python's numbers are not weakly typed: they enter as bool, int32 and float32."""
    if isinstance(scalar, Value):
        return scalar.dtype
    if isinstance(scalar, bool):
        return BOOL
    if isinstance(scalar, numbers.Integral):
        number = int(scalar)
        if not -(2**63) <= number < 2**64:
            fail(f"{number} does not fit in 64 bits")
        return INT32 if -(2**31) <= number < 2**31 else INT64 if number < 2**63 else DType("uint64")
    if isinstance(scalar, numbers.Real):
        return FLOAT32
    fail(f"expected a scalar, not {scalar!r}", TypeError)


def convert(scalar: Any, dtype: DType) -> Value:
    source = dtype_of(scalar)
    if isinstance(scalar, Value):
        return Value(_C.cast(dtype.scalar, scalar))
    if dtype.is_float:
        return Value(_C.real_constant(dtype.scalar, float(scalar)))
    if source.is_float and scalar - scalar != 0:
        fail(f"{scalar} cannot be converted to {dtype}")
    number = int(bool(scalar)) if dtype == BOOL else int(scalar)
    return Value(_C.constant(dtype.scalar, (number + 2**63) % 2**64 - 2**63))


def as_value(scalar: Any) -> Value:
    return scalar if isinstance(scalar, Value) else convert(scalar, dtype_of(scalar))


def as_condition(scalar: Any) -> Value:
    return convert(scalar, BOOL)


def as_index(scalar: Any) -> Value:
    """An int32, or an int64 where the value needs one."""
    dtype = dtype_of(scalar)
    if dtype.is_float:
        fail(f"an index or size must be an integer, but {scalar} is {dtype}")
    return convert(scalar, INT64 if dtype.bits == 64 or dtype == "uint32" else INT32)


def widened(index: _C.Expr) -> Value:
    """An int64, whose sums, products and quotients cannot have wrapped at 32 bits on the way."""
    if index.scalar in ("i32", "i64") and index.op in ("add", "sub", "mul", "div", "mod", "min", "max"):
        return apply(index.op, *map(widened, index.operands))
    if index.op == "cast" and (index.operands[0].scalar, index.scalar) == ("i32", "i64"):
        return widened(index.operands[0])
    return convert(Value(index), INT64)


def plain(scalar: Any) -> Any:
    """An integer constant as a Python int, and anything else as it is."""
    if isinstance(scalar, Value) and scalar.dtype.is_integer and scalar.constant is not None:
        return scalar.constant
    return int(scalar) if isinstance(scalar, numbers.Integral) else scalar


def static(scalar: Any, what: str) -> int:
    known = plain(scalar)
    if isinstance(known, float) and known.is_integer():
        known = int(known)
    if not isinstance(known, int):
        fail(f"{what} must be an integer that is known while tracing, not {scalar!r}")
    return known


def follows_from(node: _C.Expr, variables: Sequence[Value]) -> bool:
    """Whether a value is made of constants and these variables alone."""
    if not node.operands:
        return node.constant is not None or any(node.same_as(variable) for variable in variables)
    return node.op != "load" and all(follows_from(operand, variables) for operand in node.operands)


def common_type(*scalars: Any) -> DType:
    dtype = dtype_of(scalars[0])
    for scalar in scalars[1:]:
        dtype = promote(dtype, dtype_of(scalar))
    return dtype


def apply(op: str, *operands: Value) -> Value:
    """An operation of the IR, on operands of one type."""
    return Value(_C.apply(op, operands))


def binary(op: str, a: Any, b: Any) -> Value:
    dtype = common_type(a, b)
    if dtype == BOOL and op not in (*_BITWISE, "equal", "not_equal"):
        dtype = INT32
    if op == "/" and not dtype.is_float:
        fail(f"/ on two integers ({a} and {b}) is ambiguous. Use //, or convert one of them to a float")
    if dtype.is_float and (op in _SPELLINGS or op in ("//", "trunc_div", "trunc_mod")):
        fail(f"{_SPELLINGS.get(op, op)} takes integers, not {dtype}")
    if op == "pow":
        return _power(a, b, dtype)
    return apply("div" if op in ("/", "//") else op, convert(a, dtype), convert(b, dtype))


def _power(base: Any, exponent: Any, dtype: DType) -> Value:
    count = plain(exponent)
    if isinstance(count, int) and 0 <= count <= (4 if dtype.is_float else 64):
        result = convert(base if count else 1, dtype)
        for _ in range(count - 1):
            result = result * convert(base, dtype)
        return result
    if not dtype.is_float:
        fail(f"an integer can be raised only to a constant power from 0 to 64, not {exponent}. Convert it to a float")
    return apply("pow", convert(base, dtype), convert(exponent, dtype))


def select(condition: Any, then: Any, otherwise: Any) -> Value:
    """Evaluates both sides."""
    dtype = common_type(then, otherwise)
    return Value(_C.apply("select", [as_condition(condition), convert(then, dtype), convert(otherwise, dtype)]))


def only_where(condition: Value, scalar: Any) -> Any:
    """The same value where `condition` holds. Elsewhere it reads no memory."""
    return Value(_C.only_where(condition, scalar)) if isinstance(scalar, Value) else scalar


def if_then_else(cond: Any, t: Any, f: Any) -> Value:
    """Reads memory only for the side that is chosen."""
    condition = as_condition(cond)
    return select(condition, only_where(condition, t), only_where(~condition, f))
