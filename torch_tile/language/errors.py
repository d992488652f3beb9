"""Errors that name the line of the kernel's source."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

from torch_tile import _C

_OWN_FILES = (str(Path(__file__).parent.parent) + os.sep, contextlib.__file__)
# Starts the name of the variable that a reducer reads as before it is final.
UNFINISHED = "unfinished reducer "


class TraceError(RuntimeError):
    """A mistake in a kernel's source."""


class UnsupportedError(TraceError, NotImplementedError):
    """A part of TileLang that torch_tile does not have."""


class OutsideKernelError(TraceError):
    """A statement that needs a kernel to run it."""


class NestedKernelError(TraceError):
    """A kernel inside another."""


def here() -> _C.Location:
    """The innermost line being run that is not the package's own."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return _C.Location(frame.f_code.co_filename, frame.f_lineno)


def fail(message: str, kind: type[Exception] = TraceError) -> NoReturn:
    raise kind(here().prefix + message)


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Turns what the compiler finds wrong with a traced program into a TraceError."""
    try:
        yield
    except RuntimeError as error:
        early_read = f"{UNFINISHED}(.*) is not in scope.*", r"the reducer \1 is read before T.finalize_reducer"
        raise TraceError(re.sub(*early_read, str(error))) from None


def unsupported(message: str) -> NoReturn:
    fail(message, UnsupportedError)
