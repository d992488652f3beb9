"""Times the same kernel source under torch_tile and under TileLang, which must be installed. Needs a GPU.

Each kernel and compiler has a process of its own, with empty caches. Cold compile is the time from the call of the jit
function to the return of the first launch, with one compiler's processes working side by side. Every element is then
checked against float64, and the two compilers' CUDA graphs are timed in turn.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tilelang_examples
import torch
from language_cases import CASES
from timing import Replay, alternate, copies_to_rotate, host_microseconds

COMPILERS = ("torch_tile", "TileLang")
LARGEST_ERROR = 8  # in the units of Case.error
PATIENCE_SECONDS = 60
LAUNCHES = 500


def choose(compiler: str) -> None:
    """Decides what `import tilelang` gives."""
    if compiler == "torch_tile":
        import_module("torch_tile").alias_tilelang()


def preparer(name: str, examples: Path | None) -> Callable[..., Any]:
    if examples is None:
        return getattr(import_module("language_kernels"), f"prepare_{name}")
    return partial(getattr(tilelang_examples, f"prepare_{name}"), tilelang_examples.load(examples, name))


class Subject:
    """One case under one compiler."""

    def __init__(self, compiler: str, name: str, examples: Path | None) -> None:
        choose(compiler)
        self.case, self.prepare = CASES[name], preparer(name, examples)
        torch.manual_seed(0)
        first = self.case.inputs(*self.case.sizes)
        copies = copies_to_rotate(sum(tensor.nbytes for tensor in first))
        self.inputs = [first, *(self.case.inputs(*self.case.sizes) for _ in range(copies - 1))]
        torch.cuda.synchronize()

    def first_call(self) -> float:
        """Seconds to trace, compile, load and launch."""
        start = time.perf_counter()
        _, self.function = self.prepare(*self.case.sizes)
        outputs = self.function(*self.inputs[0])
        seconds = time.perf_counter() - start
        self.outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return seconds

    def error(self) -> float:
        return self.case.error(self.inputs[0], self.outputs)

    def capture(self) -> int:
        self.replay = Replay(self.function, self.inputs)
        return self.replay.replays_in_a_round()

    def microseconds(self, replays: int) -> float:
        return self.replay.microseconds(replays)


class Launches:
    """A sum of two small vectors into a third, with all checks on."""

    def __init__(self, compiler: str) -> None:
        choose(compiler)
        x, y, out = (torch.randn(1024, device="cuda") for _ in range(3))
        if compiler == "Triton":
            add = import_module("triton_gemm").add
            self.calls = dict.fromkeys(("kernel", "function"), lambda: add[(1,)](x, y, out, 1024))
        else:
            add = import_module("language_kernels").add
            kernel = add.compile(x, y, out)
            self.calls = {"kernel": lambda: kernel(x, y, out), "function": lambda: add(x, y, out)}
        for call in self.calls.values():
            out.zero_()
            call()
            torch.testing.assert_close(out, x + y)

    def microseconds(self, form: str) -> float:
        return host_microseconds(self.calls[form], LAUNCHES)


class WorkerError(Exception):
    pass


class Worker:
    """An object in a process of its own. Its construction, and each method that is sent to it, gives one reply."""

    def __init__(self, make: Callable[[], object], caches: str) -> None:
        self.pipe, other_end = multiprocessing.Pipe()
        arguments = (make, tempfile.mkdtemp(dir=caches), other_end)
        self.process = multiprocessing.get_context("fork").Process(target=self._serve, args=arguments, daemon=True)
        self.process.start()
        other_end.close()

    @staticmethod
    def _serve(make: Callable[[], object], cache: str, pipe: Connection) -> None:
        os.environ.update(TORCH_TILE_CACHE_DIR=cache, TILELANG_CACHE_DIR=cache, TILELANG_PRINT_ON_COMPILATION="0")
        try:
            served = make()
            pipe.send(None)
            while True:
                method, *arguments = pipe.recv()
                pipe.send(getattr(served, method)(*arguments))
        except Exception:
            pipe.send(WorkerError(traceback.format_exc(limit=-2)))

    def send(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, *arguments))

    def reply(self) -> Any:
        if not self.pipe.poll(PATIENCE_SECONDS):
            self.process.kill()
            raise WorkerError(f"no answer in {PATIENCE_SECONDS} s")
        try:
            answer = self.pipe.recv()
        except EOFError:
            raise WorkerError("the process died") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def ask(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.reply()


class Team:
    """Workers by name. One that fails is reported and left out from then on."""

    def __init__(self, title: str, makers: dict[str, Callable[[], object]], caches: str) -> None:
        self.title, self.size = title, len(makers)
        self.workers = {name: Worker(make, caches) for name, make in makers.items()}

    def replies(self) -> dict[str, Any]:
        answers = {}
        for name, worker in list(self.workers.items()):
            try:
                answers[name] = worker.reply()
            except WorkerError as error:
                print(f"{name} failed under {self.title}: {error}", flush=True)
                del self.workers[name]
        return answers

    def ask(self, method: str) -> dict[str, Any]:
        """All of them, side by side."""
        for worker in self.workers.values():
            worker.send(method)
        return self.replies()

    def is_whole(self) -> bool:
        return len(self.workers) == self.size


def compare_kernels(ours: Team, peer: Team) -> bool:
    """Prints the table, and says whether all our results are right."""
    teams = ours, peer
    seconds, errors, replays = ([team.ask(step) for team in teams] for step in ("first_call", "error", "capture"))
    print(f"\n{'':<20}{'Run time, us':>30}{'Cold compile, s':>27}{'Error':>18}")
    print(f"{'':<20}{'ours':>11}{'TileLang':>11}{'speed':>8}{'ours':>9}{'TileLang':>10}{'speed':>8}", end="")
    print(f"{'ours':>8}{'TileLang':>10}")
    speeds: dict[str, list[float]] = {"Run time": [], "Cold compile": []}
    for name in [name for name in ours.workers if name in peer.workers]:
        times = alternate(*(partial(team.workers[name].ask, "microseconds", replays[1][name]) for team in teams))
        run, compile = times[1] / times[0], seconds[1][name] / seconds[0][name]
        speeds["Run time"].append(run)
        speeds["Cold compile"].append(compile)
        print(
            f"{name:<20}{times[0]:>11.1f}{times[1]:>11.1f}{run:>7.2f}x{seconds[0][name]:>9.2f}{seconds[1][name]:>10.2f}"
            f"{compile:>7.1f}x{errors[0][name]:>8.2f}{errors[1][name]:>10.2f}",
            flush=True,
        )
    for title, ratios in speeds.items():
        if ratios:
            print(f"{title}: {len(ratios)} kernels, geomean {statistics.geometric_mean(ratios):.3f}x", end="")
            print(f", worst {min(ratios):.2f}x")
    wrong = [name for name, error in errors[0].items() if not error <= LARGEST_ERROR]
    if wrong:
        print(f"WRONG RESULTS: {', '.join(wrong)}")
    return not wrong


def compare_launches(team: Team) -> None:
    print(f"\n{'Host time per launch, us':<28}{''.join(f'{name:>12}' for name in team.workers)}{'ours / Triton':>16}")
    for form, title in (("kernel", "a compiled kernel"), ("function", "an eager-style function")):
        times = alternate(*(partial(worker.ask, "microseconds", form) for worker in team.workers.values()))
        print(f"{title:<28}{''.join(f'{taken:>12.2f}' for taken in times)}{times[0] / times[-1]:>15.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=Path, help="TileLang's examples folder, to time its kernels and not ours")
    parser.add_argument("--only", nargs="+", choices=[*CASES, "launch"], default=[*CASES, "launch"])
    options = parser.parse_args()
    names = [name for name in CASES if name in options.only]
    with tempfile.TemporaryDirectory() as caches:
        # These also bring both compilers' files into memory before any compile is timed.
        launchers = (*COMPILERS, "Triton") if "launch" in options.only else ()
        launches = Team("launch", {compiler: partial(Launches, compiler) for compiler in launchers}, caches)
        teams = [
            Team(compiler, {name: partial(Subject, compiler, name, options.examples) for name in names}, caches)
            for compiler in COMPILERS
        ]
        for team in (launches, *teams):
            team.replies()
        print(f"PyTorch {torch.__version__}, kernels from {options.examples or 'language_kernels.py'}")
        is_right = not names or compare_kernels(*teams)
        if {"torch_tile", "Triton"} <= launches.workers.keys():
            compare_launches(launches)
    sys.exit(not (is_right and all(team.is_whole() for team in (launches, *teams))))


if __name__ == "__main__":
    main()
