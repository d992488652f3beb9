"""Inputs that the user sets aside for tuning."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_inputs: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Candidates are run on copies of these arguments, which may also be given as one list."""
    as_one = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    previous = _inputs.set(list(inputs[0] if as_one else inputs))
    try:
        yield
    finally:
        _inputs.reset(previous)


def get_autotune_inputs() -> list[Any] | None:
    return _inputs.get()
