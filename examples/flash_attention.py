"""Causal attention with an online softmax, in the lazy style. One kernel serves every length."""

import math

import torch

import torch_tile
import torch_tile.language as T


@torch_tile.jit(out_idx=-1)
def causal_attention(heads, head_size, tile_queries=128, tile_keys=64):
    length = T.dynamic("length")
    Sequences = T.Tensor((heads, length, head_size), T.float16)
    scale = math.log2(math.e) / math.sqrt(head_size)

    @T.macro
    def weigh(scores, peak, total, sums):
        """Turns scores into weights relative to the highest so far, and rescales what earlier weights gave."""
        decay = T.alloc_fragment((tile_queries,), T.float32)
        T.copy(peak, decay)
        T.reduce_max(scores, peak, clear=False)
        for i in T.Parallel(tile_queries):
            decay[i] = T.exp2(decay[i] - peak[i])
            total[i] *= decay[i]
        for i, j in T.Parallel(tile_queries, tile_keys):
            scores[i, j] = T.exp2(scores[i, j] - peak[i])
        T.reduce_sum(scores, total, clear=False)
        for i, j in T.Parallel(tile_queries, head_size):
            sums[i, j] *= decay[i]

    @T.prim_func
    def attend(q: Sequences, k: Sequences, v: Sequences, out: Sequences):
        with T.Kernel(T.ceildiv(length, tile_queries), heads, threads=256) as (block, head):
            queries = T.alloc_shared((tile_queries, head_size), T.float16)
            keys = T.alloc_shared((tile_keys, head_size), T.float16)
            values = T.alloc_shared((tile_keys, head_size), T.float16)
            scores = T.alloc_fragment((tile_queries, tile_keys), T.float32)
            weights = T.alloc_fragment((tile_queries, tile_keys), T.float16)
            sums = T.alloc_fragment((tile_queries, head_size), T.float32)
            peak = T.alloc_fragment((tile_queries,), T.float32)
            total = T.alloc_fragment((tile_queries,), T.float32)

            first = block * tile_queries
            T.copy(q[head, first, 0], queries)
            T.fill(peak, -T.infinity(T.float32))
            T.clear(total)
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(T.min(first + tile_queries, length), tile_keys), num_stages=2):
                T.copy(k[head, step * tile_keys, 0], keys)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(tile_queries, tile_keys):
                    is_visible = step * tile_keys + j <= first + i
                    scores[i, j] = scores[i, j] * scale if is_visible else -T.infinity(T.float32)
                weigh(scores, peak, total, sums)
                T.copy(scores, weights)
                T.copy(v[head, step * tile_keys, 0], values)
                T.gemm(weights, values, sums)
            for i, j in T.Parallel(tile_queries, head_size):
                sums[i, j] /= total[i]
            T.copy(sums, out[head, first, 0])

    return attend


def main(device):
    kernel = causal_attention(heads=2, head_size=64)
    for length in (1, 63, 251):
        q, k, v = (torch.randn(2, length, 64, device=device).half() for _ in range(3))
        expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
        torch.testing.assert_close(kernel(q, k, v), expected.half(), rtol=2e-3, atol=1e-3)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
    print("matches PyTorch")
