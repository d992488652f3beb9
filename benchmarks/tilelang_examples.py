"""language_kernels.py's counterpart: the kernels in TileLang's own examples, with the tiles that those choose."""

import ast
import sys
from pathlib import Path
from types import ModuleType

import torch

FILES = {
    "gemm": "gemm/example_gemm_autotune.py",
    "fp8_gemm": "gemm_fp8/example_tilelang_gemm_fp8.py",
    "attention": "flash_attention/example_mha_fwd_bshd.py",
    "attention_backward": "flash_attention/example_mha_bwd_bshd.py",
    "mla_decode": "deepseek_mla/example_mla_decode.py",
    "linear_attention": "linear_attention/example_linear_attn_fwd.py",
    "norm": "norm/rms_norm.py",
}
# Only the examples' references and searches for tiles use these.
UNUSED_IMPORTS = ("einops", "fla.", "tilelang.carver")


def load(folder: Path, case: str) -> ModuleType:
    path = folder / FILES[case]
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [s for s in tree.body if not (isinstance(s, ast.ImportFrom) and s.module.startswith(UNUSED_IMPORTS))]
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(tree, path, "exec"), vars(module))
    return module


def prepare_gemm(example, m, n, k):
    kernel = example.matmul(m, n, k, 128, 256, 64, num_stages=3, thread_num=256, enable_rasteration=True)
    return [kernel], kernel


def prepare_fp8_gemm(example, m, n, k):
    kernel = example.matmul.compile(M=m, N=n, K=k, block_M=128, block_N=128, block_K=64, dtype="float8_e4m3fn")
    return [kernel], kernel


def prepare_attention(example, *sizes):
    kernel = example.flashattn(*sizes, False, block_M=128, block_N=128, num_stages=1, threads=128)
    return [kernel], kernel


def prepare_attention_backward(example, *sizes):
    before, after = example.flashattn_bwd_preprocess(*sizes), example.flashattn_bwd_postprocess(*sizes)
    gradients = example.flashattn_bwd(*sizes, False, 64, 64)

    def backward(q, k, v, d_out, out, log_totals):
        d_q, d_k, d_v = torch.zeros_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
        gradients(q, k, v, d_out, log_totals, before(out, d_out), d_q, d_k, d_v)
        return after(d_q), d_k, d_v

    return [before, gradients, after], backward


def prepare_mla_decode(example, batch, heads, length, size, rotary):
    kernel = example.flashattn(batch, heads, 1, length, size, rotary, 64, 64, 1, (size + rotary) ** -0.5)
    return [kernel], kernel


def prepare_linear_attention(example, batch, heads, length, size):
    kernel = example.tl_fused_chunk_fwd_kernel(batch, length, heads, size, size)

    def attend(q, k, v):
        out = torch.zeros_like(q, dtype=torch.float32)
        return out, kernel(q, k, v, out)

    return [kernel], attend


def prepare_norm(example, rows, width):
    kernel = example.rms_norm.compile(M=rows, N=width, blk_m=1)
    return [kernel], kernel
