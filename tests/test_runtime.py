"""Launching, caching and the package's front door."""

import ctypes.util
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gemm_reference import check_gemm_exactly, integers

import torch_tile
from torch_tile import _native, _testing

gemm = torch.ops.tile.gemm
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# y = reversed(x) * alpha, by way of a workspace.
TWO_KERNELS = """
scalar n: i32 in 0..100000
scalar alpha: f32
tensor x: f32[n]
tensor y: f32[n]
workspace scaled: f32[n]
kernel "scale" grid [(n + 63) / 64] threads 64 {
  parallel (i) over [64] {
    scaled[block_index(0) * 64 + i] = x[block_index(0) * 64 + i] * alpha
  }
}
kernel "reverse" grid [(n + 63) / 64] threads 64 {
  parallel (i) over [64] {
    y[block_index(0) * 64 + i] = scaled[n - 1 - (block_index(0) * 64 + i)]
  }
}
"""

READS_UNWRITTEN_MEMORY = """tensor y: f32[64]
kernel "faulty" threads 64 {
  shared staged: f32[64]
  parallel (i) over [64] {
    y[i] = staged[i]
  }
}
"""


def run_two_kernels(n, device="cpu", name="scale"):
    """Another name makes another program."""
    x, y = integers(n, device=device), torch.empty(n, device=device)
    _testing.run_program(TWO_KERNELS.replace('"scale"', f'"{name}"'), [x, y], [n, 0.5])
    assert torch.equal(y, x.flip(0) * 0.5)


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("n", [0, 1, 1000])
def test_programs_with_scalars_workspaces_and_empty_grids(device, n):
    run_two_kernels(n, device)


@pytest.mark.parametrize(
    ("x", "n", "message"),
    [
        (torch.zeros(8), 9, r"takes x as f32 \[9\] with strides \[1\], but it is float \[8\]"),
        (torch.zeros(9)[1:], 8, "x must start at a multiple of 16 bytes"),
        (torch.zeros(100001), 100001, "n is 100001, but the program takes values from 0 to 100000"),
    ],
    ids=["size", "alignment", "bounds"],
)
def test_arguments_are_held_to_the_program(x, n, message):
    with pytest.raises(RuntimeError, match=message):
        _testing.run_program(TWO_KERNELS, [x, torch.zeros(n)], [n, 1.0])


def test_more_problems_than_are_remembered():
    ones = torch.ones(1, 4200)
    assert all(gemm(ones[:, :k], ones.t()[:k]).item() == k for k in [*range(1, 4201), 1])


def test_threads_share_one_compilation(real_device):
    barrier = threading.Barrier(4)

    def work(n):
        barrier.wait()
        run_two_kernels(n, real_device, "threads")
        check_gemm_exactly(a + n % 7, b)

    a, b = integers(32, 16, device=real_device), integers(16, 8, device=real_device)
    check_gemm_exactly(a, b)
    before = _testing.compile_counts().compiled
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [100, 200, 300, 400]))
    assert _testing.compile_counts().compiled == before + 1


def test_another_process_loads_from_disk_and_can_fork(real_device, tmp_path, monkeypatch):
    script = f"""
import os, torch
from torch_tile import _testing
torch.set_num_threads(1)
def check(dtype, device):
    ones = torch.ones(64, 64, dtype=dtype, device=device)
    assert torch.ops.tile.gemm(ones, ones).eq(64).all()
check(torch.float32, "{real_device}")
print(*_testing.compile_counts(), flush=True)
if os.fork() == 0:
    check(torch.float64, "cpu")
    os._exit(0)
assert os.wait()[1] == 0
"""
    monkeypatch.setenv("TORCH_TILE_CACHE_DIR", str(tmp_path))
    for counts in ["1 0\n", "0 1\n"]:
        result = run_python("-c", script)
        assert (result.returncode, result.stdout) == (0, counts), result.stderr


def test_dump_holds_every_step(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TILE_DUMP", str(tmp_path))
    run_two_kernels(8, name="../dumped")
    (folder,) = tmp_path.iterdir()
    names = {file.name for file in folder.iterdir()}
    assert {"00-input.tile", "kernel0.ll", "kernel0.s", "kernel1.s"} <= names
    assert len(list(folder.glob("*.tile"))) > 2


def test_unwritable_dump_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_TILE_DUMP", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="Point TORCH_TILE_DUMP at a writable folder"):
        run_two_kernels(8, name="undumped")


def test_simulated_faults_name_their_line():
    with torch_tile.simulate("sm_80"), pytest.raises(torch_tile.SimulationError, match=r"<ir>:5: .*staged"):
        _testing.run_program(READS_UNWRITTEN_MEMORY, [torch.zeros(64)])


def test_simulation_covers_backward_passes():
    x = torch.zeros(64, requires_grad=True)
    x.register_hook(lambda grad: _testing.run_program(READS_UNWRITTEN_MEMORY, [grad.clone()]))
    with pytest.raises(torch_tile.SimulationError, match="staged"), torch_tile.simulate("sm_80"):
        x.sum().backward()


def test_simulation_nests_and_stays_on_its_thread():
    def plan(chip=None):
        return _testing.plan_gemm(*torch.zeros(2, 256, 256, dtype=torch.float16), chip=chip)

    host = plan()
    with torch_tile.simulate("sm_90a"), ThreadPoolExecutor(1) as pool:
        with torch_tile.simulate("gfx942"):
            assert plan() == plan("gfx942")
        assert plan() == plan("sm_90a") != host
        assert pool.submit(plan).result() == host
    assert plan() == host


def test_unknown_chip_is_explained():
    with pytest.raises(RuntimeError, match=r"does not support the GPU 'sm_70'.*sm_80"), torch_tile.simulate("sm_70"):
        pass


def test_another_pytorch_release_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+cpu")
    with pytest.raises(ImportError, match=r"built for PyTorch 2\.\d+, but this is PyTorch 2\.3\.1"):
        _native.load_operators()


def test_report_names_an_unwritable_cache_and_still_computes(tmp_path):
    (tmp_path / "file").touch()
    result = run_python("-m", "torch_tile", TORCH_TILE_CACHE_DIR=str(tmp_path / "file" / "cache"))
    report = {line[:12].strip(): line[12:] for line in result.stdout.splitlines()}
    assert result.returncode == 1, result.stderr
    assert report["cpu"].endswith("a test product ran")
    assert report["cache"].startswith(f"PROBLEM: cannot write to {tmp_path}")
    if ctypes.util.find_library("cuda") is None and not torch.cuda.is_available():
        assert report["GPU driver"].startswith("none: cannot open NVIDIA's driver")


@needs_gpu
def test_runs_on_the_current_stream():
    a, b = (integers(512, 512, dtype=torch.float16, device="cuda") for _ in range(2))
    expected = gemm(a, b)
    late = torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(a)
        assert torch.equal(gemm(late, b), expected)


@needs_gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "out_dtype"),
    [
        ((1024, 1024, 512), torch.float16, torch.bfloat16),
        ((64, 64, 16384), torch.bfloat16, torch.float16),
        ((255, 257, 253), torch.float16, torch.bfloat16),
    ],
    ids=["whole tiles", "split along k", "unaligned"],
)
def test_graph_capture_of_a_first_call(sizes, dtype, out_dtype):
    m, n, k = sizes
    a, b = integers(m, k, dtype=dtype, device="cuda"), integers(k, n, dtype=dtype, device="cuda")
    # No other test uses these dtypes together, so the kernels are compiled and loaded during the capture.
    before = _testing.compile_counts()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gemm(a, b, out_dtype=out_dtype)
    assert _testing.compile_counts() != before
    for _ in range(3):
        a.copy_(integers(m, k))
        graph.replay()
        assert torch.equal(out, (a.double() @ b.double()).to(out_dtype))
