"""Times torch.ops.tile.attention beside the fastest backend of PyTorch's attention, and beside FlexAttention.

Results are checked against float64 first. The method is in docs/performance.md.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from timing import ROTATED_BYTES, Operands, Replay, alternate, host_microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tile  # noqa: F401

Tensor = torch.Tensor
Attend = Callable[..., Tensor]  # takes q, k, v and a mask or None

TOKENS = 16384
MODEL_WIDTH = 2048
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    length: int
    width: int
    causal: bool = False
    group: int = 1  # heads of q for each of k
    padded: bool = False
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        words = [f"{self.batch} x {self.heads} x {self.length} x {self.width}"]
        words += [name for name in ("causal", "padded", "backward") if getattr(self, name)]
        words += [f"{name} {value}" for name in ("window", "softcap", "dropout") if (value := getattr(self, name))]
        words += [f"group {self.group}"] * (self.group > 1)
        return " ".join(words + [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.bfloat16))

    @property
    def flops(self) -> float:
        """Of the scores within the band, padding included."""
        reach = min(self.window or self.length, self.length)
        scores = reach * (self.length - reach / 2) if self.causal else self.length**2
        return 4 * self.batch * self.heads * scores * self.width * (3.5 if self.backward else 1)

    def operands(self, device: str) -> tuple[Any, ...]:
        """q, k, v, the mask and the output's gradient. Padded sequences are from half to all of the length."""
        heads = (self.heads, self.heads // self.group, self.heads // self.group, self.heads)
        q, k, v, upstream = (
            torch.randn(self.batch, count, self.length, self.width, dtype=self.dtype, device=device) for count in heads
        )
        lengths = torch.randint(self.length // 2, self.length + 1, (self.batch, 1, 1, 1), device=device)
        return q, k, v, torch.arange(self.length, device=device) < lengths if self.padded else None, upstream

    def rotating_operands(self) -> Operands:
        size = self.batch * self.heads * self.length * self.width * self.dtype.itemsize * (1 + 2 / self.group)
        return [self.operands("cuda") for _ in range(int(ROTATED_BYTES // size) + 1)]

    def run(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Any, upstream: Tensor) -> Sequence[Tensor]:
        if not self.backward:
            return [attend(q, k, v, mask)]
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attend(*leaves, mask)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    def ours(self) -> Attend:
        window = (self.window, 0) if self.window else None
        return partial(torch.ops.tile.attention, **self.sdpa_options(), window=window, softcap=self.softcap)

    def sdpa_options(self) -> dict[str, Any]:
        return {"dropout_p": self.dropout, "is_causal": self.causal, "enable_gqa": self.group > 1}

    def exact(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        scores = q @ k.mT / self.width**0.5
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        seen = torch.ones_like(scores[0, 0], dtype=torch.bool)
        if self.causal:
            seen = seen.tril().triu(-(self.window or self.length))
        return scores.where(seen if mask is None else seen & mask, -torch.inf).softmax(-1) @ v


def check(case: Case, operands: Sequence[Any], peer: Attend) -> None:
    """On the last head of k, our error against float64 may be twice the peer's, plus one unit in the last place."""
    if case.dropout:
        return check(replace(case, dropout=0.0), operands, partial(peer, dropout_p=0.0))

    def last(x: Tensor) -> Tensor:
        return x[-1:, -case.group :] if x.size(1) == case.heads else x[-1:, -1:]

    exact_operands = [x if x is None else last(x).double() if x.is_floating_point() else x[-1:] for x in operands]
    results = case.run(case.exact, *exact_operands), case.run(case.ours(), *operands), case.run(peer, *operands)
    for name, exact, *others in zip(("out", "dq", "dk", "dv"), *results, strict=False):
        ours, theirs = ((last(result) - exact).norm() / exact.norm() for result in others)
        if not ours <= 2 * theirs + torch.finfo(case.dtype).eps:
            sys.exit(f"wrong {name} for {case}: error {ours:.2e}, the peer's {theirs:.2e}")


def sdpa_peers(case: Case, names: Sequence[str]) -> dict[str, Attend]:
    def attend(backend: SDPBackend, *inputs: Any, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, **options)

    return {name: partial(attend, BACKENDS[name], **case.sdpa_options()) for name in names}


def flex_peers(case: Case) -> dict[str, Attend]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    window, cap = case.window or case.length, case.softcap
    blocks = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k <= window), None, None, case.length, case.length)
    score_mod = (lambda score, b, h, q, k: cap * torch.tanh(score / cap)) if cap else None
    compiled = torch.compile(flex_attention, dynamic=False)
    return {"flex": lambda q, k, v, _: compiled(q, k, v, score_mod, blocks)}


def device_times(case: Case, peers: dict[str, Attend]) -> tuple[float, float, str]:
    operands = case.rotating_operands()
    replays = {}
    for name, attend in peers.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                case.run(attend, *operands[0])
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
        else:
            replays[name] = Replay(partial(case.run, attend), operands)
    fastest = min(replays, key=lambda name: replays[name].microseconds(2))
    check(case, operands[0], peers[fastest])
    ours, peer = Replay(partial(case.run, case.ours()), operands), replays[fastest]
    count = ours.replays_in_a_round()
    ours_time, peer_time = alternate(lambda: ours.microseconds(count), lambda: peer.microseconds(count))
    return ours_time, peer_time, fastest


def wall_times(case: Case, device: str, calls: int) -> tuple[float, float, str]:
    operands = case.operands(device)
    check(case, operands, partial(F.scaled_dot_product_attention, is_causal=case.causal))
    functions = (torch.ops.tile.attention, F.scaled_dot_product_attention)
    runs = (partial(attend, *operands[:4], 0.0, case.causal) for attend in functions)
    ours_time, peer_time = alternate(*(partial(host_microseconds, run, calls) for run in runs))
    return ours_time, peer_time, "default"


def compare(title: str, cases: Sequence[Case], times: Callable[[Case], tuple[float, float, str]]) -> None:
    print(f"\n{title:<56}{'ours, us':>10}{'peer':>10}{'TFLOP/s':>9}{'speed':>8}")
    speeds = []
    for case in cases:
        ours, peer, name = times(case)
        speeds.append(peer / ours)
        rate = case.flops / ours / 1e6
        print(f"{case!s:<56}{ours:>10.1f}{peer:>10.1f}{rate:>9.2f}{speeds[-1]:>7.2f}x  {name}", flush=True)
    geomean = statistics.geometric_mean(speeds)
    print(f"{title}: {len(speeds)} cases, geomean {geomean:.3f}x, worst {min(speeds):.2f}x, best {max(speeds):.2f}x")


def first_call() -> None:
    """Must come before any other call, so that it includes loading the compiler."""
    case = Case(4, 16, 4096, 128, causal=True)
    operands = case.operands("cuda")
    torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCH_TILE_CACHE_DIR=cache):
        start = time.perf_counter()
        case.run(case.ours(), *operands)
        print(f"\nFirst call with an empty cache, {case}: {time.perf_counter() - start:.2f} s")


def drawn_cases(seed: int, count: int) -> list[Case]:
    draw = random.Random(seed)
    cases = []
    for _ in range(count):
        length, heads = round(2 ** draw.uniform(8, 13.5)), draw.choice([8, 12, 16, 32])
        batch = max(round(TOKENS * draw.uniform(0.25, 1) / length), 1)
        width = draw.choice([64, 64, 80, 96, 128, 128, 192, 256])
        causal, backward = draw.random() < 0.6, draw.random() < 0.4
        cases.append(Case(batch, heads, length, width, causal, draw.choice([1, 1, 4]), backward=backward))
    return cases


def main() -> None:
    def against_sdpa(case: Case) -> tuple[float, float, str]:
        return device_times(case, sdpa_peers(case, options.peers))

    def grid(backward: bool) -> list[Case]:
        return [
            Case(max(TOKENS // length, 1), MODEL_WIDTH // width, length, width, causal, backward=backward)
            for width, length, causal in itertools.product(options.widths, options.lengths, (False, True))
        ]

    windowed = Case(4, 16, 4096, 128, causal=True, window=1024)
    others = [
        Case(8, 12, 1024, 64, causal=True, dropout=0.1, backward=True),
        Case(32, 12, 512, 64, padded=True, backward=True),
        Case(1, 32, 2048, 64, causal=True, group=4),
        Case(4, 16, 2048, 64, dtype=torch.float32),
    ]
    on_cpu = [
        Case(1, heads, length, width, causal, backward=backward, dtype=torch.float32)
        for backward, (heads, length), width, causal in itertools.product(
            (False, True), [(48, 128), (24, 200), (4, 1024), (2, 4096)], (64, 128), (False, True)
        )
    ]
    sections: dict[str, Callable[[], None]] = {
        "compile": first_call,
        "forward": lambda: compare("Forward", grid(False), against_sdpa),
        "backward": lambda: compare("Forward and backward", grid(True), against_sdpa),
        "padding": lambda: compare("Boolean padding mask", [Case(32, 12, 512, 64, padded=True)], against_sdpa),
        "window": lambda: compare(
            "Window", [windowed, replace(windowed, softcap=50.0)], lambda case: device_times(case, flex_peers(case))
        ),
        "others": lambda: compare("Others", others, against_sdpa),
        "drawn": lambda: compare(f"Drawn with seed {options.seed}", drawn_cases(options.seed, 8), against_sdpa),
        "host": lambda: compare("Host time per call", [Case(1, 2, 64, 64)], lambda c: wall_times(c, "cuda", 300)),
        "cpu": lambda: compare(f"CPU, {torch.get_num_threads()} threads", on_cpu, lambda c: wall_times(c, "cpu", 3)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, help="by default, all that this machine can run")
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 128, 256], help="for forward and backward")
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024, 4096, 16384], help="likewise")
    parser.add_argument("--peers", nargs="+", choices=BACKENDS, default=list(BACKENDS), help="the backends to try")
    parser.add_argument("--seed", type=int, default=0, help="for the drawn cases")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    chosen = options.only or (sections if has_gpu else ["cpu"])
    if not has_gpu and set(chosen) - {"cpu"}:
        parser.error("only the cpu section runs without a GPU")
    print(f"{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    for name, section in sections.items():
        if name in chosen:
            section()


if __name__ == "__main__":
    main()
