"""Compiles traced functions, one at a time or side by side."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

import torch
from tqdm import tqdm

from torch_tile import _C
from torch_tile._jit.kernel import JITKernel
from torch_tile._jit.options import Flags, Options, OutIdx, PassConfigs, Target
from torch_tile._jit.settings import logger
from torch_tile.language.program import PrimFunc

Outcome = JITKernel | Exception

_SECONDS_BETWEEN_CHECKS = 0.1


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
    made: Sequence[Outcome], workers: int | None = None, device: torch.device | None = None, timeout: float = math.inf
) -> list[Outcome]:
    """Compiles those that are kernels. One that fails, or outlasts `timeout` seconds, is replaced by an error."""
    if workers is not None and workers < 1:
        raise ValueError(f"num_workers is {workers}, but must be at least 1")
    outcomes, workers = list(made), workers or len(os.sched_getaffinity(0))
    waiting = deque((index, kernel) for index, kernel in enumerate(made) if isinstance(kernel, JITKernel))
    running: dict[Future[None], tuple[int, float]] = {}
    # A compile cannot be interrupted. One that is given up keeps its thread until it ends, so the pool must grow.
    pool = ThreadPoolExecutor(len(made) + 1, initializer=_C.exchange_simulation, initargs=(_C.current_simulation(),))
    with ExitStack() as stack:
        stack.callback(pool.shutdown, wait=False)
        progress = stack.enter_context(tqdm(desc="Compiling", total=len(waiting), leave=False))
        while waiting or running:
            while waiting and len(running) < workers:
                index, kernel = waiting.popleft()
                deadline = time.monotonic() + timeout
                running[pool.submit(kernel.prepare, device or kernel.default_device())] = index, deadline
            wait(running, _SECONDS_BETWEEN_CHECKS, FIRST_COMPLETED)
            for future, (index, deadline) in list(running.items()):
                if future.done():
                    if isinstance(error := future.exception(), Exception):
                        outcomes[index] = error
                elif time.monotonic() > deadline:
                    outcomes[index] = TimeoutError(f"compiling takes more than the timeout of {timeout} s")
                else:
                    continue
                del running[future]
                progress.update()
    return outcomes


def kernels_of(outcomes: Sequence[Outcome], ignore_error: bool) -> list[JITKernel | None]:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            if not ignore_error:
                raise outcome
            logger.warning("kernel %d did not compile: %s", index, outcome)
    return [outcome if isinstance(outcome, JITKernel) else None for outcome in outcomes]
