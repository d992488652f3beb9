"""The autotuner as an object."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch_tile._jit import JITFunction
from torch_tile._jit.options import Options, OutIdx, PassConfigs, Target
from torch_tile.autotuner.inputs import get_autotune_inputs
from torch_tile.autotuner.search import AutotuneResult, Config, checked, search
from torch_tile.autotuner.trial import Settings


class AutoTuner:
    """Tunes a function that takes a configuration as keywords, and returns a `T.prim_func` or is a jit function."""

    def __init__(self, fn: Callable[..., Any], configs: Sequence[Config] | Callable[[], Sequence[Config]]) -> None:
        self.fn = fn
        self.configs = configs
        self.options = fn.options if isinstance(fn, JITFunction) else Options.of()
        self.settings = Settings(timeout=30)
        self._inputs: list[Any] | None = None

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Sequence[Config]) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: OutIdx = None,
        target: Target = None,
        execution_backend: str | None = None,
        target_host: Target = None,
        verbose: bool | None = None,
        pass_configs: PassConfigs = None,
    ) -> AutoTuner:
        """What is left out stays as a jit function has it."""
        given, known = Options.of(out_idx, execution_backend, target, verbose), self.options.under(pass_configs)
        place = known if target is None else given
        self.options = replace(
            known,
            out_idx=known.out_idx if out_idx is None else given.out_idx,
            kind=place.kind,
            chip=place.chip,
            verbose=known.verbose if verbose is None else verbose,
        )
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        """Takes the timing, input and checking options of `autotune`, and the `backend` of `do_bench`."""
        self.settings = replace(self.settings, **settings)
        self._inputs = get_autotune_inputs()  # `run` may come after the end of their `with` block
        return self

    def run(
        self,
        warmup: int | None = None,
        rep: int | None = None,
        timeout: float | None = None,
        use_pipeline: bool = False,
        enable_grouped_compile: bool = False,
        group_compile_size: int = 2,
        benchmark_devices: Sequence[int] | None = None,
        benchmark_multi_gpu: bool = False,
        early_stop: bool | None = None,
        early_stop_factor: float | None = None,
    ) -> AutotuneResult:
        """What is given here replaces what `set_profile_args` was given. Pipelining and grouping change no result."""
        if benchmark_multi_gpu or benchmark_devices:
            raise NotImplementedError("benchmark_multi_gpu and benchmark_devices: tuning uses the current device only")
        given = {
            "warmup": warmup,
            "rep": rep,
            "timeout": timeout,
            "early_stop": early_stop,
            "early_stop_factor": early_stop_factor,
        }
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        configs = checked(self.configs() if callable(self.configs) else self.configs, inspect.signature(self.fn))
        trace = self.fn.get_tir if isinstance(self.fn, JITFunction) else self.fn
        return search(
            lambda config: trace(**config),
            configs,
            self.options,
            replace(self.settings, **changes),
            get_autotune_inputs() or self._inputs,
        )

    __call__ = run
