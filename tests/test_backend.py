"""Whole graphs under torch.compile(backend="tile") against eager."""

import copy
import os
import runpy
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_accurate, check_fused, kernel_names, random
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint

import torch_tile
from torch_tile import _testing
from torch_tile._executor import InternalError
from torch_tile.backend.description import Description

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


FIRST_CALLS = """
import torch
x = torch.ones(2, 2, requires_grad=True)
torch.compile(lambda x: (x @ x).relu().sum(), backend="tile")(x).backward()
y = torch.compile(lambda x: x * 2 + 1, backend="tile")(x.grad)
from torch_tile._testing import compile_counts
print(y.tolist(), compile_counts().compiled > 0, torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_the_backend_needs_no_import_and_starts_warm_from_a_copied_cache(tmp_path):
    def run(cache):
        settings = {**os.environ, "TORCH_TILE_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": f"{cache}.other"}
        return subprocess.check_output([sys.executable, "-c", FIRST_CALLS], text=True, env=settings, timeout=240)

    assert run(tmp_path / "first") == "[[9.0, 9.0], [9.0, 9.0]] True 0\n"
    assert run((tmp_path / "first").rename(tmp_path / "second")) == "[[9.0, 9.0], [9.0, 9.0]] False 2\n"


@pytest.mark.parametrize(
    ("options", "message"), [({"mode": "quick"}, "no mode 'quick'"), ({"options": {"a": 1}}, "takes no options")]
)
def test_unknown_settings_are_refused(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="tile", **options)(torch.ones(2))


def small(*shape, device="cpu"):
    return random(*shape, device=device) / 8


def test_products(real_device):
    def fn(x, w, bias):
        ours = torch.ops.tile.gemm(x, w.t(), bias)
        return (
            F.gelu(F.linear(x, w, bias)),
            (x @ w.t()).relu(),
            x @ x.mT,
            F.silu(ours),
            torch.baddbmm(bias[:5], x, x.mT),
        )

    report = check_fused(fn, lambda: [small(*shape, device=real_device) for shape in [(2, 5, 16), (24, 16), (24,)]])
    assert sorted(kernel_names(report)) == ["gemm", "gemm_gelu_relu_silu"]


def test_scaled_sums_of_products_are_rounded_once(real_device):
    def fn(x, a, b):
        return x.baddbmm(a, b, beta=0.3, alpha=0.125), x.baddbmm(a, b, beta=0, alpha=3), x[0].addbmm(a, b, alpha=2)

    check_accurate(fn, *(small(*shape, device=real_device).bfloat16() for shape in [(3, 9, 8), (3, 9, 24), (3, 24, 8)]))


def test_max_autotune_measures_each_product_once(real_device, capsys):
    def fn(total, x, w):
        total += (x @ w).relu() + (-x @ w)

    x, w = (torch.randint(-2, 3, shape, device=real_device).half() for shape in [(72, 40), (40, 136)])
    fn(expected := x.new_ones(72, 136), x, w)
    state = torch.get_rng_state()
    for mode, measures in [("reduce-overhead", False), ("max-autotune", True), ("max-autotune-no-cudagraphs", False)]:
        before = _testing.compile_counts().compiled
        torch.compile(fn, backend="tile", mode=mode)(total := torch.ones_like(expected), x, w)
        assert torch.equal(total, expected)
        progress = capsys.readouterr().err
        assert ("Tuning products" in progress, "0/1" in progress) == (measures, measures)
        assert not measures or _testing.compile_counts().compiled >= before + 3
    assert torch.equal(torch.get_rng_state(), state)


def test_products_that_the_gemm_lacks_are_left_to_aten():
    def fn(x, i):
        return torch.addmm(x, x, x, alpha=0), i @ i

    report = check(fn, lambda: (small(4, 4).bfloat16(), torch.arange(9).view(3, 3)))
    assert report.fallbacks == {
        "aten.addmm.default": "eager may skip a product whose alpha is 0",
        "aten.mm.default": "the GEMM takes only floating-point types",
    }


def test_a_layer_in_the_simulator():
    def fn(x, w, bias):
        return F.linear(x, w, bias) * 2 + x

    with torch_tile.simulate("sm_90a"):
        check_fused(
            fn, lambda: [torch.randint(-3, 4, shape).half() for shape in [(24, 64), (64, 64), (64,)]], exact=True
        )


def test_arguments_of_every_kind_reach_aten(real_device):
    def fn(x, at):
        made = (
            torch.full((2,), 3, dtype=torch.int16, device=x.device),
            torch.tensor([1.0, 2.0], device=x.device).flip(0),
        )
        lists = torch.cat([x, x], 1), x[:, at], x.split([1, 3]), F.max_pool2d(x[None], 2)
        return *made, *lists, x.max(0), x.var(0, correction=0), F.pad(x, (1, 1), "constant", 2), x.copysign(-1)

    check(fn, lambda: (random(4, 6, device=real_device), torch.tensor([5, -1, 0], device=real_device)))


def test_views_alias_and_copies_do_not(real_device):
    def fn(x):
        y = x.exp()
        return x[1], x.clone(), x * 1, y, y.t(), y

    check(fn, lambda: (small(3, 4, device=real_device),))


def test_inputs_are_mutated_after_they_are_read(real_device):
    def fn(x, y):
        before = x + y
        x.mul_(2)
        y[1:] = y[:-1].clone()
        return before * x

    check(fn, lambda: (random(50, device=real_device), random(50, device=real_device)), exact=True)


def test_inputs_may_overlap(real_device):
    def fn(a, b):
        a.add_(1)
        return a * b

    def make_args():
        base = random(12, device=real_device)
        return base[:8], base[4:]

    check(fn, make_args, exact=True)


def test_inputs_that_only_overlap_later_are_read_before_they_change(real_device):
    def fn(a, b):
        a.copy_(b.flip(0))

    compiled = torch.compile(fn, backend="tile")
    compiled(*(random(5000, device=real_device) for _ in range(2)))
    ours = random(5001, device=real_device)
    expected = ours[1:].flip(0)
    compiled(ours[:-1], ours[1:])
    assert torch.equal(ours[:-1], expected)


def test_nested_tensors(real_device):
    rows = torch.nested.nested_tensor([random(3, 8), random(5, 8)], layout=torch.jagged, device=real_device)
    w = random(4, 8, device=real_device)
    report = torch_tile.explain(lambda rows: F.linear(rows, w).relu(), rows)
    torch.testing.assert_close(report.result.values(), F.linear(rows.values(), w).relu())
    assert kernel_names(report) == ["gemm_relu"]


def test_lazy_zeros_and_signs_are_read_correctly():
    def fn(z, x):
        return z + x, z @ x

    x = random(4, 4)
    for lazy in (torch._efficientzerotensor(4, 4), torch._neg_view(x)):
        torch.testing.assert_close(torch.compile(fn, backend="tile")(lazy, x), fn(lazy.clone(), x))


def test_weights_mapped_from_a_file_may_start_at_any_byte():
    def fn(x, w):
        return torch.addmm(w[0], x, w), w @ x, w * x

    def make_args():
        w = torch.frombuffer(bytearray(4 * 40 * 40 + 1), dtype=torch.float32, offset=1).view(40, 40)
        return small(40, 40), w.copy_(small(40, 40))

    check_fused(fn, make_args)


def test_training(real_device):
    def fn(x, w, bias):
        hidden = checkpoint(lambda h: F.silu(h).tanh(), F.linear(x, w, bias), use_reentrant=False)
        return F.layer_norm(F.gelu(hidden), (12,)).sigmoid() @ w

    check(fn, lambda: [small(*shape, device=real_device).requires_grad_() for shape in [(7, 8), (12, 8), (12,)]])


def test_a_checkpoint_repeats_its_dropout(real_device):
    def fn(x):
        return checkpoint(lambda h: F.dropout(h * 3).relu(), x, use_reentrant=False)

    counters = torch._dynamo.utils.counters["aot_autograd"]
    saved = counters["autograd_cache_saved"]
    x = torch.ones(50, 20, device=real_device, requires_grad=True)
    y = torch.compile(fn, backend="tile")(x)
    y.sum().backward()
    assert (y.unique().tolist(), counters["autograd_cache_saved"]) == ([0, 6], saved + 1)
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_encoder_layer_of_torch_nn_is_lowered(real_device, norm_first):
    options = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first, "batch_first": True}
    layer = torch.nn.TransformerEncoderLayer(32, 2, 48, **options).to(real_device).eval()

    def fn(x, padding, future):
        masked = layer(x, src_key_padding_mask=padding), layer(x, future), layer(x, future, padding)
        return layer(x), *masked

    padding = torch.arange(6, device=real_device) >= torch.tensor([[6], [4]], device=real_device)
    future = torch.ones(6, 6, dtype=torch.bool, device=real_device).triu(1)
    check_fused(fn, lambda: (small(2, 6, 32, device=real_device), padding, future))


def test_autocast():
    def fn(x, w):
        with torch.autocast("cpu"):
            return (x @ w).relu()

    check_fused(fn, lambda: [torch.randint(-3, 4, (8, 8)).float() for _ in range(2)], exact=True)


def test_one_graph_serves_every_size(real_device):
    def fn(x, w):
        halves = torch.cat([x, x]).view(-1, x.shape[1] // 2)
        return (x @ w).tanh() * 2, halves[1:].t() + 1, x.shape[0] * 3

    for index, (rows, columns) in enumerate([(5, 6), (9, 10), (130, 64)]):
        shapes = [(rows, columns), (columns, 7)]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            compiled = torch.compile(fn, backend="tile", dynamic=True)
            args = [small(*shape, device=real_device).requires_grad_() for shape in shapes]
            ours, eager = compiled(*args), fn(*args)
        torch.testing.assert_close(ours, eager, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].mean() + y[1].mean(), args) for y in (ours, eager)))


def test_sizes_that_depend_on_data():
    def fn(x):
        return x[x > 0] * 2 + x.max().item(), x.new_ones((x > 1).sum().item()) * 3

    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for shift in (0, 2, -100):
            check(fn, lambda shift=shift: (random(30) + shift,))


@pytest.mark.parametrize("trains", [False, True])
def test_python_chooses_between_compiled_branches(real_device, trains):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    for sign, taken, other in [(1, "sin", "cos"), (-1, "cos", "sin")]:
        report = check(fn, lambda s=sign: ((random(9, device=real_device).abs() * s).requires_grad_(trains),), graphs=2)
        assert (taken in kernel_names(report), other in kernel_names(report)) == (True, False)
    assert "Python" in report.fallbacks["torch.ops.higher_order.cond"]


def test_loops_and_repeated_regions_are_compiled(real_device):
    region = torch.compiler.nested_compile_region(lambda x: x.tanh() * 3)

    def fn(x, count):
        _, y = torch.while_loop(lambda i, _: i > 0, lambda i, y: (i - 1, y.cos()), (count, x))
        return region(region(y))

    report = check(fn, lambda: (random(9, device=real_device), torch.tensor(2)), graphs=8)
    assert (kernel_names(report).count("tanh_mul"), sum("cos" in name for name in kernel_names(report))) == (2, 2)


@torch.library.custom_op("backend_test::count_into", mutates_args=["counter"])
def count_into(counter: torch.Tensor, x: torch.Tensor, label: str) -> torch.Tensor:
    if label == "refuse":
        raise KeyError(label)
    counter += 1
    return x.double() if label == "lie" else x.flip(0)


count_into.register_fake(lambda counter, x, label: torch.empty_like(x))


def test_custom_operators_and_their_errors():
    def fn(counter, x, label):
        return count_into(counter, x + 1, label) * counter

    check(fn, lambda: (torch.ones(1), random(5), "flip"))
    with pytest.raises(KeyError, match="refuse"):
        torch.compile(fn, backend="tile")(torch.ones(1), random(5), "refuse")
    with pytest.raises(RuntimeError, match="traced with Float on cpu, but got Double"):
        torch.compile(fn, backend="tile")(torch.ones(1), random(5), "lie")


def test_custom_operators_change_tensors_where_they_lie():
    addresses = []

    @torch.library.custom_op("backend_test::note", mutates_args=["cache"])
    def note(cache: torch.Tensor, x: torch.Tensor) -> None:
        addresses.append(cache.data_ptr())
        cache[0] = 5
        cache += x

    def fn(cache, other, x):
        note(cache[1:], x)
        earlier = other[1:]
        note(kept := other.clone(), x)
        scratch = x * 2
        before = scratch.sum()
        note(scratch, x)
        return cache * 2, scratch + before, earlier * kept[1:]

    check(fn, lambda: (random(4), random(3), random(3)))
    cache = random(4)
    torch.compile(fn, backend="tile")(cache, random(3), random(3))
    assert cache[1:].data_ptr() in addresses[-3:]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_triton_kernels_in_the_graph_on_cuda():
    from triton_kernel import add_one

    def fn(x):
        y = torch.empty_like(x)
        add_one[(1,)](x * 2, y, 64)
        return y * 3

    check(fn, lambda: (random(64, device="cuda"),), exact=True)


def test_an_internal_error_comes_with_a_reproducer(monkeypatch, tmp_path, capsys):
    def fail(*_, **__):
        raise InternalError("a pass went wrong")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as broken, pytest.raises(InternalError, match="a pass went wrong") as caught:
        broken.setattr(Description, "build", fail)
        torch.compile(lambda x: x.exp().sum(0), backend="tile")(random(3, 5))
    _, module, file = str(caught.value).rsplit(maxsplit=2)
    monkeypatch.setattr(sys, "argv", [module, file])
    compiled = sum(_testing.compile_counts())
    runpy.run_module(module, run_name="__main__")
    assert sum(_testing.compile_counts()) == compiled + 1
    assert "without an error" in capsys.readouterr().out


def test_a_cached_trace_is_for_one_autocast_dtype():
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        torch._dynamo.reset()
        with torch.autocast("cpu", dtype):
            assert torch.compile(lambda x: x @ x, backend="tile")(torch.ones(4, 4)).dtype == dtype


def test_results_carry_no_history_where_no_gradient_flows():
    compiled = torch.compile(lambda x: x.detach().median(0).values + x.argmax(), backend="tile")
    assert not compiled(random(5, 3).requires_grad_()).requires_grad


def test_kernels_have_their_names_in_the_profiler(real_device):
    compiled = torch.compile(lambda x: (x * 2).relu(), backend="tile")
    compiled(x := random(8, device=real_device))
    with torch.profiler.profile() as profile:
        compiled(x).sum().item()
    assert "tile::mul_relu" in [event.name for event in profile.events()]


def test_atens_errors_keep_their_type():
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        torch.compile(lambda x, at: x[at] + 1, backend="tile")(torch.ones(3), torch.tensor([7]))


def test_an_intermediate_is_freed_at_its_last_use():
    seen, alive = [], []

    @torch.library.custom_op("backend_test::watch", mutates_args=[])
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(storage() is not None for storage in seen))
        seen.append(weakref.ref(x.untyped_storage()))
        return x.clone()

    watch.register_fake(torch.empty_like)
    torch.compile(lambda x: watch(watch(watch(x + 1) + 1) + 1), backend="tile")(torch.ones(3))
    assert alive == [0, 0, 0]


def test_threads_share_a_graph():
    compiled = torch.compile(lambda x: (x * 2 + 1).relu(), backend="tile")
    inputs = [random(size) for size in range(10, 200)]
    # With dynamic=True, Dynamo's threads would leave its global settings changed.
    torch._dynamo.mark_dynamic(inputs[0], 0)
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(compiled, inputs), strict=True):
            assert torch.equal(y, (x * 2 + 1).relu())


def test_explain_prints_kernels_and_fallbacks():
    report = torch_tile.explain(lambda x, w: (x @ w.t()).median(1).values * 2 + 1, small(4, 8), w=small(6, 8))
    assert str(report).splitlines() == [
        "Compiled graphs: 1",
        "Tile kernel calls: 2",
        "    1 x gemm     aten.mm.default",
        "    1 x mul_add  aten.mul.Tensor, aten.add.Tensor",
        "Operators left to ATen: 1",
        "  aten.median.dim  there is no kernel for this operator",
        "Views: aten.t.default",
    ]


def test_gpt2(real_device):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=101, bos_token_id=0, eos_token_id=0)
    eager = GPT2LMHeadModel(config).to(real_device).eval()
    ours = copy.deepcopy(eager)
    compiled = torch.compile(ours, backend="tile")
    tokens = torch.randint(101, (2, 9), device=real_device)

    logits = [model(tokens, use_cache=False).logits for model in (compiled, eager)]
    torch.testing.assert_close(*logits)
    for each in logits:
        F.cross_entropy(each.flatten(0, 1), tokens.flatten()).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, eager)))

    report = torch_tile.explain(compiled, tokens, use_cache=False)
    assert sum(name.startswith("gemm") for name in kernel_names(report)) == 9
    assert report.fallbacks == {}


def test_freed_storage_is_refused(real_device):
    compiled = torch.compile(lambda x: x * 2 + 1, backend="tile")
    x = torch.ones(16, device=real_device)
    assert compiled(x).eq(3).all()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="needs 64 bytes, but its storage has 0"):
        compiled(x)
