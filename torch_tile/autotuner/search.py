"""From candidates to the fastest one that is right."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from torch_tile._jit import JITKernel
from torch_tile._jit.compiling import Outcome, attempt, prepare_all
from torch_tile._jit.options import Options
from torch_tile._jit.settings import is_on, logger, tuning_threads
from torch_tile.autotuner import results
from torch_tile.autotuner.trial import Settings, Trials
from torch_tile.language.program import PrimFunc

Config = Mapping[str, Any]
Trace = Callable[[dict[str, Any]], PrimFunc]

_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class AutotuneResult:
    kernel: JITKernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None

    @property
    def func(self) -> PrimFunc:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()


def parameters_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name != "pass_configs"}


def checked(configs: Sequence[Config], signature: inspect.Signature) -> list[Config]:
    configs = list(configs)
    if not configs:
        raise ValueError("configs is empty, so there is nothing to tune")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return configs
    if unknown := {name for config in configs for name in parameters_of(config)} - signature.parameters.keys():
        raise ValueError(
            f"configs has {', '.join(sorted(unknown))}, but the parameters are {', '.join(signature.parameters)}"
        )
    return configs


def build(trace: Trace, config: Config, options: Options) -> JITKernel:
    kernel = JITKernel(trace(parameters_of(config)), options=options.under(config.get("pass_configs")))
    kernel.config = dict(config)
    return kernel


def _result(kernel: JITKernel, latency: float, ref_latency: float | None = None) -> AutotuneResult:
    kernel.latency, kernel.ref_latency = latency, ref_latency
    return AutotuneResult(kernel, kernel.config or {}, latency, ref_latency)


def _no_survivor(configs: Sequence[Config], failures: Sequence[Outcome]) -> RuntimeError:
    lines = [f"  {config}: {type(error).__name__}: {error}" for config, error in zip(configs, failures, strict=True)]
    error = RuntimeError("\n".join([f"none of the {len(configs)} configurations works:", *lines[:_FAILURES_SHOWN]]))
    error.__cause__ = failures[0] if isinstance(failures[0], Exception) else None
    return error


def search(
    trace: Trace, configs: Sequence[Config], options: Options, settings: Settings, inputs: list[Any] | None
) -> AutotuneResult:
    """`trace` makes a candidate from its parameters. Without `inputs`, `settings` says where they come from."""
    candidates = [attempt(build, trace, config, options) for config in configs]
    first = next((candidate for candidate in candidates if isinstance(candidate, JITKernel)), None)
    if first is None:
        raise _no_survivor(configs, candidates)
    device = first.get_profiler().device_of(inputs or ())

    # What a callback does cannot be made part of a key.
    kept = not settings.has_callbacks and not is_on("TILELANG_AUTO_TUNING_DISABLE_CACHE")
    key = results.key_for(candidates, settings, inputs, device)
    if kept and (known := results.load(key)) and isinstance(kernel := candidates[known.position], JITKernel):
        return _result(kernel, known.latency)

    # Timing starts when compiling has ended, so that neither disturbs the other.
    candidates = prepare_all(candidates, tuning_threads(), device, settings.timeout or math.inf)
    trials = Trials(settings, inputs)
    is_complete = True
    best: tuple[results.Winner, JITKernel, list[Any]] | None = None
    for position, candidate in enumerate(tqdm(candidates, desc=f"Tuning {first.name}", leave=False)):
        try:
            if isinstance(candidate, Exception):
                raise candidate
            latency, tried_on = trials.run(candidate)
        except Exception as error:
            logger.warning("%s: dropped %s: %s", first.name, configs[position], error)
            is_complete &= not isinstance(error, TimeoutError | torch.OutOfMemoryError)
            # A traceback would keep the candidate's tensors.
            candidates[position] = error if position == 0 else error.with_traceback(None)
            continue
        logger.info("%s: %s takes %.4f ms", first.name, configs[position], latency)
        if best is None or latency < best[0].latency:
            best = results.Winner(position, latency), candidate, tried_on
    if best is None:
        raise _no_survivor(configs, candidates)
    winner, kernel, tried_on = best
    # A busy machine's result should not outlive it.
    if kept and is_complete:
        results.save(key, winner)
    return _result(kernel, winner.latency, trials.reference_latency(kernel, tried_on))


def is_capturing() -> bool:
    """Nothing can be timed while a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def first_that_compiles(trace: Trace, configs: Sequence[Config], options: Options) -> JITKernel:
    failures: list[Outcome] = []
    for config in configs:
        try:
            kernel = build(trace, config, options)
            kernel.prepare()
        except Exception as error:
            failures.append(error)
        else:
            return kernel
    raise _no_survivor(configs, failures)
