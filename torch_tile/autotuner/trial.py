"""Checks and times one candidate after another."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tile._jit import JITKernel
from torch_tile.profiler.bench import Timer, check_backend
from torch_tile.utils.tensor import TensorSupplyType, copies_of


@dataclass(frozen=True)
class Settings:
    warmup: int = 25  # runs
    rep: int = 100  # runs
    timeout: float = 100  # seconds to compile one candidate, and again to check and time it; 0 for no limit
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str = "event"

    def __post_init__(self) -> None:
        for name, least in {"warmup": 0, "rep": 1, "timeout": 0, "early_stop_factor": 1}.items():
            if getattr(self, name) < least:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be at least {least}")
        if not isinstance(self.supply_type, TensorSupplyType):
            raise TypeError(f"supply_type is {self.supply_type!r}, not a TensorSupplyType")
        check_backend(self.backend)

    @property
    def has_callbacks(self) -> bool:
        return any(callback is not None for callback in (self.ref_prog, self.supply_prog, self.manual_check_prog))


class Trials:
    """Kernels and references see only copies of the inputs."""

    def __init__(self, settings: Settings, given_inputs: list[Any] | None) -> None:
        self._settings = settings
        self._given_inputs = given_inputs
        self._timers: dict[torch.device, Timer] = {}
        self._cached_inputs: dict[str, list[Any]] = {}
        self._best = math.inf

    def _inputs_for(self, kernel: JITKernel) -> list[Any]:
        settings = self._settings
        if self._given_inputs is not None:
            return self._given_inputs
        # Candidates may declare different shapes.
        key = repr([(param.dtype, param.shape, param.strides) for param in kernel.input_params])
        if key in self._cached_inputs:
            return self._cached_inputs[key]
        if settings.supply_prog is not None:
            inputs = list(settings.supply_prog(kernel.input_params))
        else:
            inputs = kernel.get_profiler(settings.supply_type).make_inputs()
        if settings.cache_input_tensors:
            self._cached_inputs[key] = inputs
        return inputs

    def _check(self, kernel: JITKernel, inputs: list[Any]) -> None:
        settings, profiler = self._settings, kernel.get_profiler()
        if settings.ref_prog is None or settings.skip_check:
            kernel.launch(tuple(copies_of(inputs)))
        elif settings.manual_check_prog is not None:
            profiler.manual_assert_close(settings.ref_prog, inputs, settings.manual_check_prog)
        else:
            profiler.assert_allclose(
                settings.ref_prog, inputs, settings.atol, settings.rtol, settings.max_mismatched_ratio
            )

    def _timer_for(self, kernel: JITKernel, inputs: list[Any]) -> Timer:
        device = kernel.get_profiler().device_of(inputs)
        if device not in self._timers:
            self._timers[device] = Timer(device, self._settings.backend)
        return self._timers[device]

    def run(self, kernel: JITKernel) -> tuple[float, list[Any]]:
        """The kernel's time in milliseconds, and the inputs it was tried on. Raises if it is wrong or too slow."""
        settings = self._settings
        deadline = time.monotonic() + (settings.timeout or math.inf)

        def check_time(still_needed: float = 0) -> None:
            if time.monotonic() + still_needed > deadline:
                raise TimeoutError(f"checking and timing take more than the timeout of {settings.timeout} s")

        inputs = self._inputs_for(kernel)
        self._check(kernel, inputs)
        check_time()
        timer, copies = self._timer_for(kernel, inputs), copies_of(inputs)

        def launch() -> None:
            check_time()
            kernel.launch(tuple(copies))

        estimate = timer.estimate(launch, 3)
        if settings.early_stop and estimate > settings.early_stop_factor * self._best:
            return estimate, inputs
        # Work that is queued on a GPU cannot be taken back.
        check_time((settings.warmup + settings.rep) * estimate / 1e3)
        latency = statistics.fmean(timer.times(launch, settings.warmup, settings.rep))
        check_time()
        self._best = min(self._best, latency)
        return latency, inputs

    def reference_latency(self, kernel: JITKernel, inputs: list[Any]) -> float | None:
        settings, reference = self._settings, self._settings.ref_prog
        if reference is None:
            return None
        timer, copies = self._timer_for(kernel, inputs), copies_of(inputs)
        return statistics.fmean(timer.times(lambda: reference(*copies), settings.warmup, settings.rep))
