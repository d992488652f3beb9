"""Times whole models under the backend, beside eager and Inductor. The method is in docs/performance.md.

Each compiler has a process and empty caches of its own for each model. They compile side by side, but are timed one at
a time.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

# Asking whether there is a GPU must not open its driver, or the workers could not be forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from model_cases import CASES, NOT_TRANSFORMERS, Setting
from timing import alternate

from torch_tile._explain import record

INDUCTOR_MODES = ["default", "reduce-overhead", "max-autotune"]
CPU_MODELS = ["tiny", "bert-1x128", "gpt2-1x256"]
ROUND_SECONDS = 0.05
MOST_STEPS = 400  # a decoder's cache has room for these
EAGER = "eager"


class Worker:
    """One model under one backend, in any of its modes."""

    def __init__(self, model: str, backend: str, setting: Setting, caches: str) -> None:
        warnings.simplefilter("ignore")
        for name in ("TORCH_TILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(caches, name)
        self.build, self.backend, self.setting = CASES[model], backend, setting
        self.case = self.build(setting)
        self.forwards = {EAGER: self.case.forward}
        torch.set_grad_enabled(self.case.trains)

    def seconds(self, mode: str, steps: int) -> float:
        """Of each step."""
        if mode not in self.forwards:
            self.forwards[mode] = torch.compile(self.case.forward, backend=self.backend, mode=mode)
        marks_steps = self.backend == "inductor" and mode != "default"
        self.case.rewind()
        self.wait()
        start = time.perf_counter()
        for _ in range(steps):
            if marks_steps:
                torch.compiler.cudagraph_mark_step_begin()
            self.case.step(self.forwards[mode])
        self.wait()
        return (time.perf_counter() - start) / steps

    def wait(self) -> None:
        if self.setting.device == "cuda":
            torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.empty_cache()

    def error_ratio(self, mode: str) -> float:
        """Our RMS error against float32 over eager's, once the steps are replayed."""
        exact = self.build(replace(self.setting, exact=True))
        expected = exact.step(exact.forward)
        errors = []
        for each in (mode, EAGER):
            self.case.rewind()
            errors.append((self.case.step(self.forwards[each]) - expected).norm().item())
        # Eager in float32 is the reference itself, and a deep model has many roundings.
        return errors[0] / max(errors[1], 1e-5 * expected.norm().item())

    def peak_mebibytes(self, mode: str) -> float:
        self.case.rewind()
        torch.cuda.reset_peak_memory_stats()
        self.seconds(mode, 1)
        return torch.cuda.max_memory_allocated() / 2**20

    def plan(self, mode: str) -> str:
        return str(record(lambda: self.seconds(mode, 1)))

    def top_kernels(self, mode: str, count: int) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.seconds(mode, 3)
        kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
        rows = [
            f"{each.device_time_total / 3:7.0f} us = {each.count // 3:3} x {each.device_time:6.1f} {each.key[:56]}"
            for each in kernels[:count]
        ]
        launches = sum(each.count for each in kernels if each.device_time_total) // 3
        return "\n".join([*rows, f"{launches} kernels in a step"])


def _start(*arguments: Any) -> None:
    global _worker
    _worker = Worker(*arguments)


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_worker, *arguments)


@dataclass
class Contender:
    """Its first calls and peak memory are those of its first mode."""

    model: str
    backend: str
    modes: list[str]
    setting: Setting
    caches: str
    figures: dict[str, float] = field(default_factory=dict)
    failure: Exception | None = None

    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.process.submit(_call, method, *arguments).result()

    def first_call(self, kind: str, patience: float) -> None:
        """In a new process, which stays only if it is still to be timed."""
        self.process = ProcessPoolExecutor(1)
        stays = kind == "cold" and self.backend != "aot_eager"
        watchdog = threading.Timer(patience, os.kill, [self.process.submit(os.getpid).result(), signal.SIGKILL])
        watchdog.start()
        try:
            self.process.submit(_start, self.model, self.backend, self.setting, self.caches).result()
            self.figures[kind] = self(Worker.seconds, self.modes[0], 1)
            if stays and self.setting.device == "cuda":
                self.figures["peak"] = self(Worker.peak_mebibytes, self.modes[0])
            for mode in self.modes[1:] if stays else []:
                self(Worker.release)
                self(Worker.seconds, mode, 1)
            self(Worker.release)
        except Exception as error:
            self.failure = error
            print(f"{self.model} failed under {self.backend}: {error!r:.1500}", flush=True)
        watchdog.cancel()
        if not stays or self.failure is not None:
            self.process.shutdown()

    def measure(self, mode: str) -> Callable[[], float]:
        self(Worker.seconds, mode, 4)
        steps = min(max(round(ROUND_SECONDS / self(Worker.seconds, mode, 2)), 3), MOST_STEPS)
        return partial(self, Worker.seconds, mode, steps)


def compare(ours: Contender, inductor: Contender | None, options: argparse.Namespace) -> None:
    """Prints one model's times, if our result is right."""
    mode = ours.modes[0]
    measures = {"ours": ours.measure(mode), EAGER: ours.measure(EAGER)}
    error = ours(Worker.error_ratio, mode)
    if not error <= 2:
        raise ValueError(f"our error is {error:.3g} times eager's")
    ours(Worker.release)
    if inductor is not None and inductor.failure is None:
        measures |= {each: inductor.measure(each) for each in inductor.modes}
    times = dict(zip(measures, alternate(*measures.values()), strict=True))
    ours.figures["speed"] = min(seconds for name, seconds in times.items() if name != "ours") / times["ours"]
    shown = ", ".join(f"{name} {seconds * 1e3:.4g}" for name, seconds in times.items())
    print(f"{ours.model}: {shown} ms. {ours.figures['speed']:.2f}x the best. Error {error:.2f}x eager's", flush=True)
    if options.explain:
        print(ours(Worker.plan, mode))
    if options.kernels:
        print(ours(Worker.top_kernels, mode, options.kernels))


def summarize(table: list[dict[str, Contender]]) -> None:
    columns = [(kind, backend) for kind in ("cold", "warm", "peak") for backend in table[0]]
    columns = [(kind, backend) for kind, backend in columns if any(kind in row[backend].figures for row in table)]
    print("\nFirst calls in seconds, and peak memory in MiB")
    print(" " * 14, *(f"{kind + ' ' + backend:>14}" for kind, backend in columns))
    for row in table:
        figures = [row[backend].figures.get(kind, float("nan")) for kind, backend in columns]
        print(f"{row['tile'].model:<14}", *(f"{figure:14.1f}" for figure in figures))
    transformers = [row["tile"].figures for row in table if row["tile"].model not in NOT_TRANSFORMERS]
    if speeds := [figures["speed"] for figures in transformers if "speed" in figures]:
        geomean = statistics.geometric_mean(speeds)
        print(f"{len(speeds)} transformers: geomean {geomean:.2f}x the best of the others, at least {min(speeds):.2f}x")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="by default bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--mode", default="default", help="ours")
    parser.add_argument("--inductor", nargs="*", default=[], choices=INDUCTOR_MODES, help="modes to time as well")
    parser.add_argument("--first-calls", action="store_true", help="also with warm caches, and aot_eager's")
    parser.add_argument("--jobs", type=int, default=1, help="how many compile side by side")
    parser.add_argument("--patience", type=float, default=3600, help="seconds after which a compiler is given up")
    parser.add_argument("--layers", type=int, help="shortens every model")
    parser.add_argument("--explain", action="store_true", help="prints our plan")
    parser.add_argument("--kernels", type=int, metavar="N", help="prints those of ours that take a GPU the longest")
    options = parser.parse_args()
    options.models = options.models or (list(CASES) if options.device == "cuda" else CPU_MODELS)
    if unknown := set(options.models) - CASES.keys():
        parser.error(f"there is no model {', '.join(unknown)}")
    return options


def choose_start_method(device: str) -> None:
    """Forking from a server saves each worker seconds of imports, but fails if one of those has opened the GPU."""
    multiprocessing.set_forkserver_preload(["model_cases", "torch._dynamo"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as probe:
        error = probe.submit(torch.cuda.init).exception() if device == "cuda" else None
    if error is not None:
        print(f"Workers start from scratch, as a forked one failed: {error!r:.200}")
    multiprocessing.set_start_method("forkserver" if error is None else "spawn", force=True)


def main() -> int:
    options = parse_options()
    dtype = getattr(torch, options.dtype or ("bfloat16" if options.device == "cuda" else "float32"))
    setting = Setting(options.device, dtype, options.layers)
    modes = {"tile": [options.mode], "aot_eager": ["default"] * options.first_calls, "inductor": options.inductor}
    start = time.perf_counter()
    choose_start_method(options.device)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        table = [
            {
                backend: Contender(model, backend, own, setting, os.path.join(folder, model, backend))
                for backend, own in modes.items()
                if own
            }
            for model in options.models
        ]

        def first_calls(kind: str, *backends: str) -> None:
            waiting = [each for row in table for each in row.values() if each.backend in backends and not each.failure]
            if not waiting:
                return
            list(pool.map(lambda each: each.first_call(kind, options.patience), waiting))
            taken = ", ".join(
                f"{each.model} {each.figures.get(kind, 0):.1f}" for each in waiting if each.backend == backends[0]
            )
            print(
                f"[{time.perf_counter() - start:.0f} s] {kind} first calls of {backends[0]}: {taken}",
                flush=True,
            )

        # Inductor's workers take every core, so it compiles apart.
        first_calls("cold", "tile", "aot_eager")
        first_calls("cold", "inductor")
        for row in table:
            ours = row["tile"]
            try:
                if ours.failure is None:
                    compare(ours, row.get("inductor"), options)
            except Exception as error:
                ours.failure = error
                print(f"{ours.model} failed: {error!r:.1500}", flush=True)
            for each in row.values():
                each.process.shutdown(wait=False)
        if options.first_calls:
            first_calls("warm", "tile", "inductor")
    summarize(table)
    return any(row["tile"].failure for row in table)


if __name__ == "__main__":
    sys.exit(main())
