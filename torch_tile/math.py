"""Arithmetic on sizes."""

from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """The quotient, rounded up."""
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    """The least power of two that is not below `n`."""
    return 1 << max(int(n) - 1, 0).bit_length()
