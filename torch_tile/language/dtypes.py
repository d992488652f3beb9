"""Element types, and the type that mixed operands meet in."""

from __future__ import annotations

import re
from typing import Any

import torch

from torch_tile.language.errors import fail

# Name: the IR's name, bits, and the name of the PyTorch type that stores it.
_TYPES = {
    "bool": ("bool", 8, "bool"),
    "int4": ("i4", 4, "int8"),
    "uint4": ("u4", 4, "uint8"),
    **{f"int{bits}": (f"i{bits}", bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}", bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"f{bits}", bits, f"float{bits}") for bits in (16, 32, 64)},
    "bfloat16": ("bf16", 16, "bfloat16"),
    "tfloat32": ("f32", 32, "float32"),
    "float8_e4m3fn": ("e4m3", 8, "float8_e4m3fn"),
    "float8_e4m3fnuz": ("e4m3fnuz", 8, "float8_e4m3fnuz"),
    "float8_e5m2": ("e5m2", 8, "float8_e5m2"),
    "float8_e5m2fnuz": ("e5m2fnuz", 8, "float8_e5m2fnuz"),
    "float8_e8m0fnu": ("e8m0", 8, "float8_e8m0fnu"),
    "float4_e2m1fn": ("e2m1", 4, "float4_e2m1fn_x2"),
}
_ALIASES = {
    "float": "float32",
    "boolean": "bool",
    "half": "float16",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "float8_e4m3": "float8_e4m3fnuz" if torch.version.hip else "float8_e4m3fn",
    "float4_e2m1fn_x2": "float4_e2m1fn",
}
_LANES = (2, 4, 8, 16, 32, 64)
_VECTORS = (f"{name}x{lanes}" for name in (*_TYPES, "float8_e4m3") for lanes in _LANES)
NAMES = (*_TYPES, *_ALIASES, *_VECTORS)


def _split(name: str) -> tuple[str, int]:
    vector = None if name in _TYPES or name in _ALIASES else re.fullmatch(r"(\w+)x(\d+)", name)
    return (str(name), 1) if vector is None else (vector[1], int(vector[2]))


class DType(str):
    """`T.dtype`. It is its own name, and calling it converts a value."""

    __slots__ = ()

    def __new__(cls, spelling: Any) -> DType:
        if isinstance(spelling, DType):
            return spelling
        is_builtin = any(spelling is builtin for builtin in (bool, int, float))
        name = spelling.__name__ if is_builtin else str(spelling).removeprefix("torch.")
        element, lanes = _split(name)
        element = _ALIASES.get(element, element)
        if element not in _TYPES:
            fail(f"{spelling!r} is not a dtype. The dtypes are {', '.join(_TYPES)}", TypeError)
        return super().__new__(cls, element if lanes == 1 else f"{element}x{lanes}")

    def __call__(self, *values: Any) -> Any:
        from torch_tile.language import buffers, encodings, vectors

        if self.lanes == 1 and len(values) == 1 and not isinstance(values[0], vectors.Vector | buffers.Slice):
            return encodings.rounded(float(values[0]) if isinstance(values[0], str) else values[0], self)
        return vectors.converted(self, *values)

    @property
    def lanes(self) -> int:
        return _split(self)[1]

    @property
    def element(self) -> DType:
        """The type of one lane."""
        return DType(_split(self)[0])

    def with_lanes(self, lanes: int) -> DType:
        return DType(f"{self.element}x{lanes}")

    @property
    def bits(self) -> int:
        """Of one lane."""
        return _TYPES[_split(self)[0]][1]

    @property
    def bytes(self) -> int:
        return (self.bits * self.lanes + 7) // 8

    @property
    def itemsize(self) -> int:
        return self.bytes

    @property
    def packing(self) -> int:
        """How many elements one element of the PyTorch tensor holds."""
        return max(8 // self.bits, 1)

    @property
    def is_encoded(self) -> bool:
        """Whether the type is only stored, and its elements are read as a wider one."""
        return self.bits == 4 or self == "float8_e8m0fnu"

    @property
    def is_float(self) -> bool:
        return "float" in self

    @property
    def is_integer(self) -> bool:
        return "int" in self

    @property
    def is_signed(self) -> bool:
        return self.startswith("int")

    @property
    def scalar(self) -> str:
        """The IR's name."""
        if self not in _TYPES:
            fail(f"only a scalar dtype will do here, not {self}", TypeError)
        return _TYPES[self][0]

    def as_torch(self) -> torch.dtype:
        stored: torch.dtype = getattr(torch, _TYPES[self.element][2])
        return stored


BOOL, INT32, INT64, FLOAT32 = DType("bool"), DType("int32"), DType("int64"), DType("float32")
UINT8, UINT32, UINT64 = DType("uint8"), DType("uint32"), DType("uint64")
OF_SCALAR = {facts[0]: DType(name) for name, facts in _TYPES.items() if name != "tfloat32"}


def _rank(dtype: DType) -> tuple[int, int, bool]:
    if dtype in ("float16", "float32", "float64"):
        return 3, dtype.bits, False
    return (2 if dtype.is_float else int(dtype.is_integer)), dtype.bits, not dtype.is_signed


def promote(a: DType, b: DType) -> DType:
    return max(a, b, key=_rank)
