"""Two kernels unlike the GEMM, which show that the IR and the passes are general."""

import re

import pytest
import torch
import torch.nn.functional as F

from torch_tile import _C, _testing

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
ATTENTIONS = [(torch.float16, 64), (torch.bfloat16, 64), (torch.float16, 128), (torch.bfloat16, 128)]


def assert_assembles_cleanly(program, chip):
    (binary,) = _testing.assemble(program, chip)
    assert set(re.findall(r"(\d+) bytes spill", binary.log)) == {"0"}, binary.log
    assert "(C75" not in binary.log, binary.log
    return binary.assembly


def check_attention(device, dtype, head_size, batch, heads, length, spread=1.0):
    q, k, v = (torch.randn(batch, heads, length, head_size).to(dtype) for _ in range(3))
    q *= spread
    out = torch.full_like(q, torch.nan, device=device)
    program = _C.causal_attention_program(ELEMENTS[dtype], head_size)
    tensors = [tensor.to(device).flatten(0, 1) for tensor in (q, k, v, out)]
    _testing.run_program(program, tensors, [batch * heads, length])

    def attend(values):
        return F.scaled_dot_product_attention(q.double(), k.double(), values.double(), is_causal=True)

    # The weights and the result are each rounded once, by at most half an epsilon.
    bound = torch.finfo(dtype).eps * attend(v.abs()) + 1e-6
    assert ((out.cpu().double() - attend(v)).abs() <= bound).all()


@pytest.mark.parametrize(("dtype", "head_size"), ATTENTIONS, ids=str)
def test_attention_matches_float64(device, dtype, head_size):
    check_attention(device, dtype, head_size, batch=2, heads=2, length=200)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 128, 129, 250, 251, 449])
def test_attention_takes_any_length(device, length):
    check_attention(device, torch.float16, 64, batch=1, heads=2, length=length)


def test_attention_survives_scores_that_would_overflow(device):
    check_attention(device, torch.bfloat16, 64, batch=1, heads=1, length=300, spread=64.0)


@pytest.mark.parametrize(("dtype", "head_size"), ATTENTIONS, ids=str)
def test_long_attention(real_device, dtype, head_size):
    check_attention(real_device, dtype, head_size, batch=2, heads=3, length=1025)


@pytest.mark.parametrize(("dtype", "head_size"), ATTENTIONS, ids=str)
def test_attention_on_hopper_overlaps_its_softmax_with_a_product(dtype, head_size):
    ptx = assert_assembles_cleanly(_C.causal_attention_program(ELEMENTS[dtype], head_size), "sm_90a")
    # A producer warpgroup joins the kernel's two, and everything that is read comes through the copy engine.
    assert re.search(r"\.(?:req|max)ntid (\d+)", ptx)[1] == "384"
    assert "cp.async.bulk.tensor.3d.shared" in ptx
    assert not re.search(r"ld\.global|cp\.async\.c[ag]", ptx)

    events = {
        "S": r"wgmma\.mma_async\S+\s+\{[^}]*\},\s*%rd",  # both operands in shared memory
        "O": r"wgmma\.mma_async\S+\s+\{[^}]*\},\s*\{",  # the weights in registers
        "1": r"wgmma\.wait_group\S* 1",
        "0": r"wgmma\.wait_group\S* 0",
        "e": r"ex2\.approx",
    }
    pattern = "|".join(f"(?P<_{name}>{regex})" for name, regex in events.items())
    order = "".join(match.lastgroup[1] for match in re.finditer(pattern, ptx))
    assert "SO1e0" in re.sub(r"(.)\1+", r"\1", order)


@pytest.mark.parametrize("chip", ["sm_80", "sm_120"])
def test_attention_assembles_for_other_chips(chip):
    assert_assembles_cleanly(_C.causal_attention_program("bf16", 128), chip)


def test_attention_links_for_amd():
    (binary,) = _testing.assemble(_C.causal_attention_program("f16", 128), "gfx942")
    assert binary.image.startswith(b"\x7fELF")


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
