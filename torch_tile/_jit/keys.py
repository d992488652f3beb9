"""Compile-time arguments as keys of a dictionary."""

from collections.abc import Hashable
from typing import Any

from torch_tile import _C


def key_of(value: Any) -> Hashable:
    """Tells apart what Python holds equal but a kernel may not: 1, 1.0 and True, or 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is int or kind is str:
        return value  # type: ignore[no-any-return]
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, list | tuple):
        return kind, *map(key_of, value)
    if isinstance(value, dict):
        return kind, *((key_of(key), key_of(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(key_of, value))
    if isinstance(value, _C.Expr):
        return kind, value.structural_hash
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"a compile-time argument must be hashable, or a list, dict or set, not {kind.__name__}"
        ) from None
    return kind, value
