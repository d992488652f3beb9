"""Kernels that give their warps different work, and synchronise them by hand."""

import re

import pytest
import torch
from language_checks import assert_equal, integers, refused, run

import torch_tile
import torch_tile.language as T
from torch_tile import _testing

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def running_on(name):
    if name == "cuda":
        yield torch.device("cuda")
        return
    with torch_tile.simulate(name):
        yield torch.device("cpu")


@pytest.fixture(params=["sm_90a", *["cuda"] * HAS_HOPPER])
def hopper(request):
    yield from running_on(request.param)


@pytest.fixture(params=["sm_90a", "sm_80", *["cuda"] * torch.cuda.is_available()])
def nvidia(request):
    yield from running_on(request.param)


@pytest.fixture(params=["sm_90a", "gfx942", *["cuda"] * torch.cuda.is_available()])
def gpu(request):
    yield from running_on(request.param)


def assembled(function):
    (binary,) = _testing.assemble(function.program.text(), "sm_90a")
    return binary


def factors(m, n, k, device):
    a, b = (integers(*shape, device=device, dtype=torch.float16) for shape in ((m, k), (k, n)))
    return a, b, torch.empty(m, n, device=device)


def ring_product(m, n, k, consumers):
    @T.prim_func
    def product(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), c: T.Tensor((m, n))):
        with T.Kernel(1, threads=128 + 128 * consumers):
            left, right = T.alloc_shared((2, m, 32), "float16"), T.alloc_shared((2, 32, n), "float16")
            sums = T.alloc_fragment((m, n), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128 * consumers] * 2)
            T.clear(sums)
            for step in range(T.ceildiv(k, 32)):
                stage = step % 2
                # The consumers come first, so nothing may make the producer wait for them here.
                with T.ws(*range(1, consumers + 1)):
                    T.set_max_nreg(232, 1)
                    T.barrier_wait(full[stage], step // 2 % 2)
                    T.gemm(left[stage, :, :], right[stage, :, :], sums)
                    T.barrier_arrive(empty[stage])
                with T.ws(0):
                    T.set_max_nreg(40, 0)
                    T.barrier_wait(empty[stage], step // 2 % 2 ^ 1)
                    T.tma_copy(a[0, step * 32], left[stage, :, :], barrier=full[stage])
                    T.tma_copy(b[step * 32, 0], right[stage, :, :], barrier=full[stage])
                    T.barrier_arrive(full[stage])
            T.copy(sums, c)

    return product


# Rows of 150 halves are not for the copy engine.
@pytest.mark.parametrize(("k", "consumers"), [(160, 1), (160, 2), (150, 1)])
def test_a_producer_feeds_a_ring(hopper, k, consumers):
    a, b, c = factors(128, 64, k, hopper)
    run(ring_product(128, 64, k, consumers), a, b, c)
    assert_equal(c, a.float() @ b.float())


def test_a_ring_gets_the_copy_engine_and_its_registers():
    binary = assembled(ring_product(128, 256, 160, 2))
    for instruction in ("cp.async.bulk.tensor", "setmaxnreg.inc.sync.aligned.u32 232", "wgmma.mma_async"):
        assert instruction in binary.assembly
    assert " 0 bytes spill stores" in binary.log


def test_barriers_need_a_chip_that_has_them():
    with (
        torch_tile.simulate("sm_80"),
        pytest.raises(RuntimeError, match=r"test_language_warps.py:\d+: copy: sm_80 has no mbarriers"),
    ):
        run(ring_product(64, 64, 64, 1), *factors(64, 64, 64, "cpu"))


@pytest.mark.parametrize("k", [96, 90])
def test_one_thread_loads_for_the_block(hopper, k):
    @T.prim_func
    def product(a: T.Tensor((64, k), "float16"), b: T.Tensor((k, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums, ready = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(1)
            for step in range(3):
                T.tma_copy(b[step * 32, 0], right, barrier=ready)
                if T.shuffle_elect(0):
                    T.tma_copy(a[0, step * 32], left, barrier=ready)
                    T.mbarrier_arrive(ready)
                T.mbarrier_wait_parity(ready, step % 2)
                T.gemm(left, right, sums, clear_accum=step == 0)
            T.copy(sums, c)

    a, b, c = factors(64, 64, k, hopper)
    run(product, a, b, c)
    assert_equal(c, a.float() @ b.float())


def test_threads_gather_rows_for_another_group(hopper):
    @T.prim_func
    def product(
        a: T.Tensor((64, 32), "float16"),
        b: T.Tensor((32, 64), "float16"),
        c: T.Tensor((64, 64)),
        rows: T.Tensor((64,), "int32"),
    ):
        with T.Kernel(1, threads=256):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums, ready = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(128)
            thread = T.get_thread_binding()
            T.copy(b, right)
            if thread < 128:
                T.barrier_wait(ready, 0)
                T.wgmma_gemm(left, right, sums, clear_accum=True)
                T.wait_wgmma(0)
                T.copy(sums, c)
            else:
                for half in range(2):
                    i, j = half * 32 + (thread - 128) // 4, thread % 4 * 8
                    to, source = T.access_ptr(left[i, j], "w", 8), T.access_ptr(a[rows[i], j], "r", 8)
                    T.ptx_cp_async(to, source, 8, i != 5)
                T.cp_async_barrier_noinc(ready)

    a, b, c = factors(64, 64, 32, hopper)
    rows = torch.randperm(64, device=hopper)
    run(product, a, b, c, rows.int())
    gathered = a[rows].float()
    gathered[5] = 0
    assert_equal(c, gathered @ b.float())


def test_groups_without_barriers_of_their_own_keep_the_order_of_the_source(nvidia):
    @T.prim_func
    def relay(x: T.Tensor((3, 256)), y: T.Tensor((3, 2, 128))):
        with T.Kernel(1, threads=256):
            tile, thread = T.alloc_shared((256,), "float32"), T.get_thread_binding()
            low, high = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            for row in range(3):
                T.copy(x[row, :], tile)
                with T.ws(1):
                    T.copy(tile[thread // 128 * 128], high)
                    tile[thread - 128] += tile[thread]
                    T.sync_threads()
                    T.copy(high, y[row, 1, :])
                tile[255 - thread] *= 2
                with T.ws(0):
                    T.copy(tile[thread // 128 * 128], low)
                    T.copy(low, y[row, 0, :])

    x, y = integers(3, 256, device=nvidia), torch.empty(3, 2, 128, device=nvidia)
    run(relay, x, y)
    assert_equal(y, torch.stack([2 * (x[:, :128] + x[:, 128:]), x[:, 128:]], 1))


def test_a_fragment_belongs_to_one_group():
    with refused("tile is in the registers of threads 0 to 127, so threads 128 to 255 cannot use it"):

        @T.prim_func
        def handed_over(x: T.Tensor((256,))):
            with T.Kernel(1, threads=256):
                tile = T.alloc_fragment((128,), "float32")
                with T.ws(0):
                    T.copy(x[T.get_warp_group_idx()], tile)
                with T.ws(1):
                    T.copy(tile, x[T.get_warp_group_idx()])  # here


def test_named_barriers_hand_over_without_waiting(nvidia):
    @T.prim_func
    def relay(x: T.Tensor((4, 64)), y: T.Tensor((4, 64))):
        with T.Kernel(1, threads=128):
            slots, thread = T.alloc_shared((2, 64), "float32"), T.get_thread_binding()
            if thread >= 64:
                for row in range(4):
                    T.sync_threads(1 + row % 2, 128)
                    y[row, thread - 64] = slots[row % 2, 127 - thread]
                    if row < 2:
                        T.named_barrier_arrive(3 + row, 128)
            if thread < 64:
                for row in range(4):
                    if row >= 2:
                        T.sync_threads(1 + row, 128)
                    slots[row % 2, thread] = x[row, thread]
                    T.named_barrier_arrive(1 + row % 2, 128)

    x, y = integers(4, 64, device=nvidia), torch.empty(4, 64, device=nvidia)
    run(relay, x, y)
    assert_equal(y, x.flip(1))
    assembly = assembled(relay).assembly
    assert "bar.arrive" in assembly
    assert not re.search(r"bar\.sync (?!0;)[^,;]*;", assembly), "only the block's own barrier goes without a count"


@pytest.mark.parametrize("by_barrier", [False, True])
def test_blocks_of_a_cluster_pass_tiles_round(hopper, by_barrier):
    @T.prim_func
    def rotate(x: T.Tensor((2, 4, 96), "float16"), y: T.Tensor((2, 4, 96), "float16")):
        with T.ClusterKernel(4, 2, cluster_dims=(2, 2, 1)) as (column, row):
            own, received = T.alloc_shared((96,), "float16"), T.alloc_shared((96,), "float16")
            landed, rank = T.alloc_cluster_barrier(1), T.block_rank_in_cluster()
            T.copy(x[row, column, :], own)
            T.copy_cluster(own, received, dst_block=(rank + 1) % 4, remote_barrier=landed if by_barrier else None)
            if by_barrier:
                T.mbarrier_wait_parity(landed, 0)
            else:
                T.cluster_sync()
            T.copy(received, y[row, column, :])

    x = integers(2, 4, 96, device=hopper, dtype=torch.float16)
    y = torch.empty_like(x)
    run(rotate, x, y)
    by_rank = [t.view(2, 2, 2, 96).transpose(0, 1).reshape(2, 4, 96) for t in (x, y)]
    assert_equal(by_rank[1], by_rank[0].roll(1, 1))
    assert "st.shared::cluster" in assembled(rotate).assembly


def test_a_cluster_whose_blocks_never_meet_runs_anywhere(device):
    @T.prim_func
    def ranks(y: T.Tensor((2, 6), "int32")):
        with T.ClusterKernel(6, 2, cluster_dims=(3, 2), threads=1) as (column, row):
            y[row, column] = T.block_rank_in_cluster()

    y = torch.empty(2, 6, dtype=torch.int32, device=device)
    run(ranks, y)
    assert y.tolist() == [[0, 1, 2] * 2, [3, 4, 5] * 2]


def test_part_of_a_warp_exchanges_and_votes(gpu):
    @T.prim_func
    def partial(y: T.Tensor((6, 128), "int64")):
        with T.Kernel(1):
            thread, lane = T.get_thread_binding(), T.get_lane_idx()
            tile = T.alloc_shared((128,), "int32")
            if lane >= 8 and lane < 16:
                y[0, thread] = T.shfl_xor(thread, 1, mask=0xFF00)
                y[1, thread] = T.ballot_sync(lane % 2 == 0, mask=0xFF00)
                y[2, thread] = T.activemask()
                y[3, thread] = T.match_any_sync(lane // 4, mask=0xFF00) + T.all_sync(lane > 7, mask=0xFF00)
                tile[thread] = thread
                T.sync_warp(0xFF00)
                y[4, thread] = tile[thread ^ 7]
            if thread // 32 == 1:
                y[5, thread] = T.warp_reduce_sum(lane)

    y = torch.zeros(6, 128, dtype=torch.int64, device=gpu)
    run(partial, y)
    thread = torch.arange(128, device=gpu)
    lane = thread % 32
    taking = (lane >= 8) & (lane < 16)
    rows = [thread ^ 1, 0x5500, 0xFF00, torch.where(lane < 12, 0xF00, 0xF000) + 1, thread ^ 7]
    assert_equal(y, torch.stack([*(row * taking for row in rows), 496 * (thread // 32 == 1)]))
    assert "activemask" in assembled(partial).assembly
    assert _testing.assemble(partial.program.text(), "gfx942")[0].image


def test_the_simulator_reports_a_mask_that_names_absent_lanes():
    @T.prim_func
    def partial(y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            if T.get_lane_idx() < 16:
                y[T.get_lane_idx()] = T.shfl_down(T.get_lane_idx(), 1)  # here

    with torch_tile.simulate("sm_80"), refused("the mask of shuffle names threads 16-31", torch_tile.SimulationError):
        run(partial, torch.zeros(32, dtype=torch.int32))


@pytest.mark.parametrize(("threads", "dim"), [((8, 12), 0), ((3, 32), 1), ((64, 2), 0)])
def test_a_reduction_over_a_thread_index(gpu, threads, dim):
    @T.prim_func
    def sums(x: T.Tensor(threads), y: T.Tensor(threads)):
        with T.Kernel(1, threads=threads):
            i, j = T.get_thread_binding(0), T.get_thread_binding(1)
            total = T.alloc_local((1,), "float32")
            reducer = T.comm_reducer(lambda a, b: a + b, [T.float32(0)])
            with T.attr(reducer, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), x[i, j], True, total[0], (i, j)[dim], dtype="handle"))
            y[i, j] = total[0]

    x, y = integers(*threads, device=gpu), torch.empty(threads, device=gpu)
    run(sums, x, y)
    assert_equal(y, x.sum(dim, keepdim=True).expand(threads))


def test_a_thread_returns_from_inside_loops(gpu):
    @T.prim_func
    def count(y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            for i, j in T.grid(6, 7):
                if i * 7 + j == thread:
                    T.thread_return()
                y[thread] += 1
            y[thread] = -1

    y = torch.zeros(64, dtype=torch.int32, device=gpu)
    run(count, y)
    assert y.tolist() == [*range(42), *[-1] * 22]


def test_an_atomic_store_publishes_earlier_writes(gpu):
    @T.prim_func
    def chain(flags: T.Tensor((4,), "int32"), totals: T.Tensor((4,)), last: T.Tensor((4,), "float16")):
        with T.Kernel(4, threads=1) as block:
            if block > 0:
                while T.atomic_load(flags[block - 1], "acquire") == 0:
                    pass
            totals[block] = totals[block - 1] + block
            T.atomic_store(flags[block], 7, "release")
            T.atomic_store(last[block], totals[block])

    flags, totals = torch.zeros(4, dtype=torch.int32, device=gpu), torch.zeros(4, device=gpu)
    last = torch.ones(4, dtype=torch.float16, device=gpu)
    run(chain, flags, totals, last)
    assert (flags.tolist(), totals.tolist(), last.tolist()) == ([7] * 4, [0, 1, 3, 6], [0, 1, 3, 6])
    assert assembled(chain).image
    assert _testing.assemble(chain.program.text(), "gfx942")[0].image
