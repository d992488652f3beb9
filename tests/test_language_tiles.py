"""Kernels, loops and tile operations of the language, against PyTorch."""

import pytest
import torch
from ir_programs import amd_chip
from language_checks import assert_equal, integers, refused, run

import torch_tile.language as T


def test_two_kernels_share_scratch_memory_of_a_dynamic_size(device):
    n = T.dynamic("n")

    @T.prim_func
    def reverse(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32), scale: T.float32):
        scratch = T.alloc_global((n,), T.float32)
        with T.Kernel(T.ceildiv(n, 64), threads=32) as block:
            for i in T.Parallel(64):
                scratch[block * 64 + i] = x[block * 64 + i] * scale
        with T.Kernel(1):
            for i in T.Parallel(n):
                y[i] = scratch[n - 1 - i]

    for length in (1, 100, 1500):
        x, y = integers(length, device=device), torch.empty(length, device=device)
        run(reverse, x, y, 0.5)
        assert_equal(y, x.flip(0) * 0.5)


@pytest.mark.parametrize("order", ["row", "column"])
def test_swizzled_and_persistent_blocks_visit_each_tile_once(device, order):
    @T.prim_func
    def visit(first: T.Tensor((5, 7), T.int32), second: T.Tensor((5, 7), T.int32)):
        with T.Kernel(7, 5, threads=1) as (x, y):
            T.use_swizzle(3, order)
            first[y, x] += y * 7 + x
        with T.Kernel(4, threads=1) as block:
            for y, x in T.Persistent([5, 7], 4, block, group_size=3):
                second[y, x] += y * 7 + x

    first, second = (torch.zeros(5, 7, dtype=torch.int32, device=device) for _ in range(2))
    run(visit, first, second)
    assert first.flatten().tolist() == second.flatten().tolist() == list(range(35))


def test_nested_parallel_loops(device):
    @T.prim_func
    def nested(x: T.Tensor((6, 40), T.float32), y: T.Tensor((6,), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_fragment((6, 40), T.float32)
            for i in T.Parallel(6):
                for j in T.Parallel(40):
                    tile[i, j] = x[i, j] + j
            T.copy(tile, x)
            for i in T.Parallel(6):
                y[i] = i
                for j in T.Parallel(40):
                    x[i, j] *= 2

    x, y = integers(6, 40, device=device), torch.empty(6, device=device)
    expected = (x + torch.arange(40, device=device)) * 2
    run(nested, x, y)
    assert_equal((x, y), (expected, torch.arange(6.0, device=device)))


def test_copies_from_origins_and_slices_with_ragged_edges(device):
    @T.prim_func
    def copies(x: T.StridedTensor((2, 10, 3, 6), (400, 40, 12, 2), T.float16), y: T.Tensor((3, 8, 8), T.float32)):
        with T.Kernel(1):
            shared, fragment = T.alloc_shared((8, 8), T.float16), T.alloc_fragment((8, 8), T.float32)
            T.copy(x[1, 4, 0, 0], shared)
            T.copy(shared, y[0, 0, 0])
            T.copy(x[1, 4:12, 2, 0:8], fragment)
            T.copy(fragment, y[1, :, :])
        with T.Kernel(1):
            T.annotate_safe_value({x: -9})
            T.copy(x[0, 4:12, 2, 0:8], y[2, :, :])

    x = integers(2, 10, 40, device=device, dtype=torch.float16).as_strided((2, 10, 3, 6), (400, 40, 12, 2))
    y = torch.empty(3, 8, 8, device=device)
    run(copies, x, y)
    expected = torch.zeros_like(y)
    expected[2] = -9
    expected[0, :3, :6], expected[1, :6, :6], expected[2, :6, :6] = x[1, 4], x[1, 4:, 2], x[0, 4:, 2]
    assert_equal(y, expected)


def test_a_short_slice_is_a_mask(device):
    @T.prim_func
    def short(x: T.Tensor((64,), T.float32), y: T.Tensor((2, 64), T.float32), length: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared((32,), T.float32)
            T.copy(x[3 : 3 + length], tile)
            T.copy(tile, y[0, 0:32])
            T.copy(tile, y[1, 0:5])

    x, y = integers(64, device=device), torch.full((2, 64), 99.0, device=device)
    expected = y.clone()
    expected[0, :32] = 0
    expected[0, :20], expected[1, :5] = x[3:23], x[3:8]
    run(short, x, y, 20)
    assert_equal(y, expected)


def test_a_destination_that_is_too_small_is_refused():
    with refused(r"tile\[0 \+: 8\] is smaller than x\[0 \+: 16\]"):

        @T.prim_func
        def overflow(x: T.Tensor((64,), T.float32)):
            with T.Kernel(1):
                tile = T.alloc_shared((8,), T.float32)
                T.copy(x[0:16], tile)  # here


def test_a_layout_of_a_tensor_moves_its_elements(device):
    def by_columns(tensor):
        return T.Layout(tensor.shape, lambda i, j: [j // 2, i, j % 2])

    Matrix = T.Tensor((5, 6), T.float32)

    @T.prim_func
    def there_and_back(x: Matrix, moved: Matrix, y: Matrix):
        with T.Kernel(1):
            T.annotate_layout({moved: by_columns(moved)})
            T.copy(x[0:8, 0:8], moved[0:8, 0:8])
        with T.Kernel(1):
            T.annotate_layout({moved: by_columns(moved)})
            T.copy(moved, y)

    x, moved, y = torch.randn(3, 5, 6, device=device).unbind()
    x, moved, y = x.clone(), moved.clone(), y.clone()
    run(there_and_back, x, moved, y)
    assert_equal((moved.flatten(), y), (x.view(5, 3, 2).transpose(0, 1).flatten(), x))


@pytest.mark.parametrize("space", [T.alloc_fragment, T.alloc_shared])
def test_reductions_take_the_dtype_and_shape_of_their_result(device, space):
    @T.prim_func
    def reductions(x: T.Tensor((6, 20), T.float16), y: T.Tensor((5, 6), T.float32), z: T.Tensor((1, 20), T.float32)):
        with T.Kernel(1):
            tile, rows, columns = space((6, 20), T.float16), space((6,), T.float32), space((1, 20), T.float32)
            T.copy(x, tile)
            T.reduce_max(tile, rows, dim=1)
            T.copy(rows, y[0, :])
            T.reduce_min(tile, rows, nan_propagate=True)
            T.copy(rows, y[1, :])
            T.reduce_absmax(tile, rows)
            T.copy(rows, y[2, :])
            T.reduce_abssum(tile, rows)
            T.copy(rows, y[3, :])
            T.reduce_sum(tile, rows, clear=False)
            T.copy(rows, y[4, :])
            T.reduce_sum(tile, columns, dim=0)
            T.copy(columns, z)

    x = integers(6, 20, device=device, dtype=torch.float16, low=-900, high=800)
    x[2, 7] = torch.nan
    y, z = torch.empty(5, 6, device=device), torch.empty(1, 20, device=device)
    run(reductions, x, y, z)
    f = x.float()
    skipping = [f.nan_to_num(-1e9).amax(1), f.amin(1), f.nan_to_num(0).abs().amax(1)]
    assert_equal(y, torch.stack([*skipping, f.abs().sum(1), (f.abs() + f).sum(1)]))
    assert_equal(z, f.sum(0, keepdim=True))


def test_scans_views_and_transposes(device):
    @T.prim_func
    def scans(x: T.Tensor((4, 24), T.float32), y: T.Tensor((2, 12, 8), T.float32), bits: T.Tensor((4, 24), T.int32)):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 24), T.float32)
            T.copy(x, tile)
            T.cumsum(tile, dim=1, reverse=True)
            T.copy(T.reshape(tile, (12, 8)), y[0, :, :])
            T.transpose(T.reshape(tile, (8, 12)), y[1, :, :])
            T.copy(T.view(tile, dtype=T.int32), bits)

    x, y = integers(4, 24, device=device, low=1), torch.empty(2, 12, 8, device=device)
    bits = torch.empty(4, 24, dtype=torch.int32, device=device)
    run(scans, x, y, bits)
    sums = x.flip(1).cumsum(1).flip(1)
    assert_equal((y[0], y[1], bits), (sums.view(12, 8), sums.view(8, 12).T, sums.view(torch.int32)))


def test_atomics_and_reducers(device):
    @T.prim_func
    def gather(x: T.Tensor((3, 4, 10), T.float32), y: T.Tensor((4, 10), T.float32), z: T.Tensor((2, 4), T.int32)):
        with T.Kernel(3) as block:
            tile, rows = T.alloc_fragment((4, 10), T.float32), T.alloc_reducer(4, T.int32)
            T.copy(x[block, :, :], tile)
            T.atomic_add(y[0, 0], tile)
            T.clear(rows)
            for i, j in T.Parallel(4, 10):
                T.atomic_max(z[0, i], tile[i, j])
                rows[i] += T.int32(tile[i, j])
            T.finalize_reducer(rows)
            T.atomic_add(z[1, :], rows)

    x, y = integers(3, 4, 10, device=device, high=50), torch.zeros(4, 10, device=device)
    z = torch.zeros(2, 4, dtype=torch.int32, device=device)
    run(gather, x, y, z)
    assert_equal((y, z), (x.sum(0), torch.stack([x.amax((0, 2)), x.sum((0, 2))]).int()))


def test_convolution(device):
    @T.prim_func
    def convolve(x: T.Tensor((2, 7, 6, 4), "float16"), w: T.Tensor((36, 16), "float16"), y: T.Tensor((24, 16))):
        with T.Kernel(2) as block:
            patches, weights = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            sums = T.alloc_fragment((16, 16), "float32")
            for k in T.Pipelined(3, num_stages=2):
                T.im2col(x, patches, block, k, 3, 2, 1, 1)
                T.copy(w[k * 16, 0], weights)
                T.gemm(patches, weights, sums, clear_accum=k == 0)
            T.copy(sums, y[block * 16, 0])

    x, w = (integers(*shape, device=device, dtype=torch.float16) for shape in ((2, 7, 6, 4), (36, 16)))
    y = torch.empty(24, 16, device=device)
    run(convolve, x, w, y)
    kernel = w.view(3, 3, 4, 16).permute(3, 2, 0, 1).double()
    expected = torch.conv2d(x.permute(0, 3, 1, 2).double(), kernel, stride=2, padding=1)
    assert_equal(y, expected.permute(0, 2, 3, 1).reshape(24, 16).float())


FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_four_bit_elements_unpack_and_pack(device):
    Packed = T.Tensor((4, 16), T.float4_e2m1fn)

    @T.prim_func
    def negate(x: Packed, values: T.Tensor((4, 16), T.float32), y: Packed):
        with T.Kernel(1):
            shared, fragment = T.alloc_shared((4, 16), T.float4_e2m1fn), T.alloc_fragment((4, 16), T.float4_e2m1fn)
            T.copy(x, shared)
            T.copy(shared, values)
            for i, j in T.Parallel(4, 16):
                fragment[i, j] = -shared[i, j]
            T.copy(fragment, y)

    x = torch.randint(0, 256, (4, 8), dtype=torch.uint8, device=device)
    values, y = torch.empty(4, 16, device=device), torch.zeros_like(x)
    run(negate, x, values, y)
    assert_equal(values, FP4.to(device)[torch.stack([x & 15, x >> 4], dim=-1).flatten(1).long()])
    assert_equal(y, x ^ 0x88)


REAL_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos tan asin acos atan sinh cosh tanh sigmoid"


def test_real_functions(device):
    names = REAL_FUNCTIONS.split()

    @T.macro
    def evaluate(x, y, i, k):
        if k < len(names):
            y[k, i] = getattr(T, names[k])(x[i])
            evaluate(x, y, i, k + 1)

    @T.prim_func
    def functions(x: T.Tensor((16,)), y: T.Tensor((len(names) + 4, 16))):
        with T.Kernel(1):
            for i in T.Parallel(16):
                evaluate(x, y, i, 0)
                y[-4, i], y[-3, i] = T.hypot(x[i] * 1e30, 1e30), T.ldexp(x[i], i * 10 - 80)
                y[-2, i], y[-1, i] = T.round(i * 0.5), T.round(i * -0.5, "ties-away-from-zero")

    x, y = torch.rand(16, device=device), torch.empty(len(names) + 4, 16, device=device)
    run(functions, x, y)
    x, i = x.double(), torch.arange(16, device=device)
    extras = [x.hypot(torch.ones_like(x)) * 1e30, x * 2.0 ** (i * 10 - 80).double(), (i * 0.5).round(), -((i + 1) // 2)]
    expected = torch.stack([*(getattr(torch, name)(x) for name in names), *extras])
    torch.testing.assert_close(y, expected.float(), rtol=1e-6, atol=0)


def test_threads_exchange_within_warps_of_32(device, request):
    @T.prim_func
    def exchange(x: T.Tensor((128,), T.int32), y: T.Tensor((8, 128), T.int64)):
        with T.Kernel(1, threads=(16, 8)):
            t = T.get_thread_binding(1) * 16 + T.get_thread_binding(0)
            y[0, t], y[1, t] = T.shfl_xor(x[t], 5), T.shfl_down(x[t], 3, width=8)
            y[2, t], y[3, t] = T.shfl_sync(x[t], 2), T.warp_reduce_sum(x[t])
            y[4, t], y[5, t] = T.ballot(x[t] > 0), T.syncthreads_count(x[t] > 0)
            y[6, t], y[7, t] = T.match_any_sync(x[t]), T.match_all_sync(T.get_warp_idx())

    x, y = integers(128, device=device, dtype=torch.int32), torch.empty(8, 128, dtype=torch.int64, device=device)
    if request.node.callspec.params["device"] == "cpu":
        with pytest.raises(RuntimeError, match="thread"):
            run(exchange, x, y)
        return
    run(exchange, x, y)
    t, warps = torch.arange(128, device=device), x.view(4, 32)
    votes = ((warps > 0).long() << t[:32]).sum(1)
    shuffled = [x[t ^ 5], x[torch.where(t % 8 < 5, t + 3, t)], x[t // 32 * 32 + 2]]
    matches = [((warps[t // 32] == x[:, None]).long() << t[:32]).sum(1), torch.full_like(t, 2**32 - 1)]
    assert_equal(
        y, torch.stack([*shuffled, warps.sum(1)[t // 32], votes[t // 32], (x > 0).sum().expand(128), *matches])
    )


def test_groups_of_threads_that_only_run_tile_operations(device):
    @T.prim_func
    def halves(x: T.Tensor((2, 40)), y: T.Tensor((2, 40))):
        with T.Kernel(1, threads=256):
            tile = T.alloc_fragment((40,), "float32")
            with T.ws(1):
                T.copy(x[0, :], tile)
                T.atomic_add(y[0, :], tile)
            if T.get_thread_binding() < 32:
                T.copy(x[1, :], y[1, :])
                if T.get_thread_binding() > 100:
                    T.clear(y)

    x, y = integers(2, 40, device=device), torch.zeros(2, 40, device=device)
    run(halves, x, y)
    assert_equal(y, x)


def test_tile_operations_that_depend_on_their_threads_are_refused():
    with refused("every thread must reach a tile operation"):

        @T.prim_func
        def by_group(x: T.Tensor((2, 40)), rows: T.Tensor((2,), "int32")):
            with T.Kernel(1, threads=256):
                row = rows[T.get_thread_binding() // 128]
                if row > 0:
                    T.clear(x[row, :])  # here


def test_packed_pairs(device):
    @T.prim_func
    def pairs(x: T.Tensor((16,), "float16"), words: T.Tensor((8,), "int32"), y: T.Tensor((16,), "float16")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                first, second = x[2 * i : 2 * i + 2], T.reinterpret(words[i], T.float16x2)
                y[2 * i : 2 * i + 2] = T.fma2(first, second, T.abs2(first))
                words[i] = T.reinterpret(T.max2(first, second), "int32")

    x, other, y = (integers(16, device=device, dtype=torch.float16) for _ in range(3))
    words = other.clone().view(torch.int32)
    run(pairs, x, words, y)
    assert_equal((y, words.view(torch.float16)), (x * other + x.abs(), x.maximum(other)))


def test_random_numbers_are_philox(device):
    @T.prim_func
    def draw(y: T.Tensor((2, 4), "int64"), normal: T.Tensor((2000,))):
        with T.Kernel(2, threads=1) as start:
            T.rng_init(0, 0, start)
            for i in range(4):
                y[start, i] = T.rng_rand()
            for i in range(1000):
                normal[start * 1000 + i] = T.rng_rand_float(dist="normal")

    y, normal = torch.empty(2, 4, dtype=torch.int64, device=device), torch.empty(2000, device=device)
    run(draw, y, normal)
    # The generator's published answer for a key and counter of zero.
    assert y[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert y[1, :3].tolist() == y[0, 1:].tolist()
    assert abs(normal.mean()) < 0.1
    assert abs(normal.std() - 1) < 0.1


def test_an_assert_that_no_kernel_would_check_is_refused():
    n = T.dynamic("n")

    def late(x: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=1):
            x[0] = 1
        assert n < 3, "too long"

    with pytest.raises(RuntimeError, match=r"test_language_tiles.py:\d+: too long: no kernel follows this assert"):
        T.prim_func(late)


def test_print_and_assert(device, capfd):
    n = T.dynamic("n")

    @T.prim_func
    def report(x: T.Tensor((n,), "int32")):
        assert n < 3, "too long"
        with T.Kernel(1, threads=1):
            T.print(x[0] + 1, msg="100% {}")
            T.print(x[0:2])

    x = torch.tensor([4, 7], dtype=torch.int32, device=device)
    if amd_chip(device):
        with pytest.raises(RuntimeError, match=f"{amd_chip(device)} has no print"):
            run(report, x)
        return
    run(report, x)
    if device.type == "cuda":
        torch.cuda.synchronize()
    assert sorted(capfd.readouterr().out.splitlines()) == ["100% {} 5", "x[0] = 4", "x[1] = 7"]
    # A GPU could run nothing more in this process.
    if device.type != "cuda":
        with pytest.raises(RuntimeError, match="too long"):
            run(report, torch.zeros(3, dtype=torch.int32))


def test_functions_of_bits(device):
    @T.prim_func
    def bits(x: T.Tensor((8,)), goal: "float32", y: T.Tensor((2, 8)), counts: T.Tensor((3, 8), "int32")):  # noqa: F821
        with T.Kernel(1):
            for i in T.Parallel(8):
                y[0, i], y[1, i] = T.nextafter(x[i], goal), T.cast(T.abs(x[i]), T.float8_e8m0fnu)
                counts[0, i], counts[1, i], counts[2, i] = T.popcount(i * 12), T.clz(i * 12), T.ffs(i * 12)

    x = torch.tensor([0, -1, 1.4, 3, 1e-38, -torch.inf, torch.nan, 1e30], device=device)
    y, counts = torch.empty(2, 8, device=device), torch.empty(3, 8, dtype=torch.int32, device=device)
    run(bits, x, 3.0, y, counts)
    assert_equal(y, torch.stack([x.nextafter(torch.full_like(x, 3)), x.abs().to(torch.float8_e8m0fnu).float()]))
    assert counts.T.tolist() == [[n.bit_count(), 32 - n.bit_length(), (n & -n).bit_length()] for n in range(0, 96, 12)]


def test_arrays_of_each_thread(device):
    @T.prim_func
    def private(x: T.ptr, y: T.Tensor((3, 12), "int32"), rows: int):
        matrix = T.make_tensor(x, (rows, 8), "int8")
        with T.Kernel(rows, threads=1) as row:
            own, total = T.alloc_local((8,), "int8"), T.alloc_local((1,), "int32")
            for i in T.vectorized(8):
                own[i] = matrix[row, i]
            own[1:8] = own[0:7]
            T.copy(own, y[row, 0])
            T.reduce_abssum(own, total, dim=0)
            T.dp4a(own[0], own[4], total[0])
            y[row, 8], y[row, 9], y[row, 10] = total[0], T.any_of(own[1:3]), T.all_of(own)
            y[row, 11] = T.atomic_add(y[row, 8], 5, return_prev=True) - T.atomic_load(y[row, 8])

    x, y = integers(3, 8, device=device, dtype=torch.int8), torch.empty(3, 12, dtype=torch.int32, device=device)
    x[0], x[1, :2] = -100, 0
    run(private, x, y, 3)
    own = x[:, [0, *range(7)]].long()
    total = own.abs().sum(1) + (own[:, :4] * own[:, 4:]).sum(1)
    rest = torch.stack([total + 5, own[:, 1:3].any(1), own.all(1), torch.full_like(total, -5)], dim=1)
    assert_equal(y, torch.cat([own, rest], dim=1).int())


def test_products_of_operands_and_results_anywhere(device):
    @T.prim_func
    def product(a: T.Tensor((16, 2, 32), "float16"), b: T.Tensor((32, 16), "float16"), c: T.Tensor((16, 16))):
        with T.Kernel(1):
            right, sums = T.alloc_fragment((32, 16), "float16"), T.alloc_shared((16, 16), "float32")
            T.copy(b, right)
            T.copy(c, sums)
            T.gemm(a[:, 1, :], right, sums)
            T.cummax(sums, c, dim=-1)

    a, b = (integers(*shape, device=device, dtype=torch.float16) for shape in ((16, 2, 32), (32, 16)))
    c = integers(16, 16, device=device)
    expected = (c + a[:, 1].float() @ b.float()).cummax(1).values
    run(product, a, b, c)
    assert_equal(c, expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_eight_bit_floats_load_store_and_saturate(device, dtype):
    @T.prim_func
    def triple(x: T.Tensor((256,), dtype), wide: T.Tensor((256,)), y: T.Tensor((256,), dtype)):
        with T.Kernel(1):
            T.copy(x, wide)
            for i in T.Parallel(256):
                y[i] = x[i] * 3.0

    x = torch.arange(256, device=device).to(torch.uint8).view(dtype)
    wide, y = torch.empty(256, device=device), torch.empty_like(x)
    run(triple, x, wide, y)
    limit = torch.finfo(dtype).max
    assert_equal((wide, y.float()), (x.float(), (x.float() * 3).clamp(-limit, limit).to(dtype).float()))
