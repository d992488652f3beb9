"""Somebody else's kernel, to be called from a compiled graph."""

import triton
import triton.language as tl


@triton.jit
def add_one(source, destination, count: tl.constexpr):
    places = tl.arange(0, count)
    tl.store(destination + places, tl.load(source + places) + 1)
