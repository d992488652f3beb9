"""Kernels that both compilers accept. Each `prepare_*` compiles, and gives the kernels and what calls them."""

import math

import tilelang
import tilelang.language as T
import torch

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = math.log2(math.e)
f16, f32 = T.float16, T.float32


@tilelang.jit(out_idx=-1)
def product(m, n, k, dtype, tile_m, tile_n, tile_k):
    @T.prim_func
    def multiply(a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), c: T.Tensor((m, n), f16)):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=256) as (column, row):
            left = T.alloc_shared((tile_m, tile_k), dtype)
            right = T.alloc_shared((tile_n, tile_k), dtype)
            staged = T.alloc_shared((tile_m, tile_n), f16)
            sums = T.alloc_fragment((tile_m, tile_n), f32)
            T.use_swizzle(8)
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=3):
                T.copy(a[row * tile_m, step * tile_k], left)
                T.copy(b[column * tile_n, step * tile_k], right)
                T.gemm(left, right, sums, transpose_B=True)
            T.copy(sums, staged)
            T.copy(staged, c[row * tile_m, column * tile_n])

    return multiply


def prepare_gemm(m, n, k):
    kernel = product(m, n, k, f16, 128, 256, 64)
    return [kernel], kernel


def prepare_fp8_gemm(m, n, k):
    kernel = product(m, n, k, T.float8_e4m3fn, 128, 256, 128)
    return [kernel], kernel


def online_softmax(rows, columns, width, scale):
    @T.macro
    def weigh(scores, peak, decay, added, total, sums):
        """Turns scores into weights relative to the highest so far, and rescales what earlier weights gave."""
        T.copy(peak, decay)
        T.reduce_max(scores, peak, dim=1, clear=False)
        for i in T.Parallel(rows):
            decay[i] = T.exp2((decay[i] - peak[i]) * scale)
        for i, j in T.Parallel(rows, columns):
            scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
        T.reduce_sum(scores, added, dim=1)
        for i in T.Parallel(rows):
            total[i] = total[i] * decay[i] + added[i]
        for i, j in T.Parallel(rows, width):
            sums[i, j] *= decay[i]

    return weigh


@tilelang.jit(out_idx=-1, pass_configs=FAST_MATH)
def attention(batch, heads, length, size, tile=128):
    shape = (batch, length, heads, size)
    weigh = online_softmax(tile, tile, size, LOG2_E / math.sqrt(size))
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attend(q: T.Tensor(shape, f16), k: T.Tensor(shape, f16), v: T.Tensor(shape, f16), out: T.Tensor(shape, f16)):
        with T.Kernel(length // tile, heads, batch, threads=256) as (block, head, entry):
            queries = T.alloc_shared((tile, size), f16)
            keys = T.alloc_shared((tile, size), f16)
            values = T.alloc_shared((tile, size), f16)
            staged = T.alloc_shared((tile, size), f16)
            scores = T.alloc_fragment((tile, tile), f32)
            weights = T.alloc_fragment((tile, tile), f16)
            sums = T.alloc_fragment((tile, size), f32)
            peak = T.alloc_fragment((tile,), f32)
            decay = T.alloc_fragment((tile,), f32)
            added = T.alloc_fragment((tile,), f32)
            total = T.alloc_fragment((tile,), f32)

            T.copy(q[entry, block * tile : (block + 1) * tile, head, :], queries)
            T.fill(peak, -T.infinity(f32))
            T.clear(total)
            T.clear(sums)
            for step in T.Pipelined(length // tile, num_stages=2):
                T.copy(k[entry, step * tile : (step + 1) * tile, head, :], keys)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True, policy=by_rows)
                weigh(scores, peak, decay, added, total, sums)
                T.copy(scores, weights)
                T.copy(v[entry, step * tile : (step + 1) * tile, head, :], values)
                T.gemm(weights, values, sums, policy=by_rows)
            for i, j in T.Parallel(tile, size):
                sums[i, j] /= total[i]
            T.copy(sums, staged)
            T.copy(staged, out[entry, block * tile : (block + 1) * tile, head, :])

    return attend


def prepare_attention(batch, heads, length, size):
    kernel = attention(batch, heads, length, size)
    return [kernel], kernel


@tilelang.jit(out_idx=-1)
def row_products(batch, heads, length, size, tile=32):
    shape = (batch, length, heads, size)

    @T.prim_func
    def dot_rows(x: T.Tensor(shape, f16), y: T.Tensor(shape, f16), out: T.Tensor((batch, heads, length), f32)):
        with T.Kernel(heads, length // tile, batch) as (head, block, entry):
            products = T.alloc_fragment((tile, size), f32)
            sums = T.alloc_fragment((tile,), f32)
            for i, j in T.Parallel(tile, size):
                products[i, j] = f32(x[entry, block * tile + i, head, j]) * y[entry, block * tile + i, head, j]
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, out[entry, head, block * tile : (block + 1) * tile])

    return dot_rows


@tilelang.jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def attention_gradients(batch, heads, length, size, tile_keys=128, tile=64):
    shape, rows = (batch, length, heads, size), (batch, heads, length)
    scale = 1 / math.sqrt(size)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def differentiate(
        q: T.Tensor(shape, f16),
        k: T.Tensor(shape, f16),
        v: T.Tensor(shape, f16),
        d_out: T.Tensor(shape, f16),
        log_totals: T.Tensor(rows, f32),
        means: T.Tensor(rows, f32),
        d_q: T.Tensor(shape, f32),
        d_k: T.Tensor(shape, f16),
        d_v: T.Tensor(shape, f16),
    ):
        with T.Kernel(length // tile_keys, heads, batch, threads=256) as (block, head, entry):
            keys = T.alloc_shared((tile_keys, size), f16)
            values = T.alloc_shared((tile_keys, size), f16)
            queries = T.alloc_shared((tile, size), f16)
            incoming = T.alloc_shared((tile, size), f16)
            log_total = T.alloc_shared((tile,), f32)
            mean = T.alloc_shared((tile,), f32)
            shared_d_scores = T.alloc_shared((tile_keys, tile), f16)
            staged = T.alloc_shared((tile, size), f32)
            scores = T.alloc_fragment((tile_keys, tile), f32)
            d_weights = T.alloc_fragment((tile_keys, tile), f32)
            weights = T.alloc_fragment((tile_keys, tile), f16)
            d_scores = T.alloc_fragment((tile_keys, tile), f16)
            d_keys = T.alloc_fragment((tile_keys, size), f32)
            d_values = T.alloc_fragment((tile_keys, size), f32)
            d_queries = T.alloc_fragment((tile, size), f32)

            T.copy(k[entry, block * tile_keys : (block + 1) * tile_keys, head, :], keys)
            T.copy(v[entry, block * tile_keys : (block + 1) * tile_keys, head, :], values)
            T.clear(d_keys)
            T.clear(d_values)
            for step in T.Pipelined(length // tile, num_stages=2):
                T.copy(q[entry, step * tile : (step + 1) * tile, head, :], queries)
                T.copy(d_out[entry, step * tile : (step + 1) * tile, head, :], incoming)
                T.copy(log_totals[entry, head, step * tile : (step + 1) * tile], log_total)
                T.copy(means[entry, head, step * tile : (step + 1) * tile], mean)
                T.gemm(keys, queries, scores, transpose_B=True, clear_accum=True, policy=by_rows)
                T.gemm(values, incoming, d_weights, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(tile_keys, tile):
                    scores[i, j] = T.exp2(scores[i, j] * (scale * LOG2_E) - log_total[j])
                T.copy(scores, weights)
                T.gemm(weights, incoming, d_values, policy=by_rows)
                for i, j in T.Parallel(tile_keys, tile):
                    d_scores[i, j] = scores[i, j] * (d_weights[i, j] - mean[j]) * scale
                T.gemm(d_scores, queries, d_keys, policy=by_rows)
                T.copy(d_scores, shared_d_scores)
                T.gemm(shared_d_scores, keys, d_queries, transpose_A=True, clear_accum=True)
                T.copy(d_queries, staged)
                T.atomic_add(d_q[entry, step * tile : (step + 1) * tile, head, :], staged)
            T.copy(d_keys, d_k[entry, block * tile_keys : (block + 1) * tile_keys, head, :])
            T.copy(d_values, d_v[entry, block * tile_keys : (block + 1) * tile_keys, head, :])

    return differentiate


def prepare_attention_backward(*sizes):
    means, gradients = row_products(*sizes), attention_gradients(*sizes)

    def backward(q, k, v, d_out, out, log_totals):
        d_q = torch.zeros_like(q, dtype=torch.float32)
        return d_q, *gradients(q, k, v, d_out, log_totals, means(out, d_out), d_q)

    return [means, gradients], backward


@tilelang.jit(out_idx=-1, pass_configs=FAST_MATH)
def latent_attention(batch, heads, length, size, rotary, tile=64):
    weigh = online_softmax(tile, tile, size, LOG2_E / math.sqrt(size + rotary))
    by_columns = T.GemmWarpPolicy.FullCol

    @T.prim_func
    def decode(
        q: T.Tensor((batch, heads, size), f16),
        q_rotary: T.Tensor((batch, heads, rotary), f16),
        cache: T.Tensor((batch, length, 1, size), f16),
        cache_rotary: T.Tensor((batch, length, 1, rotary), f16),
        out: T.Tensor((batch, heads, size), f16),
    ):
        with T.Kernel(heads // tile, batch, threads=256) as (block, entry):
            queries = T.alloc_shared((tile, size), f16)
            rotary_queries = T.alloc_shared((tile, rotary), f16)
            latents = T.alloc_shared((tile, size), f16)
            rotary_keys = T.alloc_shared((tile, rotary), f16)
            weights = T.alloc_shared((tile, tile), f16)
            scores = T.alloc_fragment((tile, tile), f32)
            sums = T.alloc_fragment((tile, size), f32)
            peak = T.alloc_fragment((tile,), f32)
            decay = T.alloc_fragment((tile,), f32)
            added = T.alloc_fragment((tile,), f32)
            total = T.alloc_fragment((tile,), f32)

            T.copy(q[entry, block * tile : (block + 1) * tile, :], queries)
            T.copy(q_rotary[entry, block * tile : (block + 1) * tile, :], rotary_queries)
            T.fill(peak, -T.infinity(f32))
            T.clear(total)
            T.clear(sums)
            for step in T.Pipelined(length // tile, num_stages=2):
                T.copy(cache[entry, step * tile : (step + 1) * tile, 0, :], latents)
                T.copy(cache_rotary[entry, step * tile : (step + 1) * tile, 0, :], rotary_keys)
                T.gemm(queries, latents, scores, transpose_B=True, clear_accum=True, policy=by_columns)
                T.gemm(rotary_queries, rotary_keys, scores, transpose_B=True, policy=by_columns)
                weigh(scores, peak, decay, added, total, sums)
                T.copy(scores, weights)
                T.gemm(weights, latents, sums, policy=by_columns)
            for i, j in T.Parallel(tile, size):
                out[entry, block * tile + i, j] = sums[i, j] / total[i]

    return decode


def prepare_mla_decode(*sizes):
    kernel = latent_attention(*sizes)
    return [kernel], kernel


@tilelang.jit(out_idx=[-2, -1])
def linear_attention(batch, heads, length, size, tile=64):
    shape = (batch, length, heads, size)
    scale = 1 / math.sqrt(size)

    @T.prim_func
    def scan_chunks(
        q: T.Tensor(shape, f16),
        k: T.Tensor(shape, f16),
        v: T.Tensor(shape, f16),
        out: T.Tensor(shape, f32),
        last_state: T.Tensor((batch, heads, size, size), f32),
    ):
        with T.Kernel(size // tile, heads, batch) as (part, head, entry):
            queries = T.alloc_shared((tile, size), f16)
            keys = T.alloc_shared((tile, size), f16)
            values = T.alloc_shared((tile, tile), f16)
            earlier = T.alloc_shared((size, tile), f16)
            state = T.alloc_fragment((size, tile), f32)
            scores = T.alloc_fragment((tile, tile), f32)
            weights = T.alloc_fragment((tile, tile), f16)
            sums = T.alloc_fragment((tile, tile), f32)

            T.clear(state)
            for chunk in T.Pipelined(length // tile, num_stages=2):
                T.copy(q[entry, chunk * tile : (chunk + 1) * tile, head, :], queries)
                T.copy(k[entry, chunk * tile : (chunk + 1) * tile, head, :], keys)
                T.copy(v[entry, chunk * tile : (chunk + 1) * tile, head, part * tile : (part + 1) * tile], values)
                T.copy(state, earlier)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(tile, tile):
                    weights[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.gemm(queries, earlier, sums, clear_accum=True)
                T.gemm(weights, values, sums)
                T.gemm(keys, values, state, transpose_A=True)
                for i, j in T.Parallel(tile, tile):
                    out[entry, chunk * tile + i, head, part * tile + j] = sums[i, j] * scale
            T.copy(state, last_state[entry, head, :, part * tile : (part + 1) * tile])

    return scan_chunks


def prepare_linear_attention(*sizes):
    kernel = linear_attention(*sizes)
    return [kernel], kernel


@tilelang.jit(out_idx=-1)
def rms_norm(rows, width):
    @T.prim_func
    def normalize(x: T.Tensor((rows, width), f32), y: T.Tensor((rows, width), f32)):
        with T.Kernel(rows, threads=256) as row:
            held = T.alloc_fragment((1, width), f32)
            squares = T.alloc_fragment((1, width), f32)
            total = T.alloc_fragment((1,), f32)
            T.copy(x[row, 0], held)
            for i, j in T.Parallel(1, width):
                squares[i, j] = held[i, j] * held[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(1, width):
                y[row + i, j] = held[i, j] * T.rsqrt(total[i] / width)

    return normalize


def prepare_norm(*sizes):
    kernel = rms_norm(*sizes)
    return [kernel], kernel


@tilelang.jit
def add(x, y, out, tile: int = 1024):
    n = T.const("n")
    x: T.Tensor((n,), f32)
    y: T.Tensor((n,), f32)
    out: T.Tensor((n,), f32)
    with T.Kernel(T.ceildiv(n, tile)) as block:
        for i in T.Parallel(tile):
            out[block * tile + i] = x[block * tile + i] + y[block * tile + i]
