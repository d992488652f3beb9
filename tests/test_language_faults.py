"""Kinds of kernel that tile compilers are known to refuse, hang on or get wrong. Every element is compared."""

import itertools
import os
import random
import time

import pytest
import torch
from language_checks import assert_equal, integers, refused, run

import torch_tile
import torch_tile.language as T
from torch_tile import _C, _testing


def sweep(cases, simulated=None):
    """The simulator runs all the cases, or about so many. Elsewhere each takes LLVM's time, so a dozen.

    With TILE_TEST_EXHAUSTIVE set, every target runs them all.
    """
    cases = list(cases)
    count = (simulated or len(cases)) if _C.current_simulation() else 12
    return cases if os.environ.get("TILE_TEST_EXHAUSTIVE") else random.Random(0).sample(cases, min(count, len(cases)))


def attention(heads, length, policies=(T.GemmWarpPolicy.FullRow,) * 2):
    Rows = T.Tensor((heads, length, 32), "float16")

    @T.prim_func
    def forward(q: Rows, k: Rows, v: Rows, out: Rows, logsum: T.Tensor((heads, length))):
        with T.Kernel(T.ceildiv(length, 64), heads, threads=256) as (block, head):
            queries = T.alloc_shared((64, 32), "float16")
            keys, values = T.alloc_shared((128, 32), "float16"), T.alloc_shared((128, 32), "float16")
            scores, weights = T.alloc_fragment((64, 128), "float32"), T.alloc_fragment((64, 128), "float16")
            sums, total = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64,), "float32")
            peak, decay = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(q[head, block * 64, 0], queries)
            T.clear(sums)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(length, 128), num_stages=2):
                T.copy(k[head, step * 128, 0], keys)
                T.gemm(queries, keys, scores, transpose_B=True, policy=policies[0], clear_accum=True)
                for i, j in T.Parallel(64, 128):
                    scores[i, j] = scores[i, j] / 8 if step * 128 + j < length else -T.infinity("float32")
                T.copy(peak, decay)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(64):
                    decay[i] = T.exp(decay[i] - peak[i])
                    total[i] *= decay[i]
                for i, j in T.Parallel(64, 128):
                    scores[i, j] = T.exp(scores[i, j] - peak[i])
                for i, j in T.Parallel(64, 32):
                    sums[i, j] *= decay[i]
                T.reduce_sum(scores, total, clear=False)
                T.copy(scores, weights)
                T.copy(v[head, step * 128, 0], values)
                T.gemm(weights, values, sums, policy=policies[1])
            for i, j in T.Parallel(64, 32):
                out[head, block * 64 + i, j] = sums[i, j] / total[i]
            for i in T.Parallel(64):
                logsum[head, block * 64 + i] = peak[i] + T.log(total[i])

    return torch_tile.compile(forward, out_idx=[3, 4])


def attention_gradients(heads, length):
    Rows, Sums = T.Tensor((heads, length, 32), "float16"), T.Tensor((heads, length, 32))
    Statistics = T.Tensor((heads, length))

    @T.prim_func
    def backward(
        q: Rows, k: Rows, v: Rows, do: Rows, logsum: Statistics, delta: Statistics, dq: Sums, dk: Sums, dv: Sums
    ):
        with T.Kernel(T.ceildiv(length, 64), heads) as (block, head):
            keys, values, queries, upstream = [T.alloc_shared((64, 32), "float16") for _ in range(4)]
            row_logsum, row_delta = T.alloc_shared((64,), "float32"), T.alloc_shared((64,), "float32")
            weights, slopes = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            narrow, transposed = T.alloc_fragment((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            of_queries, of_keys, of_values = [T.alloc_fragment((64, 32), "float32") for _ in range(3)]
            T.copy(k[head, block * 64, 0], keys)
            T.copy(v[head, block * 64, 0], values)
            T.clear(of_keys)
            T.clear(of_values)
            for step in T.Pipelined(T.ceildiv(length, 64), num_stages=2):
                T.copy(q[head, step * 64, 0], queries)
                T.copy(do[head, step * 64, 0], upstream)
                # Rows of float32 whose stride may be no multiple of 16 bytes.
                T.copy(logsum[head, step * 64], row_logsum)
                T.copy(delta[head, step * 64], row_delta)
                T.gemm(keys, queries, weights, transpose_B=True, clear_accum=True)
                T.gemm(values, upstream, slopes, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = T.exp(weights[i, j] / 8 - row_logsum[j]) if block * 64 + i < length else 0
                    slopes[i, j] = weights[i, j] * (slopes[i, j] - row_delta[j]) / 8
                T.copy(weights, narrow)
                T.gemm(narrow, upstream, of_values)
                T.copy(slopes, transposed)
                T.gemm(transposed, queries, of_keys)
                T.gemm(transposed, keys, of_queries, transpose_A=True, clear_accum=True)
                T.atomic_add(dq[head, step * 64, 0], of_queries)
            T.copy(of_keys, dk[head, block * 64, 0])
            T.copy(of_values, dv[head, block * 64, 0])

    return torch_tile.compile(backward, out_idx=[7, 8])


def attention_in_float64(q, k, v):
    return (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()


def assert_near(actual, expected):
    """Weights, their slopes and outputs are rounded to float16."""
    torch.testing.assert_close(actual.double(), expected.double(), rtol=2e-3, atol=2e-3)


def test_attention_under_every_pair_of_warp_policies(device):
    q, k, v = torch.randn(3, 1, 130, 32, device=device).half()
    for policies in itertools.product(T.GemmWarpPolicy, repeat=2):
        assert_near(attention(1, 130, policies)(q, k, v)[0], attention_in_float64(q, k, v))


@pytest.mark.parametrize("length", [1, 63, 250, 251, 1025])
def test_attention_forward_and_backward_at_awkward_lengths(device, length):
    if length > 1000 and _C.current_simulation() and _C.current_simulation().chip != "sm_90a":
        pytest.skip("slow to simulate, and only Hopper has a copy engine to get it wrong")
    q, k, v, do = torch.randn(4, 2, length, 32, device=device).half()
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    expected = attention_in_float64(*leaves)
    out, logsum = attention(2, length)(q, k, v)
    assert_near(out, expected)
    dq, delta = torch.zeros(q.shape, device=device), (expected.detach() * do).sum(-1).float()
    dk, dv = attention_gradients(2, length)(q, k, v, do, logsum, delta, dq)
    for actual, wanted in zip((dq, dk, dv), torch.autograd.grad(expected, leaves, do.double()), strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("threads", [64, 128, 256])
@pytest.mark.parametrize("width", [1, 96, 100, 192, 229, 576, 4097])
def test_a_norm_of_any_width(device, width, threads):
    @T.prim_func
    def rms_norm(x: T.Tensor((3, width)), y: T.Tensor((3, width))):
        with T.Kernel(2, threads=threads) as block:
            rows, squares = T.alloc_fragment((2, width), "float32"), T.alloc_fragment((2, width), "float32")
            sums = T.alloc_fragment((2,), "float32")
            T.copy(x[block * 2, 0], rows)
            for i, j in T.Parallel(2, width):
                squares[i, j] = rows[i, j] * rows[i, j]
            T.reduce_sum(squares, sums)
            for i, j in T.Parallel(2, width):
                rows[i, j] *= T.rsqrt(sums[i] / width + 1e-6)
            T.copy(rows, y[block * 2, 0])

    x, y = torch.randn(3, width, device=device), torch.empty(3, width, device=device)
    run(rms_norm, x, y)
    torch.testing.assert_close(y, torch.rms_norm(x.double(), (width,), eps=1e-6).float())


@pytest.mark.parametrize("threads", [32, 48, 64, 96, 128])
def test_reductions_count_every_lane_once(device, threads):
    for length in sweep(range(1, 201)):

        @T.prim_func
        def totals(x: T.Tensor((length,), "int32"), y: T.Tensor((3,), "int32")):
            with T.Kernel(1, threads=threads):
                row, result = T.alloc_fragment(x.shape, "int32"), T.alloc_fragment((1,), "int32")
                T.copy(x, row)
                T.fill(result, 1000)
                T.reduce_sum(row, result, dim=0, clear=False)
                T.copy(result, y[0:1])
                T.reduce_max(row, result, dim=0)
                T.copy(result, y[1:2])
                T.reduce_sum(row, result, dim=0)
                T.copy(result, y[2:3])

        x, y = integers(length, device=device, dtype=torch.int32), torch.empty(3, dtype=torch.int32, device=device)
        x[-1] = 77
        run(totals, x, y)
        assert y.tolist() == [1000 + x.sum().item(), 77, x.sum().item()]


def test_initial_values_and_ties_agree_on_every_target(device):
    @T.prim_func
    def rounded(x: T.Tensor((3,)), y: T.Tensor((2, 3))):
        with T.Kernel(1, threads=96):
            seed = T.alloc_var("float32", init=202)
            for i in T.Parallel(3):
                y[0, i], y[1, i] = T.round(x[i]), seed

    y = torch.empty(2, 3, device=device)
    run(rounded, torch.tensor([0.5, 1.5, 2.5], device=device), y)
    assert y.tolist() == [[0, 2, 2], [202] * 3]


def test_products_of_unusual_tiles(device):
    sizes = range(8, 137, 8)
    transposes = list(itertools.product((False, True), repeat=2))
    every_width = [(n, 8, *flags) for n in sizes for flags in transposes]
    every_depth = [(8, k, *flags) for k in sizes for flags in transposes]
    mixed = [(n, k, *flags) for n in sizes[1:] for k in sizes[1:] for flags in transposes]
    for case in sweep(every_width + every_depth) + sweep(mixed, 24):
        check_product(device, *case)


def check_product(device, n, k, transpose_a, transpose_b):
    a_shape, b_shape = (k, 64) if transpose_a else (64, k), (n, k) if transpose_b else (k, n)

    @T.prim_func
    def product(a: T.Tensor(a_shape, "float16"), b: T.Tensor(b_shape, "float16"), c: T.Tensor((64, n))):
        with T.Kernel(1):
            left, right = T.alloc_shared(a_shape, "float16"), T.alloc_shared(b_shape, "float16")
            sums = T.alloc_fragment((64, n), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, sums, transpose_a, transpose_b, clear_accum=True)
            T.copy(sums, c)

    a, b = (integers(*shape, device=device, dtype=torch.float16) for shape in (a_shape, b_shape))
    c = torch.empty(64, n, device=device)
    run(product, a, b, c)
    assert_equal(c, (a.T if transpose_a else a).float() @ (b.T if transpose_b else b).float())


@pytest.mark.parametrize("threads", [8, 128])
def test_copies_touch_nothing_around_them(device, threads):
    for length, offset in sweep(itertools.product(range(1, 71), range(8))):
        check_copy(device, length, offset, threads)


def check_copy(device, length, offset, threads):
    @T.prim_func
    def move(x: T.Tensor((80,), "float16"), y: T.Tensor((80,), "float16")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((length,), "float16")
            T.copy(x[offset], tile)
            T.copy(tile, y[offset])

    x = integers(80, device=device, dtype=torch.float16)
    y, expected = torch.full_like(x, 99), torch.full_like(x, 99)
    expected[offset : offset + length] = x[offset : offset + length]
    run(move, x, y)
    assert_equal(y, expected)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_offsets_past_two_to_the_31(device, is_dynamic):
    count, width = 3072, 2**20
    rows = T.dynamic("rows") if is_dynamic else count

    @T.prim_func
    def last_row(x: T.Tensor((rows, width), "uint8"), index: T.Tensor((1,), "int64"), y: T.Tensor((3, 16), "uint8")):
        with T.Kernel(rows, threads=32) as block:
            if block == rows - 1:
                for j in T.Parallel(16):
                    y[0, j], y[1, j], y[2, j] = x[count - 1, j], x[block, j], x[index[0], j]

    # Only the pages that are touched take memory.
    x = torch.empty(count, width, dtype=torch.uint8, device=device)
    x[-1, :16] = torch.arange(1, 17)
    y = torch.zeros(3, 16, dtype=torch.uint8, device=device)
    run(last_row, x, torch.tensor([count - 1], device=device), y)
    assert_equal(y, x[-1, :16].expand(3, 16))


@pytest.mark.parametrize("stages", range(5))
def test_prefetching_respects_what_earlier_iterations_do(device, stages):
    Rows = T.Tensor((6, 64), "float32")

    @T.prim_func
    def dependent(x: Rows, used: Rows, running: Rows):
        with T.Kernel(1):
            tile, previous = T.alloc_shared((64,), "float32"), T.alloc_shared((64,), "float32")
            T.copy(x[0, :], tile)
            for k in T.Pipelined(6, num_stages=stages):
                T.copy(tile, used[k, :])
                T.copy(x[k + 1, :], tile)
            for k in T.Pipelined(1, 6, num_stages=stages):
                T.copy(running[k - 1, :], previous)
                T.atomic_add(running[k, :], previous)

    x = integers(6, 64, device=device)
    used, running = torch.empty_like(x), x.clone()
    run(dependent, x, used, running)
    assert_equal((used, running), (x, x.cumsum(0)))


@pytest.mark.parametrize("constant_steps", [None, *range(5)])
def test_pipelines_of_any_length_with_skipped_steps(device, constant_steps):
    @T.prim_func
    def product(
        a: T.Tensor((64, 128), "float16"),
        b: T.Tensor((128, 64), "float16"),
        plan: T.Tensor((5,), "int32"),
        c: T.Tensor((64, 64)),
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(plan[4] if constant_steps is None else constant_steps, num_stages=3):
                if plan[k] != 0:
                    T.copy(a[0, k * 32], left)
                    T.copy(b[k * 32, 0], right)
                    T.gemm(left, right, sums)
            T.copy(sums, c)

    a, b = (integers(*shape, device=device, dtype=torch.float16) for shape in ((64, 128), (128, 64)))
    c = torch.empty(64, 64, device=device)
    for steps in range(5) if constant_steps is None else [constant_steps]:
        for mask in ([1, 1, 1, 1], [0, 1, 0, 1]):
            run(product, a, b, torch.tensor([*mask, steps], dtype=torch.int32, device=device), c)
            taken = torch.tensor([keep and k < steps for k, keep in enumerate(mask)], device=device)
            assert_equal(c, (a.float() * taken.repeat_interleave(32)) @ b.float())


def test_one_masked_attention_kernel_serves_every_length(device):
    length = T.dynamic("length")
    Keys = T.Tensor((length, 32), "float16")

    @T.prim_func
    def decode(q: T.Tensor((64, 32), "float16"), k: Keys, v: Keys, out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=256):
            queries = T.alloc_shared((64, 32), "float16")
            keys, values = T.alloc_shared((128, 32), "float16"), T.alloc_shared((128, 32), "float16")
            scores, weights = T.alloc_fragment((64, 128), "float32"), T.alloc_fragment((64, 128), "float16")
            sums, totals = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(q, queries)
            T.clear(sums)
            T.clear(totals)
            for step in T.Pipelined(T.ceildiv(length, 128), num_stages=2):
                T.copy(k[step * 128, 0], keys)
                T.gemm(queries, keys, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullCol, clear_accum=True)
                for i, j in T.Parallel(64, 128):
                    scores[i, j] = T.exp(scores[i, j] / 32 if step * 128 + j < length else -T.infinity("float32"))
                T.reduce_sum(scores, totals, clear=False)
                T.copy(scores, weights)
                T.copy(v[step * 128, 0], values)
                T.gemm(weights, values, sums, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(64, 32):
                out[i, j] = sums[i, j] / totals[i]

    q, out = torch.randn(64, 32, device=device).half(), torch.empty(64, 32, device=device)
    kernel, compiled = torch_tile.compile(decode), []
    for n in [*range(1, 131), 251]:
        k, v = torch.randn(2, 256, 32, device=device).half()
        k[n:] = v[n:] = 6e4
        kernel(q, k[:n], v[:n], out)
        compiled.append(_testing.compile_counts())
        expected = (q.double() @ k[:n].double().T / 32).softmax(1) @ v[:n].double()
        # The weights are rounded to float16.
        torch.testing.assert_close(out, expected.float(), rtol=1e-3, atol=1e-3)
    assert len(set(compiled)) == 1


def test_a_fragment_shorter_than_the_loops_that_index_it(device):
    @T.prim_func
    def spread(x: T.Tensor((64,)), y: T.Tensor((64, 8))):
        with T.Kernel(1):
            per_row = T.alloc_fragment((2,), "float32")
            for i in T.Parallel(64):
                per_row[i] = x[i]
            for i, j in T.Parallel(64, 8):
                y[i, j] = per_row[i]

    x, y = integers(64, device=device), torch.empty(64, 8, device=device)
    run(spread, x, y)
    assert_equal(y, x[:, None].expand(64, 8))


def test_a_fragment_too_large_for_shared_memory_is_stored_in_parts(device):
    @T.prim_func
    def halves(x: T.Tensor((128, 160)), y: T.Tensor((2, 64, 160))):
        with T.Kernel(1, threads=256):
            tile, half = T.alloc_fragment((128, 160), "float32"), T.alloc_shared((64, 160), "float32")
            T.copy(x, tile)
            for part in range(2):
                for i, j in T.Parallel(128, 160):
                    if i < 64:
                        half[i, j] = tile[part * 64 + i, j]
                T.copy(half, y[1 - part, :, :])
                T.copy(tile[part * 64 : part * 64 + 64, :], x[64 - part * 64, 0])

    x, y = torch.randn(128, 160, device=device), torch.empty(2, 64, 160, device=device)
    expected = x.roll(64, 0)
    run(halves, x, y)
    assert_equal((x, y.view(128, 160)), (expected, expected))


def test_an_axis_longer_than_two_to_the_31(real_device):
    length, part = 3 * 2**30, 2**28

    @T.prim_func
    def sample(x: T.Tensor((length,), "uint8"), y: T.Tensor((12,), "uint8")):
        with T.Kernel(length // part, threads=1) as block:
            y[block] = x[block * part + 5]

    x, y = (torch.empty(n, dtype=torch.uint8, device=real_device) for n in (length, 12))
    x[5::part] = torch.arange(1, 13)
    run(sample, x, y)
    assert y.tolist() == list(range(1, 13))


def test_flat_indices_of_a_tensor_with_more_than_two_to_the_31_elements(real_device):
    rows, width, part = 3072, 2**20, 2**28

    @T.prim_func
    def sample(x: T.Tensor((rows, width), "uint8"), order: T.Tensor((12,), "int32"), y: T.Tensor((2, 12), "uint8")):
        with T.Kernel(12, threads=32) as block:
            flat = block * part + 5
            if flat >= 0:
                y[0, block] = x[flat // width, flat % width]
            if block == 0:
                for i in T.Parallel(12):
                    y[1, i] = x[(order[i] * part + 5) // width, (i * part + 5) % width]

    x, y = (torch.empty(shape, dtype=torch.uint8, device=real_device) for shape in ((rows, width), (2, 12)))
    x.view(-1)[5::part] = torch.arange(1, 13)
    run(sample, x, torch.arange(12, dtype=torch.int32, device=real_device), y)
    assert y.tolist() == [list(range(1, 13))] * 2


WIDE_INDICES = {torch_tile.PassConfigKey.TL_CONFIG_INDEX_BITWIDTH: 64}


def test_wide_indices_on_request(device):
    step = 2**30 + 1

    @T.prim_func
    def scatter(x: T.Tensor((7,)), y: T.Tensor((8, 8))):
        with T.Kernel(8, threads=32) as block:
            for i in T.Parallel(8):
                y[block, i] = x[(block * step + i * step) % 7]

    kernel = torch_tile.compile(scatter, out_idx=-1, pass_configs=WIDE_INDICES)
    x, indices = torch.arange(7.0, device=device), torch.arange(8, device=device)
    assert_equal(kernel(x), x[(indices[:, None] + indices) * step % 7])
    step += 1
    with pytest.raises(T.TraceError, match="a value that it reads has changed"):
        torch_tile.compile(scatter, pass_configs=WIDE_INDICES)


def test_wide_indices_keep_the_copy_engine():
    narrow = attention(2, 250)
    wide = torch_tile.compile(narrow.prim_func, out_idx=[3, 4], pass_configs=WIDE_INDICES)
    q, k, v = torch.randn(3, 2, 250, 32).half()
    with torch_tile.simulate("sm_90a"):
        assert_equal(wide(q, k, v), narrow(q, k, v))
        copies = [kernel.get_ptx().count("cp.async.bulk.tensor") for kernel in (wide, narrow)]
    assert copies[0] == copies[1] > 0


def test_tiles_at_int64_offsets(device):
    @T.prim_func
    def gather(x: T.Tensor((24, 64)), starts: T.Tensor((6,), "int64"), y: T.Tensor((6, 8, 64))):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 64), "float32")
            for k in T.Pipelined(6, num_stages=2):
                T.copy(x[starts[k], 0], tile)
                T.copy(tile, y[k, :, :])

    x, starts = torch.randn(24, 64, device=device), torch.tensor([3, -2, 20, 2**32, -(2**32), 2**31], device=device)
    rows = starts[:, None] + torch.arange(8, device=device)
    expected = x[rows.clamp(0, 23)] * ((rows >= 0) & (rows < 24))[..., None]
    assert_equal(torch_tile.compile(gather, out_idx=-1)(x, starts), expected)


def test_a_variable_cannot_be_shared():
    with refused("its scope cannot be 'shared'", T.UnsupportedError):

        @T.prim_func
        def counter(y: T.Tensor((1,))):
            with T.Kernel(1):
                y[0] = T.alloc_var("float32", "shared")  # here


def test_cold_compiles_are_quick_and_need_no_toolkit(monkeypatch):
    """TileLang takes about 2.5 s of processor time for each kernel."""
    monkeypatch.setenv("PATH", "")
    lengths = range(128, 228) if os.environ.get("TILE_TEST_EXHAUSTIVE") else range(128, 132)
    start = time.process_time()
    for length in lengths:
        kernel = torch_tile.compile(attention(1, length).prim_func, target="cuda")
        assert kernel.n_regs > 0
    assert (time.process_time() - start) / len(lengths) < 1
