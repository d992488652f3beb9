"""The dtypes that are only stored: 4-bit numbers and float8_e8m0fnu. Their values are of a wider type.

Global and shared memory pack 4-bit elements in pairs. Registers hold one to a byte.
"""

from collections.abc import Sequence
from typing import Any

from torch_tile import _C
from torch_tile.language.dtypes import FLOAT32, UINT8, DType
from torch_tile.language.values import Value, as_value, convert, select


def storage_type(dtype: DType, *, packed: bool) -> DType:
    if dtype.is_encoded:
        return DType("int8") if packed and dtype == "int4" else UINT8
    return dtype


def decode(bits: Value, dtype: DType) -> Value:
    if dtype.bits == 4:
        return Value(_C.decode_nibble(dtype.scalar, convert(bits, UINT8)))
    # Only an exponent. The least is a denormal of float32, and the greatest is a NaN.
    wide = select(bits == 0, 1 << 22, select(bits == 255, 0x7FC00000, bits << 23))
    return Value(_C.bitcast("f32", 1, wide))


def encode(scalar: Any, dtype: DType) -> Value:
    if dtype.bits == 4:
        return Value(_C.encode_nibble(dtype.scalar, as_value(scalar)))
    # To the nearest power of two, as PyTorch rounds.
    bits = Value(_C.bitcast("i32", 1, convert(scalar, FLOAT32))) & 0x7FFFFFFF
    return convert(select(bits >= 0x7F800000, 255, select(bits <= 1 << 22, 0, (bits + (1 << 22)) >> 23)), UINT8)


def rounded(scalar: Any, dtype: DType) -> Value:
    """A conversion to any dtype."""
    return decode(encode(scalar, dtype), dtype) if dtype.is_encoded else convert(scalar, dtype)


def stored_form(scalar: Any, dtype: DType) -> Value:
    return encode(scalar, dtype) if dtype.is_encoded else convert(scalar, dtype)


def load(storage: _C.Buffer, dtype: DType, indices: Sequence[Value], *, packed: bool) -> Value:
    if packed:
        return Value(_C.load_nibble(dtype.scalar, storage, indices))
    stored = Value(_C.load(storage, indices))
    return decode(stored, dtype) if dtype.is_encoded else stored
