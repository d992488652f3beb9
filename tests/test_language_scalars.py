"""Vectors, addresses, roundings, schedulers, and what stands outside kernels."""

import math
import re
import warnings
from fractions import Fraction

import pytest
import torch
from language_checks import assert_equal, integers, refused, run

import torch_tile
import torch_tile.language as T
from torch_tile import _testing


def addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=tensors[0].device)


def test_products_through_tables_of_pointers(device):
    @T.prim_func
    def products(lefts: T.Tensor((2,), T.ptr), rights: T.Tensor((2,), T.ptr), results: T.Tensor((2,), T.ptr)):
        with T.Kernel(2) as group:
            a, b = T.make_tensor(lefts[group], (50, 40), "float16"), T.make_tensor(rights[group], (40, 64), "float16")
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[0, step * 32], left)
                T.copy(b[step * 32, 0], right)
                T.gemm(left, right, sums)
            T.copy(sums, T.make_tensor(results[group], (50, 64))[0, 0])

    # Those of the second group start one element into their storage.
    a, b = (
        [integers(rows * columns + skip, device=device, dtype=torch.float16)[skip:].view(rows, -1) for skip in (0, 1)]
        for rows, columns in ((50, 40), (40, 64))
    )
    c = torch.full((2, 64, 64), 9.0, device=device)
    expected = c.clone()
    expected[:, :50] = torch.stack(a).float() @ torch.stack(b).float()
    run(products, addresses(a), addresses(b), addresses(c))
    assert_equal(c, expected)
    assert "ld.global.v4" in _testing.assemble(products.program.text(), "sm_80")[0].assembly


def test_a_tensor_whose_shape_is_loaded(device):
    @T.prim_func
    def padded(table: T.Tensor((2,), T.ptr), widths: T.Tensor((2,), "int32"), y: T.Tensor((2, 4, 8))):
        with T.Kernel(2) as group:
            x = T.make_tensor_from_addr(table[group], (3, widths[group]))
            tile = T.alloc_fragment((4, 8), "float32")
            T.copy(x[0, 0], tile)
            T.copy(tile, y[group, :, :])

    parts, y = [torch.randn(3, width, device=device) for width in (5, 7)], torch.empty(2, 4, 8, device=device)
    run(padded, addresses(parts), torch.tensor([5, 7], dtype=torch.int32, device=device), y)
    assert_equal(y, torch.stack([torch.nn.functional.pad(x, (0, 8 - x.shape[1], 0, 1)) for x in parts]))


def test_the_simulator_reports_a_wild_pointer():
    @T.prim_func
    def write(table: T.Tensor((1,), T.ptr)):
        with T.Kernel(1, threads=1):
            T.make_tensor(table[0], (4,))[1] = 1.0  # here

    with torch_tile.simulate("sm_80"), refused("wild pointer: .* address 0x44", torch_tile.SimulationError):
        run(write, torch.tensor([64]))


def test_a_pointer_must_span_its_tensor(real_device):
    @T.prim_func
    def ones(memory: T.ptr, n: T.int32):
        y = T.make_tensor(memory, (n, 4))
        with T.Kernel(n) as row:
            T.fill(y[row, :], 1)

    y = torch.zeros(12, device=real_device)
    run(ones, y.view(torch.uint8), 3)
    assert_equal(y, torch.ones_like(y))
    with pytest.raises(RuntimeError, match=r"memory spans 48 bytes, .* shape \[4, 4\], which spans 64"):
        run(ones, y, 4)


def test_wide_loads_and_stores(device):
    @T.prim_func
    def move(x: T.Tensor((64,), "float16"), y: T.Tensor((3, 64), "float16"), words: T.Tensor((8,), "uint32")):
        with T.Kernel(8, threads=1) as i:
            tile = T.alloc_shared((8,), "float16")
            bits = T.ldg128(x[i * 8 : i * 8 + 8], pred=i != 2)
            T.sts128(tile, bits)
            T.stg128(y[0, i * 8], T.lds128(tile[0]), pred=i != 3)
            T.stg64(y[1, i * 8 + 1], T.lds64(tile[4]))
            T.stg32(y[2, i * 8], T.ldg32(x[i * 8 + 2]))
            words[i] = T.extract_lane(bits, 3)

    x = torch.randn(64, device=device).half()
    y, words = (
        torch.ones(3, 8, 8, dtype=torch.float16, device=device),
        torch.empty(8, dtype=torch.uint32, device=device),
    )
    loaded, expected = x.view(8, 8).clone(), y.clone()
    loaded[2] = 0
    expected[0], expected[1, :, 1:5], expected[2, :, :2] = loaded, loaded[:, 4:], x.view(8, 8)[:, 2:4]
    expected[0, 3] = 1
    run(move, x, y.view(3, 64), words)
    assert_equal((y, words.view(torch.int32)), (expected, loaded.view(torch.int32)[:, 3]))
    assembly = _testing.assemble(move.program.text(), "sm_80")[0].assembly
    assert "ld.global.v4" in assembly
    assert re.search(r"st.global.v(4..32|2..64)", assembly)


def test_vector_dtypes(device):
    @T.prim_func
    def mix(x: T.Tensor((4,), T.float32x4), y: T.Tensor((4, 16)), packed: T.Tensor((4,), "int32")):
        with T.Kernel(4, threads=1) as i:
            total, held = T.alloc_var(T.float32x4, 1), T.alloc_local((2,), T.float16x4)
            for j in range(i + 1):
                total += x[j] * 2
            held[1] = T.max(total, 0)
            y[i, 0:4] = total
            y[i, 4:8] = held[1].astype(T.float32x4) + T.Ramp(0, 10, 4)
            y[i, T.Ramp(8, 1, 4)] = T.if_then_else(y[i, 0:4] > 0, -y[i, 4:8], T.Broadcast(5.0, 4))
            T.view(y, (4, 4), T.float32x4)[i, 3] = T.Shuffle([total], [3, 2, 1, 0])
            packed[i] = T.reinterpret(T.int8x4(i, -1, 2, 3), "int32")

    x, y = integers(16, device=device), torch.empty(4, 16, device=device)
    packed = torch.empty(4, dtype=torch.int32, device=device)
    run(mix, x, y, packed)
    total = 1 + 2 * x.view(4, 4).cumsum(0)
    ramp = total.relu() + 10 * torch.arange(4, device=device)
    assert_equal(y, torch.cat([total, ramp, torch.where(total > 0, -ramp, 5), total.flip(1)], 1))
    assert packed.view(torch.int8).view(4, 4).tolist() == [[i, -1, 2, 3] for i in range(4)]


def rounded(exact, mode, dtype, squared=False):
    """The nearest value in the mode's direction, by bisection over the bits of the positive ones."""
    size, bits = abs(exact), {torch.float16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64}[dtype]

    def value(pattern):
        return torch.tensor(pattern, dtype=bits).view(dtype).item()

    low, high = 0, torch.tensor(math.inf, dtype=dtype).view(bits).item()
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if Fraction(value(middle)) ** (1 + squared) <= size else (low, middle)
    grows = mode == ("ru" if exact > 0 else "rd") and Fraction(value(low)) ** (1 + squared) != size
    return value(high if grows else low) * (-1 if exact < 0 else 1)


@pytest.mark.parametrize("mode", ["rz", "ru", "rd"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_directed_rounding(real_device, dtype, mode):
    facts = torch.finfo(dtype)
    least = facts.tiny * facts.eps
    pairs = [(1, 3), (-0.1, 0.7), (2, -2), (facts.max, facts.max), (-facts.max, 0.3), (least, 0.3), (-least, facts.max)]
    pairs += [(1, least), (facts.tiny * 1.7, -facts.tiny * 1.1), (6.25, 0.5)]
    n = len(pairs)

    @T.prim_func
    def compute(x: T.Tensor((n, 2), dtype), y: T.Tensor((n, 7), dtype)):
        with T.Kernel(n, threads=1) as i:
            a, b = x[i, 0], x[i, 1]
            y[i, 0], y[i, 1], y[i, 2] = T.ieee_add(a, b, mode), T.ieee_sub(a, b, mode), T.ieee_mul(a, b, mode)
            y[i, 3], y[i, 4] = T.ieee_fdiv(a, b, rounding_mode=mode), T.ieee_frcp(b, mode)
            y[i, 5] = T.ieee_fsqrt(T.abs(a), mode)
            y[i, 6] = T.ieee_fmaf(a, b, a, mode) if dtype != torch.float64 else 0

    x, y = torch.tensor(pairs, dtype=dtype, device=real_device), torch.empty(n, 7, dtype=dtype, device=real_device)
    run(compute, x, y)
    for (a, b), row in zip(([*map(Fraction, pair)] for pair in x.tolist()), y.tolist(), strict=True):
        expected = [rounded(exact, mode, dtype) for exact in (a + b, a - b, a * b, a / b, 1 / b)]
        expected += [
            rounded(abs(a), mode, dtype, True),
            rounded(a * b + a, mode, dtype) * (dtype != torch.float64 or 0),
        ]
        assert row[:6] == expected[:6]
        assert dtype == torch.float64 or row[6] == expected[6]
    assert y[2, 0].signbit() == (mode == "rd")


def test_the_nth_set_bit(real_device):
    @T.prim_func
    def find(masks: T.Tensor((3,), "int32"), y: T.Tensor((3, 32, 9), "int32")):
        with T.Kernel(1):
            for i, base, offset in T.Parallel(3, 32, 9):
                y[i, base, offset] = T.__fns(masks[i], base, offset - 4)

    def nth(mask, base, offset):
        walk = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
        return [*(bit for bit in walk if mask >> bit & 1), -1, -1, -1, -1][max(abs(offset) - 1, 0)]

    masks, y = [0, -1, -0x35F0EDB6], torch.empty(3, 32, 9, dtype=torch.int32, device=real_device)
    run(find, torch.tensor(masks, dtype=torch.int32, device=real_device), y)
    assert y.tolist() == [[[nth(mask, base, step) for step in range(-4, 5)] for base in range(32)] for mask in masks]


@pytest.mark.parametrize("column_major", [False, True])
def test_a_persistent_scheduler_deals_out_strips(real_device, column_major):
    @T.prim_func
    def number(y: T.Tensor((5, 7), "int32")):
        with T.Kernel(3, threads=1) as worker:
            tiles = T.PersistentTileScheduler(5, 7, num_workers=3, swizzle_size=2, column_major=column_major)
            tiles.init(worker)
            while tiles.valid():
                row, column, turn = tiles.m_idx, tiles.n_idx, tiles.current_iter
                tiles.next_tile()
                y[row, column] += turn * 3 + worker

    y = torch.zeros(5, 7, dtype=torch.int32, device=real_device)
    run(number, y)
    strips = (y if column_major else y.T).split(2, 1)
    assert torch.cat([strip.flatten() for strip in strips]).tolist() == list(range(35))


def test_a_meta_class_branches_at_run_time(real_device):
    @T.meta_class
    class Peak:
        def __init__(self):
            self.best = T.alloc_var("float32", -100)

        def offer(self, value):
            if value > self.best[0]:
                self.best[0] = value

    @T.prim_func
    def peak(x: T.Tensor((9,)), y: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            found = Peak()
            for i in range(9):
                found.offer(x[i])
            y[0] = found.best

    x, y = torch.randn(9, device=real_device), torch.empty(1, device=real_device)
    run(peak, x, y)
    assert_equal(y[0], x.max())


def test_loops_and_branches_around_kernels(device):
    n = T.dynamic("n")

    @T.prim_func
    def steps(x: T.Tensor((n,)), scale: T.float32):
        for turn in range(1, 4):
            if n > 2 * turn:
                with T.Kernel(n, threads=1) as i:
                    x[i] = x[i] * 10 + turn
            elif scale > 0.5:
                with T.Kernel(n, threads=1) as i:
                    x[i] *= scale

    for length, scale, expected in [(7, 2.0, 123), (5, 2.0, 24), (3, 3.0, 9), (3, 0.25, 1)]:
        x = torch.zeros(length, device=device)
        run(steps, x, scale)
        assert x.tolist() == [expected] * length


def test_a_loop_around_kernels_has_a_known_length():
    with refused("outside T.Kernel, a loop must be serial and its bounds known"):

        @T.prim_func
        def steps(x: T.Tensor((1,)), n: T.int32):
            for _ in range(n):  # here
                with T.Kernel(1):
                    x[0] = 1


def test_a_function_without_kernels_is_one_thread(device):
    @T.prim_func
    def running(x: T.Tensor((3, 5))):
        for i, j in T.grid(3, 4):
            x[i, j + 1] += x[i, j]

    x = integers(3, 5, device=device)
    expected = x.cumsum(1)
    run(running, x)
    assert_equal(x, expected)


def test_a_dynamic_size_goes_by_its_name(real_device):
    @T.prim_func
    def double(x: T.Tensor((T.dynamic("m"),)), y: T.Tensor((T.dynamic("m"),))):
        with T.Kernel(T.dynamic("m"), threads=1) as i:
            y[i] = 2 * x[i]

    x = torch.randn(5, device=real_device)
    assert_equal(torch_tile.compile(double, out_idx=1)(x), 2 * x)


def test_a_float_stored_as_an_integer_warns_and_truncates(real_device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        @T.prim_func
        def truncate(x: T.Tensor((2,)), y: T.Tensor((2, 2), "int32")):
            with T.Kernel(2, threads=1) as i:
                y[0, i] = x[i]
                y[1, i] = T.cast(x[i], "int32")

    (warning,) = caught
    assert "test_language_scalars.py" in str(warning.message)
    assert "y holds int32, so this float32 is truncated" in str(warning.message)
    y = torch.empty(2, 2, dtype=torch.int32, device=real_device)
    run(truncate, torch.tensor([-1.75, 2.75], device=real_device), y)
    assert y.tolist() == [[-1, 2]] * 2


def test_an_atomic_on_a_tile_of_one_element_happens_once(device):
    @T.prim_func
    def add(x: T.Tensor((3,)), one: T.Tensor((1,)), three: T.Tensor((3,))):
        with T.Kernel(1):
            own = T.alloc_local((3,), "float32")
            T.copy(x, own)
            T.atomic_add(one, 1)
            T.atomic_add(one[0:1], x[2])
            T.atomic_add(three, own)

    x, one, three = torch.arange(2.0, 5, device=device), torch.zeros(1, device=device), torch.ones(3, device=device)
    run(add, x, one, three)
    assert (one.tolist(), three.tolist()) == ([5], [3, 4, 5])


def test_a_barrier_in_a_parallel_loop_parts_all_its_points(device):
    @T.prim_func
    def mirror(x: T.Tensor((300,))):
        with T.Kernel(1):
            tile = T.alloc_shared((300,), "float32")
            for i in T.Parallel(300):
                tile[i] = own = x[i]
                T.sync_threads()
                x[i] = tile[299 - i] - own

    x = integers(300, device=device)
    expected = x.flip(0) - x
    run(mirror, x)
    assert_equal(x, expected)


def test_a_barrier_that_only_some_points_reach_is_refused():
    with refused("a barrier in a parallel loop cannot be inside a branch"):

        @T.prim_func
        def wait(x: T.Tensor((8,))):
            with T.Kernel(1):
                for i in T.Parallel(8):
                    if x[i] > 0:
                        T.sync_threads()  # here


@pytest.mark.parametrize("message", ["total is read before T.finalize_reducer", "total cannot be overwritten"])
def test_a_reducer_is_only_updated_until_it_is_final(message):
    with refused(message):

        @T.prim_func
        def misuse(x: T.Tensor((8,))):
            with T.Kernel(1):
                total = T.alloc_reducer((1,), "float32")
                T.clear(total)
                for i in T.Parallel(8):
                    total[0] += x[i]
                    if "read" in message:
                        x[i] = total[0]  # here
                    else:
                        total[0] = x[i]  # here


def test_a_prim_func_may_declare_its_tensors_in_its_body(real_device):
    @T.macro
    def double(variable: T.Var):
        variable *= 2

    @T.prim_func
    def padded(x, n: T.int32):
        x: T.Tensor((2,))
        y = T.empty((n,))
        with T.Kernel(1):
            with T.sblock():
                T.annotate_safe_value({x: 7})
                last = T.alloc_var("float32", x[n])
            double(last)
            for i in T.Parallel(n):
                y[i] = x[i] + last
        return y

    assert torch_tile.jit(lambda: padded)()(torch.ones(2, device=real_device), 3).tolist() == [15, 15, 14]


def test_an_annotation_stands_for_a_tensor_when_compiling():
    @torch_tile.jit
    def clear(x):
        m, n, step = T.const("m, n, step")
        x: T.StridedTensor((m, n), (step, 1))
        with T.Kernel(1):
            T.clear(x)

    (x,) = clear.get_tir(T.Tensor((3, 5))).params
    assert (x.shape, x.strides) == ((3, 5), (5, 1))
