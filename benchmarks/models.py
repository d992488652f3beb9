"""Times whole models under the backend, beside eager and Inductor. The method is in docs/backend.md.

Each contender has a process and empty caches of its own. They may compile side by side, but are timed one at a time.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from model_cases import CASES, Setting
from timing import alternate

from torch_tile._explain import record

INDUCTOR_MODES = ["default", "reduce-overhead", "max-autotune"]
CPU_MODELS = ["tiny", "bert-1x128", "gpt2-1x256"]
ROUND_SECONDS = 0.1
MOST_STEPS = 400  # a decoder's cache has room for these


class Worker:
    """One model under one compiler."""

    def __init__(self, model: str, contender: str, setting: Setting, caches: str) -> None:
        warnings.simplefilter("ignore")
        for name in ("TORCH_TILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(caches, name)
        self.build = CASES[model]
        self.setting = setting
        self.case = self.build(setting)
        self.marks_steps = contender in INDUCTOR_MODES[1:]
        backend, _, mode = ("inductor", "", contender) if contender in INDUCTOR_MODES else contender.partition(":")
        self.compiled = torch.compile(self.case.forward, backend=backend, mode=mode or None)
        torch.set_grad_enabled(self.case.trains)

    def seconds(self, steps: int, eager: bool = False) -> float:
        """Of each step."""
        forward = self.case.forward if eager else self.compiled
        self.case.rewind()
        self.wait()
        start = time.perf_counter()
        for _ in range(steps):
            if self.marks_steps:
                torch.compiler.cudagraph_mark_step_begin()
            self.case.step(forward)
        self.wait()
        return (time.perf_counter() - start) / steps

    def wait(self) -> None:
        if self.setting.device == "cuda":
            torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.empty_cache()

    def error_ratio(self) -> float:
        """Our RMS error against float32 over eager's, once the steps are replayed."""
        exact = self.build(replace(self.setting, exact=True))
        expected = exact.step(exact.forward)
        errors = []
        for forward in (self.compiled, self.case.forward):
            self.case.rewind()
            errors.append((self.case.step(forward) - expected).norm().item())
        # Eager in float32 is the reference itself, and a deep model has many roundings.
        return errors[0] / max(errors[1], 1e-5 * expected.norm().item())

    def peak_mebibytes(self, eager: bool) -> float:
        torch.cuda.reset_peak_memory_stats()
        self.seconds(1, eager)
        return torch.cuda.max_memory_allocated() / 2**20

    def plan(self) -> str:
        return str(record(lambda: self.seconds(1)))

    def top_kernels(self, count: int) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.seconds(3)
        kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
        rows = [
            f"{each.device_time_total / 3:9.1f} us = {each.count // 3:4} x {each.device_time:7.1f}  {each.key[:80]}"
            for each in kernels[:count]
        ]
        launches = sum(each.count for each in kernels if each.device_time_total) // 3
        return "\n".join([*rows, f"{launches} kernels in a step"])


def _start(*arguments: Any) -> None:
    global _worker
    _worker = Worker(*arguments)


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_worker, *arguments)


class Contender:
    def __init__(self, model: str, name: str, setting: Setting, warm: bool) -> None:
        self.model, self.name, self.setting, self.warm = model, name, setting, warm
        self.first_calls: list[float] = []
        self.failure: Exception | None = None

    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.process.submit(_call, method, *arguments).result()

    def compile(self, folder: str) -> None:
        caches = tempfile.mkdtemp(dir=folder)
        try:
            for is_second in [False, True][: 2 if self.warm and self.name != "aot_eager" else 1]:
                if is_second:
                    self.process.shutdown()
                self.process: ProcessPoolExecutor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self.process.submit(_start, self.model, self.name, self.setting, caches).result()
                self.first_calls.append(self(Worker.seconds, 1))
            self(Worker.release)
        except Exception as error:
            self.failure = error

    def measure(self, eager: bool = False) -> Callable[[], float]:
        self(Worker.seconds, 4, eager)
        steps = min(max(round(ROUND_SECONDS / self(Worker.seconds, 2, eager)), 2), MOST_STEPS)
        return partial(self, Worker.seconds, steps, eager)


def compare(ours: Contender, others: list[Contender], options: argparse.Namespace) -> bool:
    """Prints one model's figures, and says whether our result is right."""
    for each in (ours, *others):
        if each.failure is not None:
            print(f"  {each.name} failed: {each.failure!r:.1500}")
    if ours.failure is not None:
        return False
    others = [each for each in others if each.failure is None]
    timed = [(ours, False), (ours, True), *((each, False) for each in others if each.name != "aot_eager")]
    measures = [each.measure(eager) for each, eager in timed]
    error = ours(Worker.error_ratio)
    if not error <= 2:
        print(f"  WRONG: our error is {error:.3g} times eager's")
        return False
    times = alternate(*measures)
    for (each, eager), seconds in zip(timed, times, strict=True):
        figures = [f"{seconds * 1e3:9.4f} ms", f"{seconds / times[0]:5.2f}x ours"]
        if options.device == "cuda":
            figures.append(f"peak {each(Worker.peak_mebibytes, eager):6.0f} MiB")
        if not eager:
            figures += [f"{kind} {t:5.1f} s" for kind, t in zip(("cold", "warm"), each.first_calls, strict=False)]
        print(f"  {'eager' if eager else each.name:<16}", "  ".join(figures))
    for each in others:
        if each.name == "aot_eager":
            print(f"  {each.name:<16} cold {each.first_calls[0]:5.1f} s")
    print(f"  error {error:.2f}x eager's")
    if options.explain:
        print(ours(Worker.plan))
    if options.kernels:
        print(ours(Worker.top_kernels, options.kernels))
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="by default bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--mode", help="ours")
    parser.add_argument("--inductor", nargs="*", default=[], choices=INDUCTOR_MODES, help="modes to time as well")
    parser.add_argument("--first-calls", action="store_true", help="also with warm caches, and aot_eager's")
    parser.add_argument("--jobs", type=int, default=1, help="how many compile side by side")
    parser.add_argument("--layers", type=int, help="shortens every model")
    parser.add_argument("--explain", action="store_true", help="prints our plan")
    parser.add_argument("--kernels", type=int, metavar="N", help="prints those of ours that take a GPU the longest")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    models = options.models or (list(CASES) if on_gpu else CPU_MODELS)
    if unknown := set(models) - CASES.keys():
        parser.error(f"there is no model {', '.join(unknown)}")
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    setting = Setting(options.device, dtype, options.layers)
    names = [f"tile:{options.mode}" if options.mode else "tile", *options.inductor]
    names += ["aot_eager"] * options.first_calls
    table = [[Contender(model, name, setting, options.first_calls) for name in names] for model in models]

    all_right = True
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda each: each.compile(folder), [each for row in table for each in row]))
        for ours, *others in table:
            print(ours.model, flush=True)
            try:
                all_right &= compare(ours, others, options)
            except Exception as error:
                print(f"  failed: {error!r:.1500}")
                all_right = False
            for each in (ours, *others):
                if each.failure is None:
                    each.process.submit(_call, Worker.release)
                each.process.shutdown(wait=False)
    return not all_right


if __name__ == "__main__":
    sys.exit(main())
