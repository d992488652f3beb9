"""A kernel unlike the GEMM, which shows that the IR and the passes are general."""

import re

import pytest
import torch

from torch_tile import _C, _testing

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


def assert_assembles_cleanly(program, chip):
    (binary,) = _testing.assemble(program, chip)
    assert set(re.findall(r"(\d+) bytes spill", binary.log)) == {"0"}, binary.log
    assert "(C75" not in binary.log, binary.log
    return binary.assembly


def check_softmax(device, dtype, columns, cluster):
    x = (torch.randn(4, columns) * 3).to(dtype)
    x[1, -1] = 200  # a peak that only the last block sees, and that overflows unless all subtract it
    x[2, : columns // 2] = -torch.inf  # whole blocks with nothing to add
    x[3] -= 1000
    out = torch.full_like(x, torch.nan, device=device)
    _testing.run_program(_C.softmax_program(ELEMENTS[dtype], columns, cluster), [x.to(device), out], [len(x)])
    rtol = max(torch.finfo(dtype).eps, 4e-6)
    torch.testing.assert_close(out.cpu().double(), x.double().softmax(1), rtol=rtol, atol=torch.finfo(dtype).tiny)


@pytest.mark.parametrize("columns", [1, 229, 4096])
def test_softmax_in_one_block(device, columns):
    check_softmax(device, torch.float32, columns, cluster=1)


@pytest.mark.parametrize(
    ("dtype", "columns", "cluster"),
    [
        (torch.float32, 32768, 4),
        (torch.bfloat16, 131072, 8),
        (torch.float32, 50257, 8),
        (torch.float16, 3000, 3),
        (torch.float32, 5, 2),
    ],
    ids=str,
)
def test_softmax_whose_row_spans_a_cluster(request, device, dtype, columns, cluster):
    target = request.node.callspec.params["device"]
    if target == "sm_90a" or (target == "cuda" and _C.cuda_device(0).chip == "sm_90a"):
        check_softmax(device, dtype, columns, cluster)
    else:
        with pytest.raises(RuntimeError, match=f"clusters? of {cluster} blocks, but"):
            check_softmax(device, dtype, columns, cluster)


def test_each_block_of_a_cluster_reads_only_its_share_of_the_row():
    columns, cluster, threads, per_load = 131072, 8, 256, 8
    ptx = assert_assembles_cleanly(_C.softmax_program("bf16", columns, cluster), "sm_90a")
    assert len(re.findall(r"ld\.global", ptx)) == columns // (cluster * threads * per_load)
    assert "ld.shared::cluster" in ptx
