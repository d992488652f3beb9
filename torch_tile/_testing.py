"""Hooks for tests and tuning. Not part of the public interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tile import _C

_hooks = torch.ops._tile_testing


class _Override:
    """A process-wide setting, so that it also reaches autograd's threads."""

    def __init__(self, apply: Callable[[str | None], None], default: str | None) -> None:
        self.apply = apply
        self.value = default

    @contextmanager
    def __call__(self, value: str) -> Iterator[None]:
        self.apply(value)
        previous, self.value = self.value, value
        try:
            yield
        finally:
            self.value = previous
            self.apply(previous)


_gemm_config = _Override(_hooks.force_gemm_config, None)
_lowering = _Override(_hooks.force_lowering, "")


def force_gemm_config(config: str) -> AbstractContextManager[None]:
    """Replaces the cost model's choice with, say, "tile_m=128 tile_n=256 stages=4"."""
    return _gemm_config(config)


def force_lowering(chip: str) -> AbstractContextManager[None]:
    """Makes real GPUs use only the features of an older chip."""
    return _lowering(chip)


class GemmPlan(NamedTuple):
    config: str
    program: str


def plan_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str = "none",
    out_dtype: torch.dtype | None = None,
    *,
    chip: str | None = None,
) -> GemmPlan:
    """What `torch.ops.tile.gemm` would run. With `chip`, no GPU is needed and the tensors may be on "meta"."""
    return GemmPlan(*_hooks.plan_gemm(a, b, bias, activation, out_dtype, chip))


def plan_scaled_gemm(*operands_and_scales: torch.Tensor, chip: str) -> GemmPlan:
    """The same for `torch.ops.tile.scaled_gemm`."""
    return GemmPlan(*_hooks.plan_scaled_gemm(*operands_and_scales, chip))


def plan_quantized_gemm(*arguments: object, chip: str) -> GemmPlan:
    """The same for x, the weight, its scales and zeros, the format and the group's size."""
    return GemmPlan("", _hooks.plan_quantized_gemm(*arguments, chip))


def plan_attention(call: Callable[[], object], chip: str) -> list[str]:
    """The program of each pass of attention that `call` makes on "meta" tensors, as it would be for `chip`."""
    plans = {
        torch.ops.tile._attention_forward.default: _hooks.plan_attention_forward,
        torch.ops.tile._attention_backward.default: _hooks.plan_attention_backward,
        torch.ops.tile.paged_attention.default: _hooks.plan_paged_attention,
        torch.ops.tile.mla_decode.default: _hooks.plan_mla_decode,
    }
    programs = []

    class Planner(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op in plans:
                programs.append(plans[op](*args, **(kwargs or {}), chip=chip))
            return op(*args, **(kwargs or {}))

    with Planner():  # type: ignore[no-untyped-call]
        call()
    return programs


def assemble(program: str, chip: str) -> list[_C.Binary]:
    """Compiles tile IR, with no GPU and no cache. Each kernel's `log` is the assembler's report."""
    return _C.assemble(program, chip)


def run_program(program: str, tensors: Sequence[torch.Tensor], scalars: Sequence[int | float] = ()) -> None:
    """Runs tile IR where the tensors are, or in the simulator. They must be laid out as the program declares."""
    _hooks.run_program(program, tensors, scalars)


class CompileCounts(NamedTuple):
    compiled: int
    loaded_from_disk: int


def compile_counts() -> CompileCounts:
    """Programs, since the process began."""
    return CompileCounts(*_C.compile_counts())
