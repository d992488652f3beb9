"""How long a function takes, in milliseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from torch_tile.utils.tensor import default_device

Function = Callable[[], Any]

_ESTIMATE_RUNS = 5
_GRAPH_REPLAYS = 10
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
}


def _by_clock(fn: Function, runs: int, _evict: Function) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        fn()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _by_events(fn: Function, runs: int, evict: Function) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    for start, end in events:
        evict()
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _by_cupti(fn: Function, runs: int, evict: Function) -> list[float]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(runs):
            evict()
            fn()
        torch.cuda.synchronize()
    on_gpu = [
        e for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA and not e.is_user_annotation
    ]
    times: list[float] = []
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if "FillFunctor<c10::complex<double>" in event.name:  # the eviction, with which a run begins
            times.append(0.0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1e3
    if not times:
        raise RuntimeError('CUPTI reported no kernels. Use backend="event".')
    return times


def _by_graph(fn: Function, runs: int, evict: Function) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(runs):
            fn()
    return [total / runs for total in _by_events(graph.replay, _GRAPH_REPLAYS, evict)]


_BACKENDS = {"event": _by_events, "cupti": _by_cupti, "cudagraph": _by_graph}


def check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend is {backend!r}, not one of {', '.join(_BACKENDS)}")


class Timer:
    """Times runs on a GPU, after evicting its L2 cache, or on the CPU with a monotonic clock."""

    def __init__(self, device: torch.device, backend: str = "event", cache_size: int = 256) -> None:
        check_backend(backend)
        self._on_gpu = device.type == "cuda"
        self._device = device
        self._measure = _BACKENDS[backend] if self._on_gpu else _by_clock
        # Nothing else fills with this type, so the eviction's kernel can be told by its name.
        elements = max(cache_size * 2**20 // 16, 1) if self._on_gpu else 0
        self._cache = torch.empty(elements, dtype=torch.complex128, device=device)

    def _evict(self) -> None:
        self._cache.fill_(1)

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._on_gpu else nullcontext()

    def estimate(self, fn: Function, runs: int) -> float:
        """The mean of a few runs."""
        with self._on_device():
            return statistics.fmean((_by_events if self._on_gpu else _by_clock)(fn, runs, self._evict))

    def cost(self, fn: Function, runs: int) -> float:
        """What a run takes out of a budget of time, its eviction included."""

        def evict_and_run() -> None:
            self._evict()
            fn()

        return self.estimate(evict_and_run if self._on_gpu else fn, runs)

    def times(self, fn: Function, warmup: int, runs: int) -> list[float]:
        with self._on_device():
            for _ in range(warmup):
                fn()
            return self._measure(fn, runs, self._evict)


def do_bench(
    fn: Function,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: int | str | torch.device | None = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """`warmup` and `rep` are budgets in milliseconds, unless `_n_warmup` and `_n_repeat` give counts.

    With several `quantiles` the result is a list. If a first estimate is above `early_stop_baseline`, it is the result.
    """
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode is {return_mode!r}, not one of {', '.join(_SUMMARIES)}")
    timer = Timer(default_device() if device is None else torch.device(device), backend, cache_size)
    fn()
    if early_stop_baseline is not None and (estimate := timer.estimate(fn, _ESTIMATE_RUNS)) > early_stop_baseline:
        times = [estimate]
    else:
        cost = max(timer.cost(fn, _ESTIMATE_RUNS), 1e-3)
        times = timer.times(fn, _n_warmup or max(int(warmup / cost), 1), _n_repeat or max(int(rep / cost), 1))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    points = torch.tensor(times, dtype=torch.float64).quantile(torch.tensor(quantiles, dtype=torch.float64)).tolist()
    return points[0] if len(points) == 1 else points
