"""Kinds of kernel that tile compilers are known to refuse, hang on or get wrong. Every element is compared."""

import pytest
import torch
from language_checks import assert_equal, integers, run

import torch_tile.language as T


@pytest.mark.parametrize(("width", "threads"), [(1, 64), (96, 128), (100, 64), (229, 256), (576, 128), (4097, 256)])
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


@pytest.mark.parametrize("threads", [32, 48, 96, 128])
def test_reductions_count_every_lane_once(device, threads):
    for length in (1, 31, 47, 49, 97, 200):

        @T.prim_func
        def totals(x: T.Tensor((length,), "int32"), y: T.Tensor((2,), "int32")):
            with T.Kernel(1, threads=threads):
                row, result = T.alloc_fragment(x.shape, "int32"), T.alloc_fragment((1,), "int32")
                T.copy(x, row)
                T.fill(result, 1000)
                T.reduce_sum(row, result, dim=0, clear=False)
                T.copy(result, y[0:1])
                T.reduce_max(row, result, dim=0)
                T.copy(result, y[1:2])

        x, y = integers(length, device=device, dtype=torch.int32), torch.empty(2, dtype=torch.int32, device=device)
        x[-1] = 77
        run(totals, x, y)
        assert y.tolist() == [1000 + x.sum().item(), 77]


@pytest.mark.parametrize(
    ("n", "k", "transpose_a", "transpose_b"),
    [(24, 24, False, False), (40, 8, False, True), (56, 136, True, False), (136, 40, True, True)],
)
def test_products_of_unusual_tiles(device, n, k, transpose_a, transpose_b):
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


@pytest.mark.parametrize(("length", "offset", "threads"), [(1, 0, 8), (7, 1, 128), (8, 4, 8), (64, 0, 8), (70, 7, 128)])
def test_copies_touch_nothing_around_them(device, length, offset, threads):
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
def test_offsets_past_two_to_the_31(real_device, is_dynamic):
    count, width = 3072, 2**20
    rows = T.dynamic("rows") if is_dynamic else count

    @T.prim_func
    def last_row(x: T.Tensor((rows, width), "uint8"), index: T.Tensor((1,), "int64"), y: T.Tensor((3, 16), "uint8")):
        with T.Kernel(rows) as block:
            if block == rows - 1:
                for j in T.Parallel(16):
                    y[0, j], y[1, j], y[2, j] = x[count - 1, j], x[block, j], x[index[0], j]

    # Only the pages that are touched take memory.
    x = torch.empty(count, width, dtype=torch.uint8, device=real_device)
    x[-1, :16] = torch.arange(1, 17)
    y = torch.zeros(3, 16, dtype=torch.uint8, device=real_device)
    run(last_row, x, torch.tensor([count - 1], device=real_device), y)
    assert_equal(y, x[-1, :16].expand(3, 16))


@pytest.mark.parametrize("stages", [0, 2, 4])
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


@pytest.mark.parametrize("constant_steps", [None, 0, 1])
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
    for n in (1, 63, 130, 251):
        k, v = torch.randn(2, 256, 32, device=device).half()
        k[n:] = v[n:] = 6e4
        run(decode, q, k[:n], v[:n], out)
        expected = (q.double() @ k[:n].double().T / 32).softmax(1) @ v[:n].double()
        # The weights are rounded to float16.
        torch.testing.assert_close(out, expected.float(), rtol=1e-3, atol=1e-3)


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
