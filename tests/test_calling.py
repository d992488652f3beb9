"""What a call of a user's kernel checks, works out and allocates."""

import ctypes
import functools
import gc
import itertools
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from jit_kernels import accumulate, copy_through_shared, eager_add, scale
from torch.testing import assert_close

import torch_tile
import torch_tile.language as T
from torch_tile import _testing

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def programs_made():
    return sum(_testing.compile_counts())


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def test_outputs_are_allocated_or_written_in_place(device):
    x, y = torch.randn(100, device=device), torch.zeros(100, device=device)
    assert torch.equal(torch_tile.compile(scale(100), out_idx=-1)(x), x * 2)
    assert torch_tile.compile(scale(100))(x, y) is None
    assert torch.equal(y, x * 2)


def test_several_outputs_come_in_the_order_of_out_idx():
    @T.prim_func
    def fill(a: T.Tensor((2,), "int32"), b: T.StridedTensor((2, 3), (1, 4), "float16")):
        with T.Kernel(1):
            T.fill(a, 1)
            T.fill(b, 2)

    b, a = torch_tile.compile(fill, out_idx=[1, -2])()
    assert (a.tolist(), b.tolist(), b.stride(), b.dtype) == ([1, 1], [[2] * 3] * 2, (1, 4), torch.float16)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda x: (x,), TypeError, "accumulated takes 3 arguments (total, x, weight), but 1 were given"),
        (lambda x: (x, [1.0], 1), TypeError, "x must be a tensor, not list"),
        (lambda x: (x, x + 1, "1"), TypeError, "weight must be a number that fits float32, not str"),
        (lambda x: (x, x + 1, x[0]), TypeError, "weight must be a number that fits float32, not Tensor"),
        (lambda x: (x, None, 1), RuntimeError, "x is None, but the kernel uses it"),
        (lambda x: (x, x.to("meta"), 1), RuntimeError, "x is on device meta"),
        (lambda x: (x, x.half(), 1), RuntimeError, "x has dtype float16, but the kernel takes float32"),
        (lambda x: (x, x[None] + 1, 1), RuntimeError, "x has 2 dimensions, [1, 8], but the kernel takes 1, [8]"),
        (lambda x: (x[:7], x + 1, 1), RuntimeError, "total has shape [7], but the kernel takes [8]"),
        (lambda x: (x, x.repeat(2)[::2], 1), RuntimeError, "x has strides [2], but the kernel takes [1]"),
        (lambda x: (x, x.to_sparse(), 1), RuntimeError, "x does not hold its values plainly in memory"),
        (lambda x: (x, torch._neg_view(x + 1), 1), RuntimeError, "x does not hold its values plainly in memory"),
        (lambda x: (x, x, 1), RuntimeError, "total is written, and shares memory with x"),
    ],
)
def test_bad_arguments_are_refused_by_name(real_device, make, kind, message):
    kernel = torch_tile.compile(accumulate(8))
    x = torch.ones(8, device=real_device)
    kernel(x, x + 1, 0)
    with raises(kind, message):
        kernel(*make(x))


def test_freed_storage_is_refused():
    x = torch.ones(8)
    x.untyped_storage().resize_(0)
    with raises(RuntimeError, "x is [8] and needs 32 bytes"):
        torch_tile.compile(scale(8), out_idx=-1)(x)


def test_a_target_fixes_the_device():
    kernel, x = torch_tile.compile(scale(8), out_idx=-1, target="cuda"), torch.ones(8)
    with raises(RuntimeError, "x is on device cpu, but the kernel's target is cuda"):
        kernel(x)
    with torch_tile.simulate("sm_80"):
        assert torch.equal(kernel(x), x * 2)


@needs_gpu
def test_tensors_must_share_a_device():
    with raises(RuntimeError, "y is on device cpu, but the first tensor is on cuda:0"):
        torch_tile.compile(scale(8))(torch.ones(8, device="cuda"), torch.ones(8))


def test_skip_check_skips_one_call_only(real_device):
    kernel = torch_tile.compile(scale(8), out_idx=-1)
    x = torch.randn(2, 4, device=real_device)
    disguised = x.view(torch.int32)
    assert torch.equal(kernel(disguised, skip_check=True), x.flatten() * 2)
    with raises(RuntimeError, "x has 2 dimensions"):
        kernel(disguised)


def test_scalars_arrive_exactly(device):
    @T.prim_func
    def keep(a: T.int8, b: T.int64, c: T.bool, d: T.float16, e: T.float64, out: T.Tensor((5,), "float64")):
        with T.Kernel(1, threads=1):
            out[0], out[1], out[2], out[3], out[4] = a, b, c, d, e

    kernel, out = torch_tile.compile(keep), torch.zeros(5, dtype=torch.float64, device=device)
    for values in ([-128, -(2**62) - 2**20, True, 0.333251953125, -0.1], [127, 3, False, -2, 7]):
        kernel(*values, out)
        assert out.tolist() == values
    with raises(RuntimeError, "a is 128, which does not fit its type"):
        kernel(128, 0, True, 0, 0, out)
    with raises(TypeError, "b must be a number that fits int64, not float"):
        kernel(0, 0.5, True, 0, 0, out)


def test_none_stands_for_an_unused_tensor(device):
    n = T.dynamic("n")

    @T.prim_func
    def ones(unused: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(n, threads=1) as b:
            out[b] = 1

    out = torch.zeros(3, device=device)
    torch_tile.compile(ones)(None, out)
    assert out.tolist() == [1, 1, 1]


def test_linear_sizes_are_solved_and_must_agree(real_device):
    n, k = T.dynamic("n, k")

    @T.prim_func
    def lengths(
        table: T.Tensor((n * k,), "int32"), offsets: T.Tensor((2 * n + 1,), "int32"), out: T.Tensor((n, k), "int32")
    ):
        with T.Kernel(n, k, threads=1) as (i, j):
            out[i, j] = table[i * k + j] + offsets[2 * i + 2]

    kernel = torch_tile.compile(lengths, out_idx=-1)
    table, offsets = (torch.arange(size, dtype=torch.int32, device=real_device) for size in (12, 7))
    assert torch.equal(kernel(table, offsets), table.view(3, 4) + offsets[2::2, None])
    with raises(RuntimeError, "offsets has shape [6], but the kernel takes [5], from its declared ["):
        kernel(table, offsets[:6])


def test_a_size_that_no_input_gives_is_refused():
    n, m = T.dynamic("n m")

    @T.prim_func
    def grow(x: T.Tensor((n,), "float32"), y: T.Tensor((m,), "float32")):
        with T.Kernel(m, threads=1) as b:
            y[b] = x[b]

    with raises(RuntimeError, "the size m does not follow from the arguments"):
        torch_tile.compile(grow, out_idx=-1)(torch.ones(3))


def test_any_size_and_address_runs_on_a_few_variants(device):
    kernel = torch_tile.compile(copy_through_shared(*T.dynamic("rows, columns")), out_idx=-1)
    memory = torch.randn(40 * 140, device=device).half()
    before = programs_made()
    for rows, columns, offset in itertools.product((1, 17, 32), (1, 8, 63, 64, 68, 136), (0, 1)):
        x = memory[offset : offset + rows * columns].view(rows, columns)
        assert torch.equal(kernel(x), x)
    assert programs_made() - before <= 4
    for shape in ((0, 64), (5, 0)):
        assert kernel(memory[:0].view(shape)).shape == shape


def test_dynamic_strides(device):
    kernel = torch_tile.compile(copy_through_shared(20, 24, T.dynamic("down, across")), out_idx=-1)
    base = torch.randn(48, 48, device=device).half()
    for x in (base[:20, :24], base.T[:20, :24], base[:40:2, 1::2], base[0, :24].expand(20, 24)):
        assert torch.equal(kernel(x), x)


def test_round_dynamic_sizes_get_the_copy_engine():
    kernel = torch_tile.compile(copy_through_shared(*T.dynamic("rows, columns")))
    with torch_tile.simulate("sm_90a"):
        assert "cp.async.bulk.tensor" in kernel.get_kernel_source()


def test_the_stride_of_a_single_row_is_free():
    x = torch.randn(4, 100).half()[:1, :24]
    assert torch.equal(torch_tile.compile(copy_through_shared(1, 24), out_idx=-1)(x), x)


def test_overlap_is_decided_exactly():
    rows, columns, a, b, c, d = T.dynamic("rows columns a b c d")

    @T.prim_func
    def move(
        x: T.StridedTensor((rows, columns), (a, b), "int32"), y: T.StridedTensor((rows, columns), (c, d), "int32")
    ):
        with T.Kernel(rows, columns, threads=1) as (i, j):
            y[i, j] = x[i, j]

    kernel, rng, outcomes = torch_tile.compile(move), random.Random(0), set()
    for _ in range(300):
        memory = torch.arange(200, dtype=torch.int32)
        x, y = (memory.as_strided((3, 4), (rng.randint(8, 30), rng.randint(1, 2)), rng.randint(0, 30)) for _ in "xy")
        shared = not set(x.flatten().tolist()).isdisjoint(y.flatten().tolist())
        outcomes.add(shared)
        if shared:
            with raises(RuntimeError, "y is written, and shares memory with x"):
                kernel(x, y)
        else:
            kernel(x, y)
            assert torch.equal(x, y)
    assert outcomes == {True, False}


def test_a_kernel_may_allow_one_tensor_in_two_places(device):
    @T.prim_func
    def doubling(x: T.Tensor((6, 64), "float32"), y: T.Tensor((6, 64), "float32")):
        T.annotate_restrict_buffers(x, y)
        with T.Kernel(1, threads=64):
            row = T.alloc_shared((64,), "float32")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(x[k, :], row)
                for i in T.Parallel(64):
                    y[k + 1, i] = row[63 - i] * 2

    kernel, memory = torch_tile.compile(doubling), torch.ones(7, 64, device=device)
    kernel(memory[:6], memory[:6])
    assert torch.equal(memory[:6].cpu(), (2.0 ** torch.arange(6))[:, None].expand(6, 64))
    with raises(RuntimeError, "still not overlap in part"):
        kernel(memory[:6], memory[1:])


FP4_STORAGE = [torch.int8, torch.uint8, torch.float4_e2m1fn_x2]


def unpack_fp4(packed):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return torch.cat([values, -values])[codes]


@T.macro
def widen(x, out):
    with T.Kernel(256) as row:
        for i in T.Parallel(512):
            out[row, i] = x[row, i]


@torch_tile.jit(out_idx=[-1])
def lazy_fp4(strides):
    @T.prim_func
    def widened(x: T.StridedTensor([256, 512], strides, T.float4_e2m1fn), out: T.Tensor((256, 512), T.float32)):
        widen(x, out)

    return widened


@torch_tile.jit
def eager_fp4(x):
    m, n = T.const("m, n")
    x: T.Tensor((m, n), T.float4_e2m1fn)
    out = T.empty((m, n), T.float32)
    widen(x, out)
    return out


@torch_tile.jit
def eager_strided_fp4(x):
    m, n, down, across = T.const("m, n, down, across")
    x: T.StridedTensor([m, n], [down, across], T.float4_e2m1fn)
    out = T.empty((m, n), T.float32)
    widen(x, out)
    return out


@pytest.mark.parametrize("storage", FP4_STORAGE)
def test_packed_fp4_binds_to_its_logical_shape(real_device, storage):
    packed = torch.randint(256, (256, 256), dtype=torch.uint8, device=real_device)
    assert torch.equal(lazy_fp4([512, 1])(packed.view(storage)), unpack_fp4(packed))
    assert torch.equal(eager_fp4(packed.view(storage)), unpack_fp4(packed))
    assert list(next(iter(eager_fp4.get_tir(packed.view(storage)).buffer_map.values())).shape) == [256, 512]


def test_packed_fp4_with_strides(real_device):
    packed = torch.randint(256, (512, 256), dtype=torch.uint8, device=real_device)[::2]
    rows = packed.view(torch.int8)
    assert torch.equal(lazy_fp4([1024, 1])(rows), unpack_fp4(packed))
    assert torch.equal(eager_strided_fp4(rows), unpack_fp4(packed))
    for func in (eager_strided_fp4.get_tir(rows), lazy_fp4.get_tir([1024, 1])):
        buffer = func.buffer_map[func.params[0]]
        assert (list(buffer.shape), list(buffer.strides)) == ([256, 512], [1024, 1])
    with raises(RuntimeError, "x has strides [512, 1], but the kernel takes [256, 1]"):
        lazy_fp4([512, 1])(rows)


def test_threads_share_a_kernel():
    kernel = torch_tile.compile(scale(T.dynamic("n"), factor=5), out_idx=-1)
    inputs = [torch.randn(size) for size in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, x * 5) for x, y in zip(inputs, pool.map(kernel, inputs), strict=True))


def test_a_stream_must_be_one():
    kernel, x = torch_tile.compile(scale(8), out_idx=-1), torch.ones(8)
    assert torch.equal(kernel(x, stream=torch.Stream("cpu")), x * 2)
    with raises(TypeError, "stream must be a torch stream or its handle, not str"):
        kernel(x, stream="side")


@needs_gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_a_call_runs_on_the_stream_it_is_given(as_handle):
    kernel, x = torch_tile.compile(scale(1000), out_idx=-1), torch.zeros(1000, device="cuda")
    side = torch.cuda.Stream()
    kernel(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
    y = kernel(x, stream=side.cuda_stream if as_handle else side)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.synchronize()
    assert_close(y, torch.full_like(x, 6))


def test_hooks_nest_around_launches_and_failures():
    kernel, x, seen = torch_tile.compile(scale(8), out_idx=-1), torch.ones(8), []

    def hook(label):
        return lambda launched, args: seen.append((label, launched.name, len(args)))

    outer = torch_tile.add_launch_hooks(hook("enter"), hook("exit"))
    with torch_tile.add_launch_hooks(exit=hook("inner exit")):
        kernel(x)
    with pytest.raises(TypeError):
        kernel()
    outer.remove()
    kernel(x)
    assert [label for label, _, _ in seen] == ["enter", "inner exit", "exit", "enter", "exit"]
    assert [rest for _, *rest in seen] == [["scaled", 1]] * 3 + [["scaled", 0]] * 2


class HeapFigures(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("first", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("middle", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("last", ctypes.c_size_t * 2),
    )


def allocated_bytes():
    """What malloc has handed out. Resident pages also move with the machine's load."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapFigures
    figures = mallinfo2()
    return figures.uordblks + figures.hblkhd


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_million_launches_leak_nothing(is_eager):
    x, wrong, calls = torch.ones(1, 4), torch.ones(2, 5), itertools.count()
    if is_eager:
        callee, tile = eager_add(), 1000
        call = functools.partial(callee, x, tile=tile, skip_check=False)
    else:
        callee = call = torch_tile.compile(scale(4), out_idx=-1, target="llvm")
        x, tile = x[0], object()

    def hook(launched, args):
        next(calls)

    def launch(rounds):
        for _ in range(rounds):
            for _ in range(98):
                call(x)
            for bad in (wrong, "no tensor"):
                with pytest.raises((RuntimeError, TypeError)):
                    call(bad)

    def footprint():
        gc.collect()
        references = [sys.getrefcount(thing) for thing in (callee, x, wrong, tile, hook)]
        return references, x._use_count(), wrong._use_count()

    with torch_tile.add_launch_hooks(hook, hook):
        launch(100)
        references, blocks, allocated = footprint(), sys.getallocatedblocks(), allocated_bytes()
        launch(10_000)
        assert footprint() == references
    assert next(calls) == 2 * 1_010_000
    assert sys.getallocatedblocks() - blocks < 1000
    assert allocated_bytes() - allocated < 2**16
