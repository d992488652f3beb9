"""Shared by the tests of the kernel language."""

import inspect
import re
from contextlib import contextmanager

import pytest
import torch

import torch_tile


def run(function, *arguments):
    torch_tile.compile(function)(*arguments)


def integers(*shape, device, dtype=torch.float32, low=-4, high=5):
    """Small whole numbers, so that sums are exact in any order."""
    return torch.randint(low, high, shape, device=device).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextmanager
def refused(message, kind=RuntimeError):
    """The error must name the line of the calling test that ends in `# here`."""
    lines, first = inspect.getsourcelines(inspect.stack(0)[2].frame.f_code)
    with pytest.raises(kind, match=message) as error:
        yield
    marked = [first + number for number, line in enumerate(lines) if line.rstrip().endswith("# here")]
    assert int(re.search(r"\.py:(\d+): ", str(error.value)).group(1)) in marked
