"""Two gloo ranks on loopback, against the same work done in one process."""

import copy
import os
import subprocess
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from torch_tile._explain import record

RANKS = 2


class Layers(nn.Sequential):
    """Under DDP, Dynamo would skip a `forward` of PyTorch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def network(width=32):
    torch.manual_seed(0)
    return Layers(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16), nn.LayerNorm(16))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_training(model, splits_batch, width=32):
    """Two steps, and gives the report of the last."""
    reference = network(width)
    optimizers = [torch.optim.SGD(each.parameters(), 16 / width, foreach=False) for each in (model, reference)]
    for _ in range(2):
        x, y = torch.randn(2, 8, 16)
        own = slice(dist.get_rank(), None, RANKS) if splits_batch else slice(None)
        report = record(lambda x=x[own], y=y[own]: F.mse_loss(model(x), y).backward())
        F.mse_loss(reference(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close([whole(each) for each in model.parameters()], list(reference.parameters()))
    assert sum(kernel.calls for kernel in report.kernels if kernel.name.startswith("gemm")) == 5, report
    return report


def ddp(_):
    model = nn.parallel.DistributedDataParallel(network(17_000), bucket_cap_mb=1)
    # Dynamo cuts the graph where a bucket is full.
    assert check_training(torch.compile(model, backend="tile"), True, 17_000).graphs > 2


def fsdp(mesh):
    from torch.distributed.fsdp import fully_shard

    model = network()
    blocks = nn.Sequential(model[:2], model[2:])
    for block in blocks:
        block.forward = torch.compile(block.forward, backend="tile")
        fully_shard(block, mesh=mesh)
    check_training(fully_shard(blocks, mesh=mesh), True)


def tensor_parallel(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    report = check_training(torch.compile(model, backend="tile", fullgraph=True), False)
    assert "_c10d_functional.all_reduce.default" in report.fallbacks


def collectives(_):
    def fn(x):
        y = x * 2
        dist.all_reduce(y)
        gathered = x.new_empty(RANKS * len(x))
        dist.all_gather_into_tensor(gathered, y + x)
        return gathered * 3

    x = torch.arange(4.0) + dist.get_rank()
    torch.testing.assert_close(torch.compile(fn, backend="tile", fullgraph=True)(x), fn(x))


def sharded_operators(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    tile = torch.ops.tile
    product = [(2, 6, 8), (8, 4), (4,)]
    heads = [(2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16)]
    cases = [
        (lambda *x: tile.gemm(*x, "gelu"), product, [Shard(0), Replicate(), Replicate()], Shard(0)),
        (lambda *x: tile.gemm(*x, "gelu"), product, [Replicate(), Shard(1), Shard(0)], Shard(2)),
        (tile.gemm, product, [Shard(2), Shard(0), Replicate()], Partial()),
        (lambda *x: tile.gemm(*x, "relu"), product, [Shard(2), Shard(0), Replicate()], None),
        (lambda *x: tile.attention(*x, is_causal=True, enable_gqa=True), heads, [Shard(1)] * 3, Shard(1)),
        (lambda *x: tile.attention(*x, enable_gqa=True), [*heads, (5, 7)], [*[Shard(0)] * 3, Replicate()], Shard(0)),
        (lambda x, w: tile.layer_norm(x, [8], w, w), [(2, 6, 8), (8,)], [Shard(1), Replicate()], Shard(1)),
        (lambda x, w: tile.rms_norm(x, [8], w), [(6, 8), (8,)], [Shard(1), Shard(0)], None),
        (lambda x, w: tile.group_norm(x, 2, w), [(4, 8, 3), (8,)], [Shard(0), Replicate()], Shard(0)),
        (lambda x: tile.softmax(x, 0), [(5, 7)], [Shard(1)], Shard(1)),
        (lambda x: tile.cross_entropy(x, (x[:, 0] > 0).long(), reduction="none"), [(6, 5)], [Shard(0)], Shard(0)),
        (lambda x: tile.cross_entropy(x, (x[:, 0] > 0).long()), [(6, 5)], [Shard(0)], Replicate()),
        (
            lambda x, w: tile.linear_cross_entropy(x, w, (x[:, 0] > 0).long(), reduction="sum"),
            [(6, 8), (5, 8)],
            [Shard(0), Replicate()],
            Partial(),
        ),
    ]
    a, b = torch.randint(-9, 9, (2, 16, 16), dtype=torch.int8)
    operands = {Shard(0): [a, torch.rand(16, 1)], Replicate(): [b, torch.rand(1, 16)]}
    shards = [distribute_tensor(each[i], mesh, [placement]) for i in (0, 1) for placement, each in operands.items()]
    assert tile.scaled_gemm(*shards).placements == (Shard(0),)
    assert torch.equal(whole(tile.scaled_gemm(*shards)), tile.scaled_gemm(*map(whole, shards)))
    for fn, shapes, placements, expected in cases:
        args = [torch.randn(shape, requires_grad=True) for shape in shapes]
        result = fn(*args)
        wanted = [result, *torch.autograd.grad(result.sin().sum(), args)]
        for run in (fn, torch.compile(lambda *x, fn=fn: fn(*x), backend="tile", fullgraph=True, dynamic=False)):
            shards = [distribute_tensor(copy.copy(x), mesh, [each]) for x, each in zip(args, placements, strict=True)]
            ours = run(*shards)
            assert expected is None or ours.placements == (expected,), (ours.placements, expected)
            gradients = torch.autograd.grad(whole(ours).sin().sum(), shards)
            torch.testing.assert_close([whole(each) for each in (ours, *gradients)], wanted)
        torch._dynamo.reset()


CHECKS = [ddp, fsdp, tensor_parallel, collectives, sharded_operators]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """All checks share the two processes, which take seconds to start."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(i), store], env=settings, **options) for i in range(RANKS)]
    try:
        return [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("check", CHECKS)
def test_two_ranks(logs, check):
    for log in logs:
        assert f"{check.__name__} passed" in log, log.partition(check.__name__)[2][:3000] or log


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=RANKS)
    for check in CHECKS:
        try:
            check(dist.init_device_mesh("cpu", (RANKS,)))
            print(check.__name__, "passed", flush=True)
        except Exception:
            print(check.__name__, "failed", traceback.format_exc(-4), flush=True)
        torch._dynamo.reset()
    dist.destroy_process_group()
