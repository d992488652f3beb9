"""Compiling users' kernels: jit in both styles, its options and caches, torch.compile, and the alias."""

import copy
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from jit_kernels import accumulate, eager_add, scale
from torch.testing import assert_close

import torch_tile
import torch_tile.language as T
from torch_tile import PassConfigKey, _testing

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def run_python(*arguments, **variables):
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(torch_tile.__file__).parent.parent)])
    environment = os.environ | {"PYTHONPATH": path} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_lazy_function_is_memoised_with_its_defaults():
    make = torch_tile.jit(scale, out_idx=[-1])
    assert make(8) is make(8, 2) is make(factor=2, n=8) is make.compile(8)
    assert len({id(make(8, factor)) for factor in (1, 1.0, True, 0.0, -0.0)}) == 5
    assert torch.equal(make(8, 3)(torch.ones(8)), torch.full((8,), 3.0))


def test_containers_are_compile_time_arguments():
    make = torch_tile.jit(scale_with)
    assert make([8], {"factor": 3}) is make([8], {"factor": 3}) is not make([8], {"factor": 4})
    with raises(TypeError, "must be hashable, or a list, dict or set, not bytearray"):
        make(bytearray(1), {})
    endless = []
    endless.append(endless)
    with raises(RecursionError, "in a compile-time argument"):
        make(endless, {})


def test_a_tensor_as_a_compile_time_argument_is_read_again_once_it_changes():
    make, factor, x = torch_tile.jit(out_idx=-1)(lambda factor: scale(2, float(factor))), torch.tensor(2), torch.ones(2)
    assert make(factor) is make(factor)
    assert make(factor.fill_(5))(x).tolist() == [5, 5]


def test_a_module_that_holds_kernels_can_be_copied():
    module, x = torch.nn.Module(), torch.ones(1, 2)
    module.kernel, module.add = torch_tile.compile(scale(2), out_idx=-1), eager_add()
    module.add(x, x)
    twin = copy.deepcopy(module)
    assert twin.kernel(twin.add(x, x)[0]).tolist() == [4, 4]


def scale_with(sizes, options):
    return scale(*sizes, **options)


def test_an_eager_function_runs_and_specialises_on_constants_only(device):
    add = eager_add()
    for shape in ((3, 40), (5, 40), (3, 7)):
        x, y = torch.randn(shape, device=device), torch.randn(shape, device=device)
        assert torch.equal(add(x, y), x + y)
        assert torch.equal(add(y=y, alpha=2, x=x, tile=16, skip_check=True), x + 2 * y)
    assert add.compile(n=40) is add.compile(torch.ones(9, 40), None) is not add.compile(n=7)
    assert torch.equal(add.compile(n=7)(x, y, -1), x - y)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda add, x: add(x), TypeError, "add is missing the argument y"),
        (lambda add, x: add(x, x, depth=1), TypeError, "add has no parameter or T.const named depth"),
        (lambda add, x: add(x, x, 1, 32, 5), TypeError, "add: too many positional arguments"),
        (lambda add, x: add(3, x), TypeError, "n is size 1 of x. Pass a tensor there, or n as a keyword"),
        (lambda add, x: add(x[0], x), RuntimeError, "n is size 1 of x, but that has shape [4]"),
        (lambda add, x: add(x, x[:1]), RuntimeError, "y has shape [1, 4], but the kernel takes [2, 4]"),
    ],
)
def test_bad_eager_calls(call, kind, message):
    add, x = eager_add(), torch.ones(2, 4)
    add(x, x)
    with raises(kind, message):
        call(add, x)


def test_jit_as_a_method():
    class Layer:
        factor = 4

        @torch_tile.jit(out_idx=-1)
        def kernel(self, n):
            return scale(n, self.factor)

    assert Layer().kernel(2)(torch.ones(2)).tolist() == [4, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"target": "auto", "execution_backend": "tvm_ffi"},
        {"target": "llvm", "execution_backend": "cython", "compile_flags": ["-O3"]},
        {"target": {"kind": "c"}, "pass_configs": {PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True}},
        {"pass_configs": {"tl.enable_fast_math": True, "tl.disable_tma_lower": True}},
    ],
)
def test_options_are_accepted(options):
    assert torch_tile.jit(out_idx=[1], **options)(scale)(2)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "metal"}, "target is 'metal', not one of auto, cuda"),
        ({"execution_backend": "tvm"}, "execution_backend is 'tvm', not one of auto"),
        ({"pass_configs": {"tl.go_faster": True}}, "pass_configs: 'tl.go_faster' is not a valid PassConfigKey"),
        ({"pass_configs": {"tl.config_index_bitwidth": 16}}, "TL_CONFIG_INDEX_BITWIDTH is 16, not 32 or 64"),
        ({"out_idx": [3]}, "out_idx has 3, but accumulated has 3 parameters"),
        ({"out_idx": [-1]}, "out_idx must name tensors, each once, but -1 is weight"),
        ({"out_idx": [0, -3]}, "out_idx must name tensors, each once, but -3 is total"),
    ],
)
def test_bad_options_are_refused(options, message):
    with raises(ValueError, message):
        torch_tile.compile(accumulate(8), **options)


def test_fast_math_is_approximate_and_keeps_infinities(device):
    @T.prim_func
    def exponential(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                y[i] = T.exp(x[i])

    x = torch.tensor([-torch.inf, torch.inf, 0.7, -100], device=device)
    assert torch_tile.compile(exponential, out_idx=-1)(x)[3] > 0
    for options in ({"pass_configs": {PassConfigKey.TL_ENABLE_FAST_MATH: True}}, {"compile_flags": "--use_fast_math"}):
        y = torch_tile.compile(exponential, out_idx=-1, **options)(x)
        assert_close(y, x.exp())
        assert y[3] == 0


def test_fast_math_covers_logarithms_and_division(device):
    @T.prim_func
    def ratio(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                y[i] = (T.log(x[i]) + T.log2(x[i])) / x[i]

    x = torch.tensor([0, 0.3, 7, 1e9], device=device)
    y = torch_tile.compile(ratio, out_idx=-1, compile_flags="--use_fast_math")(x)
    assert_close(y, (x.log() + x.log2()) / x)


def test_ieee_division_ignores_fast_math(device):
    @T.prim_func
    def divide(x: T.Tensor((100,), "float32"), y: T.Tensor((2, 100), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(100):
                y[0, i], y[1, i] = T.ieee_fdiv(x[i], x[99 - i]), T.ieee_frcp(x[i])

    x = torch.randn(100) * torch.logspace(-20, 38, 100) / 4
    y = torch_tile.compile(divide, out_idx=-1, compile_flags="--use_fast_math")(x.to(device))
    assert torch.equal(y.cpu(), torch.stack([x / x.flip(0), 1 / x]))


def test_a_tensor_written_through_a_view_counts_as_written(device, fresh_dynamo):
    n = T.dynamic("n")

    @T.prim_func
    def number(x: T.Tensor((n, 4), "int32")):
        flat = T.reshape(x, (n * 4,))
        with T.Kernel(n, threads=32) as b:
            for i in T.Parallel(4):
                flat[b * 4 + i] = b * 4 + i

    kernel, memory = torch_tile.compile(number), torch.zeros(13, dtype=torch.int32, device=device)
    torch.compile(lambda x: kernel(x), backend="aot_eager", fullgraph=True)(memory[1:].view(3, 4))
    assert memory.tolist() == [0, *range(12)]


def test_par_compile_keeps_order_and_reports_failures():
    make, x = torch_tile.jit(scale, out_idx=-1, target="llvm"), torch.ones(4)
    kernels = make.par_compile([(4, 11), {"n": 4, "tile": "wide"}, {"n": 4, "factor": 12}], ignore_error=True)
    before = _testing.compile_counts()
    assert [kernel and kernel(x)[0].item() for kernel in kernels] == [11, None, 12]
    assert _testing.compile_counts() == before
    assert kernels[0] is make(4, 11)
    with raises(TypeError, "a kernel is made from a T.prim_func, not from 3"):
        torch_tile.par_compile([scale(4), 3])


def test_par_compile_works_side_by_side_for_the_callers_target(monkeypatch):
    together, prepare = threading.Barrier(2, timeout=60), torch_tile.JITKernel.prepare
    monkeypatch.setattr(torch_tile.JITKernel, "prepare", lambda *args: (together.wait(), prepare(*args)))
    with torch_tile.simulate("sm_80"):
        kernels = torch_tile.par_compile([scale(4, 13), scale(4, 14)], out_idx=-1, num_workers=2)
        before = _testing.compile_counts()
        assert [kernel(torch.ones(4))[0].item() for kernel in kernels] == [13, 14]
    assert _testing.compile_counts() == before


def test_compiling_lets_other_threads_run():
    kernel, ran = torch_tile.JITKernel(scale(4, 15), target="llvm"), threading.Event()
    interval = sys.getswitchinterval()
    start = threading.Event()
    other = threading.Thread(target=lambda: (start.wait(), ran.set()))
    other.start()
    sys.setswitchinterval(100)
    try:
        start.set()
        kernel.prepare(torch.device("cpu"))
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_sources_and_registers_need_no_gpu(tmp_path):
    kernel = torch_tile.jit(scale, target={"kind": "cuda", "arch": "sm_90"}, debug_root_path=tmp_path)(64)
    assert ".entry" in kernel.get_kernel_source()
    assert 0 < kernel.n_regs <= 32
    assert kernel.n_spills == 0
    kernel.export_ptx(tmp_path / "out" / "k.ptx")
    assert (tmp_path / "out" / "k.ptx").read_text() == next(tmp_path.glob("scaled-*.s")).read_text()
    assert next(tmp_path.glob("scaled-*.tile")).read_text() == kernel.prim_func.script()


def test_nor_do_those_for_amd():
    kernel = torch_tile.jit(scale, target={"kind": "hip", "arch": "gfx950"})(64)
    assert "gfx950" in kernel.get_kernel_source()
    assert 0 < kernel.n_regs <= 32
    assert kernel.n_spills == 0


def test_disable_cache_leaves_the_disk_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TILE_CACHE_DIR", str(tmp_path))
    torch_tile.disable_cache()
    try:
        assert not torch_tile.is_cache_enabled()
        torch_tile.compile(scale(4, 16), target="llvm")
        assert not list(tmp_path.iterdir())
    finally:
        torch_tile.enable_cache()
    torch_tile.compile(scale(4, 17), target="llvm")
    assert len(list(tmp_path.iterdir())) == 1


def test_tilelangs_variables_steer_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_TILE_CACHE_DIR")
    monkeypatch.setenv("TILELANG_CACHE_DIR", "")
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "True")
    torch_tile.env.TILELANG_CACHE_DIR = tmp_path
    assert str(tmp_path) == torch_tile.env.env.TILELANG_CACHE_DIR
    assert not torch_tile.env.is_cache_enabled()
    torch_tile.compile(scale(4, 18), target="llvm")
    assert not list(tmp_path.iterdir())
    torch_tile.env.TILELANG_DISABLE_CACHE = "0"
    torch_tile.compile(scale(4, 19), target="llvm")
    assert len(list((tmp_path / "torch_tile").iterdir())) == 1


def test_tilelangs_variables_give_defaults(monkeypatch, caplog):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", '{"kind": "cuda", "arch": "sm_80"}')
    monkeypatch.setenv("TILELANG_VERBOSE", "1")
    assert torch_tile.JITKernel(scale(4)).options.chip == "sm_80"
    assert "scaled" in torch_tile.compile(scale(4), target="llvm").kernel_source
    assert "scaled is ready for cpu" in caplog.text
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "{kind: cuda}")
    with pytest.raises(ValueError, match=r"TILELANG_DEFAULT_TARGET is .* no dict in JSON"):
        torch_tile.compile(scale(4))
    with pytest.raises(AttributeError, match="env has no TILELANG_PASS_DIFF"):
        _ = torch_tile.env.TILELANG_PASS_DIFF


def test_export_library_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="export_library writes a TVM module"):
        torch_tile.JITKernel(scale(4)).export_library("kernel.so")


BUILD = """
import sys, torch_tile
assert "torch_tile.language" not in sys.modules and "torch_tile._jit" not in sys.modules
from jit_kernels import T, scale
from torch_tile import _testing
for size in sys.argv[1:]:
    before = _testing.compile_counts().compiled
    torch_tile.compile(scale(T.dynamic("n") if size == "n" else int(size)), target="llvm")
    print(_testing.compile_counts().compiled - before, end="")
"""


def test_cache_keys_do_not_depend_on_what_was_built_before(tmp_path):
    assert run_python("-c", BUILD, "100", "n", "200", TORCH_TILE_CACHE_DIR=str(tmp_path)) == "111"
    assert run_python("-c", BUILD, "200", "n", "100", "101", TORCH_TILE_CACHE_DIR=str(tmp_path)) == "0001"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.allocating = torch_tile.compile(scale(T.dynamic("n"), 3), out_idx=-1)
        self.in_place = torch_tile.compile(accumulate(T.dynamic("n")))

    def forward(self, x, total):
        y = self.allocating(x + 1)
        self.in_place(total, y, 0.5)
        return y * total


def check_block(run, size, device):
    x, total = torch.randn(size, device=device), torch.randn(size, device=device)
    expected_total = total + (x + 1) * 1.5
    assert_close(run(x, total), (x + 1) * 3 * expected_total)
    assert_close(total, expected_total)


@pytest.mark.parametrize("backend", ["aot_eager", "tile"])
def test_kernels_inside_torch_compile(real_device, fresh_dynamo, backend):
    from torch_tile.backend import compile_graph

    backend = compile_graph if backend == "tile" else backend
    compiled = torch.compile(Block(), backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (5, 64, 131):
            check_block(compiled, size, real_device)


def test_kernels_inside_torch_export():
    size = {0: torch.export.Dim("n")}
    exported = torch.export.export(Block(), (torch.ones(6), torch.ones(6)), dynamic_shapes=(size, size))
    check_block(exported.module(), 70, "cpu")


def test_jit_functions_inside_torch_compile(real_device, fresh_dynamo):
    add, make = eager_add(), torch_tile.jit(scale, out_idx=-1)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def both(x, tile):
        y = add(x, x * 2, tile=tile)
        return y, add(y, x, -1.0), make(x.shape[1], factor=7)(x[0])

    for shape, tile in (((3, 40), 16), ((5, 40), 16), ((5, 9), 8)):
        x = torch.randn(shape, device=real_device, requires_grad=True)
        assert_close(both(x, tile), (x * 3, x * 2, x[0] * 7))


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_kernels_on_a_side_stream_and_in_a_cuda_graph(fresh_dynamo, compiled):
    block = torch.compile(Block(), fullgraph=True, dynamic=True) if compiled else Block()
    with torch.cuda.stream(torch.cuda.Stream()):
        check_block(block, 96, "cuda")
    torch.cuda.synchronize()
    # No call so far has needed the variant for an odd size.
    x, total, graph = torch.zeros(101, device="cuda"), torch.zeros(101, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(x, total)

    def replay(new_x, new_total):
        x.copy_(new_x)
        total.copy_(new_total)
        graph.replay()
        new_total.copy_(total)
        return out

    for _ in range(2):
        check_block(replay, 101, "cuda")


TILELANG_TEST = """
import pytest, torch
import tilelang, tilelang.testing, tilelang.language as T
import torch_tile
from tilelang.autotuner import *
from tilelang.carver.arch import driver
from tilelang.contrib import nvcc
from tilelang.engine.callback import register_cuda_postproc_callback
from tilelang.env import env
from tilelang.jit import JITKernel
from tilelang.language.fp8 import determine_fp8_type
from tilelang.layout import make_swizzled_layout
from tilelang.profiler import do_bench
from tilelang.tileop.base import GemmWarpPolicy
from tilelang.transform import PassConfigKey
from tilelang.utils.tensor import get_tensor_supply, torch_assert_close


def test_one_package():
    assert tilelang is torch_tile and T is torch_tile.language and autotune is tilelang.autotune
    assert isinstance(tilelang.jit(__import__("jit_kernels").scale)(4), JITKernel)
    assert (tilelang.cdiv(7, 2), tilelang.math.next_power_of_2(5), tilelang.next_power_of_2(1)) == (4, 8, 1)
    with tilelang.simulate("sm_90a", units=7):
        assert (driver.get_num_sms(), nvcc.parse_compute_version(nvcc.get_target_compute_version())) == (7, (9, 0))


def test_refusal():
    with pytest.raises(ImportError, match="torch_tile here, which has no tilelang.tvm"):
        from tilelang import tvm
    with pytest.raises(NotImplementedError, match="generated C source"):
        register_cuda_postproc_callback(print)


@tilelang.testing.requires_cuda_compute_version_eq(1, 0)
def test_needs_another_gpu():
    raise AssertionError


@tilelang.testing.requires_package("no_such.package")
def test_needs_a_package():
    raise AssertionError
"""


def test_the_pytest_plugin_aliases_the_whole_package(tmp_path):
    (tmp_path / "test_theirs.py").write_text(TILELANG_TEST)
    report = run_python("-m", "pytest", "-q", "-p", "torch_tile.as_tilelang", str(tmp_path))
    assert "2 passed, 2 skipped" in report
