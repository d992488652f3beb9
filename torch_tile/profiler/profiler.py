"""Tries a kernel on inputs made from its signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_tile.profiler.bench import do_bench
from torch_tile.utils.tensor import TensorSupplyType, copies_of, supply, torch_assert_close

if TYPE_CHECKING:
    from torch_tile._jit import JITKernel

Program = Callable[..., Any]


def _as_list(results: Any) -> list[Any]:
    if results is None:
        return []
    return list(results) if isinstance(results, list | tuple) else [results]


class Profiler:
    """Calling it calls the kernel. Checks run on copies, so they leave the tensors they are given alone."""

    def __init__(self, kernel: JITKernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        self.kernel = kernel
        self.supply_type = supply_type

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.kernel(*args, **options)

    @property
    def func(self) -> JITKernel:
        return self.kernel

    def make_inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        """`sizes` gives the dynamic sizes and scalar parameters, by name."""
        named = {str(name): value for name, value in (sizes or {}).items()}
        params = self.kernel.input_params
        for param in params:
            if param.buffer is None and param.name not in named:
                raise ValueError(f"{param.name} is a scalar, so no value can be made up for it. Supply the inputs.")
        inputs = [named[param.name] if param.buffer is None else None for param in params]
        tensors = [param for param in params if param.buffer is not None]
        whole = {name: value for name, value in named.items() if isinstance(value, int)}
        made = (
            supply(self.supply_type, param.dtype, *layout, self.kernel.default_device())
            for param, layout in zip(tensors, self.kernel.layouts(tensors, inputs, whole), strict=True)
        )
        return [next(made) if value is None else value for value in inputs]

    def device_of(self, inputs: Sequence[Any]) -> torch.device:
        tensor = next((value for value in inputs if isinstance(value, torch.Tensor)), None)
        return self.kernel.default_device() if tensor is None else tensor.device

    def _launch(self, *inputs: Any) -> Any:
        """The autotuner may check a kernel while torch.compile is tracing, and that is no part of the graph."""
        return self.kernel.launch(inputs)

    def _results(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """What it returns, or else what it leaves in the arguments that the kernel writes."""
        copies = copies_of(inputs)
        return _as_list(program(*copies)) or [copies[i] for i in self.kernel.written_inputs]

    def _both_results(self, reference: Program, inputs: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        inputs = self.make_inputs() if inputs is None else inputs
        return self._results(self._launch, inputs), self._results(reference, inputs)

    def assert_allclose(
        self,
        reference_program: Program,
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """By default one element in a hundred may be wrong. An output whose reference is None is not compared."""
        results, references = self._both_results(reference_program, input_tensors)
        if len(results) != len(references):
            raise AssertionError(f"the kernel has {len(results)} results, but the reference has {len(references)}")
        for index, (result, reference) in enumerate(zip(results, references, strict=True)):
            if reference is None:
                continue
            torch_assert_close(
                result,
                reference,
                rtol,
                atol,
                max_mismatched_ratio,
                check_dtype=False,
                base_name=f"result {index}",
                ref_name="the reference",
            )

    def manual_assert_close(
        self,
        reference_program: Program,
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Program | None = None,
    ) -> None:
        """Calls `manual_check_prog` with the list of the kernel's results and that of the reference's."""
        if manual_check_prog is None:
            raise ValueError("manual_assert_close needs a manual_check_prog")
        manual_check_prog(*self._both_results(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Raises AssertionError unless every rerun on the same inputs gives close results."""
        inputs = self.make_inputs()
        first = self._results(self._launch, inputs)
        for _ in range(repeat):
            for again, result in zip(self._results(self._launch, inputs), first, strict=True):
                torch_assert_close(again, result, 1e-5, 1e-8, 0, base_name="a rerun", ref_name="the first run")

    def run_once(self, func: Program | None = None) -> Any:
        return (func or self.kernel)(*self.make_inputs())

    def do_bench(
        self,
        func: Program | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: int | str | torch.device | None = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """The milliseconds that the kernel takes, or `func` on the same inputs."""
        inputs = self.make_inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        program = func or self.kernel
        return do_bench(
            lambda: program(*inputs),
            warmup,
            rep,
            n_warmup,
            n_repeat,
            quantiles,
            backend=backend,
            return_mode=return_mode,
            device=self.device_of(inputs) if device is None else device,
            early_stop_baseline=early_stop_baseline,
        )
