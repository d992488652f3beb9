"""The autotuner, the profiler and the testing helpers. Time is a fake clock, which launches move."""

import re
import runpy
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from jit_kernels import accumulate, eager_add, scale

import torch_tile
import torch_tile.language as T
from torch_tile import TensorSupplyType
from torch_tile.autotuner import AutoTuner, autotune, set_autotune_inputs
from torch_tile.profiler import do_bench
from torch_tile.testing import torch_assert_close
from torch_tile.utils.tensor import get_tensor_supply

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TILES = [{"tile": 16}, {"tile": 32}, {"tile": 64}]
SECONDS = {16: 3.0, 32: 1.0, 64: 1.5}
QUICK = {"warmup": 1, "rep": 2}


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


class Clock:
    def __init__(self):
        self.now = 0.0
        self.launches = Counter()
        self.arguments = []

    def advance(self, seconds):
        self.now += seconds

    def on_launch(self, kernel, args):
        tile = (kernel.config or {}).get("tile")
        self.launches[tile] += 1
        self.arguments.append(args)
        self.advance(SECONDS.get(tile, 1.0))


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TILE_CACHE_DIR", str(tmp_path))
    clock = Clock()
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    with torch_tile.add_launch_hooks(clock.on_launch):
        yield clock


def tuned(factory=scale, configs=TILES, out_idx=-1, **settings):
    return autotune(configs=configs, **(QUICK | settings))(torch_tile.jit(factory, out_idx=out_idx, target="llvm"))


def double(x):
    return x * 2


def test_the_fastest_wins_and_is_remembered(clock, capsys):
    make = tuned(ref_prog=lambda x: (clock.advance(5), x * 2)[1])
    kernel = make(100)
    assert kernel.get_tuner_result() == {"latency": 1000, "config": {"tile": 32}, "ref_latency": 5000}
    assert "Tuning scaled" in capsys.readouterr().err
    clock.launches.clear()
    assert make(100) is make(n=100) is kernel
    assert not clock.launches
    assert kernel(torch.ones(100)).tolist() == [2] * 100


def test_giving_a_tuned_parameter_skips_tuning(clock):
    assert tuned()(100, tile=8).config is None
    assert not clock.launches


def test_warmup_and_rep_are_counts(clock):
    counts = []
    for settings in ({"warmup": 1, "rep": 1}, {"warmup": 4, "rep": 1}, {"warmup": 1, "rep": 8}):
        clock.launches.clear()
        tuned(**settings)(100)
        counts.append(clock.launches[32])
    assert (counts[1] - counts[0], counts[2] - counts[0]) == (3, 7)


def test_timeout_drops_slow_candidates_without_running_them_out(clock, caplog):
    assert tuned(timeout=20, rep=10)(100).config == {"tile": 32}
    assert re.findall(r"dropped \{'tile': (\d+)\}: .* timeout of 20 s", caplog.text) == ["16", "64"]
    assert clock.launches[16] < 10
    with raises(RuntimeError, "none of the 3 configurations works:\n  {'tile': 16}: TimeoutError"):
        tuned(timeout=2)(100)


def test_timeout_gives_up_a_slow_compile_and_keeps_no_result(clock, caplog, monkeypatch):
    prepare, release = torch_tile.JITKernel.prepare, threading.Event()

    def stall(kernel, device=None):
        if kernel.config == {"tile": 32}:
            clock.advance(1000)
            release.wait()
        prepare(kernel, device)

    monkeypatch.setenv("TILELANG_AUTO_TUNING_CPU_COUNTS", "1")
    monkeypatch.setattr(torch_tile.JITKernel, "prepare", stall)
    try:
        assert tuned(timeout=50)(100).config == {"tile": 64}
    finally:
        release.set()
    assert "dropped {'tile': 32}: compiling takes more than the timeout of 50 s" in caplog.text
    monkeypatch.setattr(torch_tile.JITKernel, "prepare", prepare)
    assert tuned(timeout=50)(100).config == {"tile": 32}


def test_early_stop_cuts_hopeless_candidates_short(clock):
    tuned(configs=TILES[::-1], rep=10, early_stop=True, early_stop_factor=2)(100)
    assert clock.launches[16] < 10 < clock.launches[32] == clock.launches[64]


def sloppy(n, tile):
    """The fastest tile gives 2.1 in place of 2."""
    return scale(n, 2.1 if tile == 32 else 2, tile)


def one_in_ten(x):
    return torch.where(torch.arange(100) < 10, x * 2, x * 2.1)


@pytest.mark.parametrize(
    ("settings", "tile"),
    [
        ({}, 32),
        ({"ref_prog": double}, 64),
        ({"ref_prog": double, "skip_check": True}, 32),
        ({"ref_prog": double, "rtol": 0.06, "atol": 0}, 32),
        ({"ref_prog": double, "rtol": 0, "atol": 0.11}, 32),
        ({"ref_prog": double, "rtol": 0.04, "atol": 0.01}, 64),
        ({"ref_prog": one_in_ten, "max_mismatched_ratio": 0.1}, 32),
        ({"ref_prog": double, "manual_check_prog": lambda results, references: None}, 32),
        ({"ref_prog": double, "rtol": 1, "manual_check_prog": torch.testing.assert_close}, 64),
    ],
)
def test_checks_decide_the_winner(clock, settings, tile):
    assert tuned(sloppy, supply_type=TensorSupplyType.One, **settings)(100).config == {"tile": tile}


def test_too_many_mismatches_leave_no_winner(clock):
    with raises(RuntimeError, "90 of 100 elements differ"):
        tuned(sloppy, supply_type=TensorSupplyType.One, ref_prog=one_in_ten, max_mismatched_ratio=0.09)(100)


def test_candidates_that_do_not_compile_are_dropped(clock):
    assert tuned(configs=[{"tile": "wide"}, {"tile": 16}])(100).config == {"tile": 16}


@pytest.mark.parametrize(("settings", "draws"), [({}, 3), ({"cache_input_tensors": True}, 1)])
def test_inputs_are_drawn_for_each_candidate_unless_cached(clock, settings, draws):
    asked = []

    def supply_prog(params):
        asked.append([(param.name, param.shape) for param in params])
        return [torch.full((100,), 7.0)]

    tuned(supply_prog=supply_prog, **settings)(100)
    assert asked == [[("x", (100,))]] * draws
    assert {args[0][0].item() for args in clock.arguments} == {7}
    clock.arguments.clear()
    tuned(**settings)(100)
    assert len({args[0].sum().item() for args in clock.arguments}) == draws


def test_the_callers_tensors_are_left_alone(clock):
    total, x = torch.ones(100), torch.ones(100)
    with raises(RuntimeError, "weight is a scalar"):
        tuned(accumulate, out_idx=None)(100)
    with set_autotune_inputs(total, x, 2.0):
        make = tuned(accumulate, out_idx=None, ref_prog=lambda total, x, weight: total.add_(x.mul_(weight)))
        assert make(100).config == {"tile": 32}
    assert total.tolist() == x.tolist() == [1] * 100


def test_an_eager_function_tunes_on_its_own_arguments_and_runs(clock):
    add, x = autotune(configs=lambda x, y, **_: TILES, **QUICK)(eager_add()), torch.randn(3, 40)
    assert torch.equal(add(x, x, alpha=3), x + 3 * x)
    assert add.compile(x, x).config == {"tile": 32}
    clock.launches.clear()
    add(x[:2], x[:2])
    assert clock.launches == {32: 1}


def test_do_not_specialize_reuses_the_winner(clock):
    make = tuned(do_not_specialize=["n"])
    make(100)
    clock.launches.clear()
    kernel = make(50)
    assert not clock.launches
    assert kernel.config == {"tile": 32}
    assert kernel(torch.ones(50)).tolist() == [2] * 50


def test_do_not_specialize_covers_the_sizes_of_a_tensor(clock):
    add = autotune(configs=TILES, do_not_specialize=["x"], **QUICK)(eager_add())
    add(torch.ones(3, 40), torch.ones(3, 40))
    clock.launches.clear()
    assert torch.equal(add(torch.ones(3, 50), torch.ones(3, 50)), torch.full((3, 50), 2.0))
    assert clock.launches == {32: 1}


@pytest.mark.parametrize(("value", "retunes"), [("On", True), ("false", False)])
def test_results_may_be_kept_off_the_disk(clock, monkeypatch, value, retunes):
    monkeypatch.setenv("TILELANG_AUTO_TUNING_DISABLE_CACHE", value)
    tuned()(100)
    clock.launches.clear()
    tuned()(100)
    assert bool(clock.launches) == retunes


def test_results_are_kept_on_disk_under_complete_keys(clock):
    def retunes(size=100, **settings):
        def factory(tile):
            return scale(size, tile=tile)

        clock.launches.clear()
        kernel = tuned(factory, **settings)()
        assert (kernel.config, kernel.latency) == ({"tile": 32}, 1000)
        return bool(clock.launches)

    assert retunes()
    assert not retunes()
    for change in ({"size": 101}, {"out_idx": None}, {"skip_check": True}, {"rep": 3}, {"configs": TILES[:2]}):
        assert retunes(**change), change
        assert not retunes(**change), change
    assert retunes(ref_prog=double)
    assert retunes(ref_prog=double)


def test_the_object_form(clock):
    configs = [{"tile": 16}, {"tile": 32, "pass_configs": {"tl.enable_fast_math": True}}]
    tuner = AutoTuner.from_kernel(lambda tile: scale(100, tile=tile), configs)
    tuner.set_compile_args(out_idx=[-1], target="llvm").set_profile_args(ref_prog=double, rep=1000)
    result = tuner.run(warmup=1, rep=2)
    assert (result.config, result.latency, result.func.name) == (configs[1], 1000, "scaled")
    assert result.kernel.options.fast_math
    assert "scaled" in result.libcode


def test_the_object_form_keeps_the_options_of_jit_and_the_inputs_it_was_set_up_with(clock):
    @torch_tile.jit(out_idx=-1, compile_flags="--use_fast_math")
    def function(tile):
        return scale(100, tile=tile)

    with set_autotune_inputs(torch.full((100,), 7.0)):
        tuner = AutoTuner(function, TILES).set_compile_args(target="llvm").set_profile_args(**QUICK)
    kernel = tuner.run().kernel
    assert (kernel.out_idx, kernel.options.fast_math, kernel.options.kind) == ([1], True, "cpu")
    assert {args[0][0].item() for args in clock.arguments} == {7}


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"configs": []}, ValueError, "configs is empty"),
        ({"configs": [{"tiles": 1}]}, ValueError, "configs has tiles, but the parameters are n, factor, tile"),
        ({"rep": 0}, ValueError, "rep is 0, but must be at least 1"),
        ({"backend": "clock"}, ValueError, "backend is 'clock', not one of event, cupti, cudagraph"),
        ({"supply_type": "Normal"}, TypeError, "supply_type is 'Normal', not a TensorSupplyType"),
        ({"do_not_specialize": ["m"]}, ValueError, "do_not_specialize has m, which scale lacks"),
        ({"reps": 1}, TypeError, "unexpected keyword argument 'reps'"),
    ],
)
def test_bad_settings_are_refused(settings, kind, message):
    with raises(kind, message):
        tuned(**settings)


def test_tuning_on_a_real_clock_and_inside_torch_compile(real_device, fresh_dynamo):
    add, x = autotune(configs=TILES, **QUICK)(eager_add()), torch.randn(3, 40, device=real_device)
    with set_autotune_inputs(x, x, 1.0):
        assert torch.equal(torch.compile(lambda x: add(x, x), backend="aot_eager", fullgraph=True)(x), x * 2)
    assert add.compile(n=40).latency > 0


@needs_gpu
def test_nothing_is_tuned_while_a_graph_is_captured():
    add, x = autotune(configs=TILES, **QUICK)(eager_add()), torch.randn(3, 40, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = add(x, x)
    graph.replay()
    assert torch.equal(y, x * 2)
    assert torch.equal(add(x, x), x * 2)
    assert add.compile(n=40).latency > 0


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parent.parent / "examples" / "autotune.py"), run_name="__main__")
    assert re.search(r"'tile_m': \d+.* takes [\d.]+ ms", capsys.readouterr().out)


def test_do_bench_turns_budgets_into_counts(clock):
    durations = []

    def work():
        durations.append(0.125 if len(durations) < 10 else 0.125 * (len(durations) - 9))
        clock.advance(durations[-1])

    def bench(**options):
        durations.clear()
        return do_bench(work, warmup=500, rep=375, device="cpu", **options)

    assert [bench(return_mode=mode) for mode in ("min", "max", "mean", "median")] == [125, 375, 250, 250]
    assert len(durations) == 1 + 5 + 4 + 3
    assert (bench(quantiles=[0.5]), bench(quantiles=[0, 0.75])) == (250, [125, 312.5])
    assert (bench(_n_warmup=1, _n_repeat=2), len(durations)) == (125, 1 + 5 + 1 + 2)
    assert (bench(early_stop_baseline=100), len(durations)) == (125, 1 + 5)
    with raises(ValueError, "backend is 'clock', not one of event, cupti, cudagraph"):
        bench(backend="clock")


@needs_gpu
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
def test_do_bench_on_a_gpu(backend):
    assert torch_tile.compile(scale(2**20), out_idx=-1).get_profiler().do_bench(warmup=1, rep=2, backend=backend) > 0


def test_the_profiler_checks_a_kernel(device):
    profiler = torch_tile.compile(scale(100), out_idx=-1).get_profiler(TensorSupplyType.Normal)
    inputs = [torch.randn(100, device=device)]
    profiler.assert_allclose(double)
    profiler.assert_consistent(repeat=2)
    profiler.manual_assert_close(double, inputs, torch.testing.assert_close)
    assert torch.equal(profiler(*inputs), inputs[0] * 2)
    assert torch.equal(profiler.func(*inputs), inputs[0] * 2)
    with raises(AssertionError, "100 of 100 elements differ"):
        profiler.assert_allclose(lambda x: x * 2 + 1, inputs)
    with raises(AssertionError, "the kernel has 1 results, but the reference has 2"):
        profiler.assert_allclose(lambda x: (x * 2, x))


def test_the_profiler_takes_dynamic_sizes_by_name(clock):
    profiler = torch_tile.compile(scale(T.dynamic("n")), out_idx=-1, target="llvm").get_profiler()
    assert profiler.do_bench(dynamic_symbolic_constraints={"n": 33}) == 1000
    assert clock.arguments[0][0].shape == (33,)
    with raises(RuntimeError, "the size n does not follow from the arguments"):
        profiler.do_bench()


def test_supplied_values():
    def values(supply_type, dtype):
        return get_tensor_supply(supply_type)(T.Tensor((4000,), dtype))

    kinds = TensorSupplyType
    assert values(kinds.Integer, "int8").unique().tolist() == [-2, -1, 0, 1, 2]
    assert values(kinds.Auto, "uint8").unique().tolist() == [0, 1, 2]
    assert values(kinds.Auto, "float8_e4m3fn").float().unique().tolist() == [-2, -1, 0, 1, 2]
    assert values(kinds.Auto, "bool").unique().tolist() == [False, True]
    assert values(kinds.One, "float4_e2m1fn").view(torch.uint8).tolist() == [0x22] * 2000
    assert not values(kinds.Zero, "float16").any()
    assert 0.99 < values(kinds.Auto, "float32").abs().max() <= 1
    for kind, mean in ((kinds.Normal, -1), (kinds.Randn, 0)):
        assert [x.item() for x in torch.std_mean(values(kind, "float32"))] == pytest.approx([1, mean], abs=0.1)


def test_torch_assert_close():
    a = torch.zeros(2, 500)
    b = a.clone()
    b[1, 7] = torch.inf
    torch_assert_close(a, b)
    with raises(AssertionError, "1 of 1000 elements differ (rtol=0.01, atol=0.001), and 0 may. At (1, 7), LHS is 0.0"):
        torch_assert_close(a, b, max_mismatched_ratio=0)
    with raises(AssertionError, "LHS has dtype torch.float32, but RHS has torch.float16"):
        torch_assert_close(a, a.half())
    torch_assert_close(a / 0, a / 0)
    with raises(AssertionError, "1000 of 1000 elements differ"):
        torch_assert_close(a / 0, a / 0, equal_nan=False)
