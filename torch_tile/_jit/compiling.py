"""Compiles traced functions, one at a time or side by side."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

import torch
from tqdm import tqdm

from torch_tile import _C
from torch_tile._jit.kernel import JITKernel
from torch_tile._jit.options import Flags, Options, OutIdx, PassConfigs, Target
from torch_tile._jit.settings import logger
from torch_tile.language.program import PrimFunc

Outcome = JITKernel | Exception


def compile(
    func: PrimFunc,
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: Target = None,
    target_host: Target = None,
    verbose: bool | None = None,
    pass_configs: PassConfigs = None,
    compile_flags: Flags = None,
) -> JITKernel:
    """`out_idx` names the parameters that a call allocates and returns."""
    options = Options.of(out_idx, execution_backend, target, verbose, pass_configs, compile_flags)
    kernel = JITKernel(func, options=options)
    kernel.prepare_if_target_is_known()
    return kernel


def par_compile(
    funcs: Iterable[PrimFunc],
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: Target = None,
    target_host: Target = None,
    verbose: bool | None = None,
    pass_configs: PassConfigs = None,
    compile_flags: Flags = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
) -> list[JITKernel | None]:
    """`compile` for each, in parallel. With `ignore_error`, a failure leaves None in its place."""
    options = Options.of(out_idx, execution_backend, target, verbose, pass_configs, compile_flags)
    made = [attempt(JITKernel, func, options=options) for func in funcs]
    return kernels_of(prepare_all(made, num_workers), ignore_error)


def attempt(make: Callable[..., JITKernel], *args: object, **kwargs: object) -> Outcome:
    try:
        return make(*args, **kwargs)
    except Exception as error:
        return error


def prepare_all(
    made: Sequence[Outcome], workers: int | None = None, device: torch.device | None = None
) -> list[Outcome]:
    """Compiles those that are kernels. One that fails is replaced by its error."""
    outcomes = list(made)
    with ThreadPoolExecutor(
        workers or len(os.sched_getaffinity(0)), initializer=_C.exchange_simulation, initargs=(_C.current_simulation(),)
    ) as pool:
        pending: dict[Future[None], int] = {
            pool.submit(kernel.prepare, device or kernel.default_device()): index
            for index, kernel in enumerate(made)
            if isinstance(kernel, JITKernel)
        }
        try:
            for future in tqdm(as_completed(pending), desc="Compiling", total=len(pending), leave=False):
                if isinstance(error := future.exception(), Exception):
                    outcomes[pending[future]] = error
        finally:
            pool.shutdown(cancel_futures=True)
    return outcomes


def kernels_of(outcomes: Sequence[Outcome], ignore_error: bool) -> list[JITKernel | None]:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            if not ignore_error:
                raise outcome
            logger.warning("kernel %d did not compile: %s", index, outcome)
    return [outcome if isinstance(outcome, JITKernel) else None for outcome in outcomes]
