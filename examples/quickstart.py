"""Calls torch.ops.tile.gemm, then runs distilgpt2 through torch.compile(backend="tile") and compares it with eager."""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable

# Otherwise two of PyTorch's threads may share a core and wait on each other for whole time slices, which spoils both
# CPU timings. OpenMP reads this as it loads.
os.environ.setdefault("OMP_PROC_BIND", "true")

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import torch_tile

MODEL = "distilbert/distilgpt2"
PROMPT = "The quick brown fox jumps over the lazy dog. " * 12 + "The quick brown fox jumps over the lazy"


def relative_error(value: torch.Tensor, exact: torch.Tensor) -> float:
    return ((value.double() - exact).norm() / exact.norm()).item()


def check(name: str, ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> None:
    """Exits unless our error against float64 is at most twice eager's, plus one unit in the last place."""
    our_error, eager_error = relative_error(ours, exact), relative_error(eager, exact)
    matches = our_error <= 2 * eager_error + torch.finfo(ours.dtype).eps
    print(f"{name}: {'match' if matches else 'DO NOT match'} eager")
    print(f"  relative error against float64: tile {our_error:.1e}, eager {eager_error:.1e}")
    if not matches:
        sys.exit(1)


def milliseconds(run: Callable[[], torch.Tensor], repeats: int) -> float:
    """The median time of one call, with the wait for its result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        if run().is_cuda:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def call_the_operator(device: str, dtype: torch.dtype) -> None:
    a, b, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in [(512, 768), (768, 1024), (1024,)])
    ours = torch.ops.tile.gemm(a, b, bias, activation="relu")
    exact = torch.addmm(bias.double(), a.double(), b.double()).relu()
    check("Results of torch.ops.tile.gemm", ours, torch.addmm(bias, a, b).relu(), exact)


def compile_the_model(device: str, dtype: torch.dtype, random_weights: bool) -> None:
    if random_weights:
        tokenizer = None
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))  # distilgpt2's shape
        tokens = torch.randint(model.config.vocab_size, (1, 128))
    else:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    model, tokens = model.to(device, dtype).eval(), tokens.to(device)
    compiled = torch.compile(model, backend="tile")

    def logits(module: Callable) -> torch.Tensor:
        return module(tokens, use_cache=False).logits

    print(f"\nCompiling {MODEL}{' with random weights' if random_weights else ''} for {tokens.numel()} tokens")
    print(f"First call: {milliseconds(lambda: logits(compiled), 1) / 1000:.1f} s")
    report = torch_tile.explain(compiled, tokens, use_cache=False)
    print(f"\n{report}\n")
    if not report.kernels:
        sys.exit("No tile kernel ran.")

    ours, eager = logits(compiled), logits(model)
    check("Logits", ours, eager, logits(copy.deepcopy(model).double()))
    if tokenizer is not None:
        our_word, eager_word = (tokenizer.decode(each[0, -1].argmax()) for each in (ours, eager))
        print(f"  after {PROMPT[-19:]!r}: tile {our_word!r}, eager {eager_word!r}")

    repeats = 100 if device == "cuda" else 7
    our_time, eager_time = (milliseconds(lambda m=module: logits(m), repeats) for module in (compiled, model))
    print(f"One forward pass: tile {our_time:.2f} ms, eager {eager_time:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    print(f"Running on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'} in {dtype}")
    torch.manual_seed(0)
    with torch.no_grad():
        call_the_operator(device, dtype)
        compile_the_model(device, dtype, arguments.random_weights)


if __name__ == "__main__":
    main()
