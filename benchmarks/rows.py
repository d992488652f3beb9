"""Times norms, softmax and cross-entropy beside eager, on tensors far larger than the L2 cache.

Results are checked against float64 first. Speed is the bytes that must be read and written, over the time. The method
is in docs/performance.md.
"""

import argparse
import math
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import Replay, alternate, host_microseconds

import torch_tile  # noqa: F401

Tensor = torch.Tensor
ELEMENTS = 2**27
LENGTHS = [1024, 4096, 8192, 16384, 32768, 50257, 65536, 131072]
CHECKED_ROWS = 4


def group_norm(operators: Any, x: Tensor, weight: Tensor, _: Tensor) -> Any:
    """Each row is a group of up to eight channels."""
    channels = math.gcd(x.shape[1], 8)
    return operators.group_norm(x.view(len(x), channels, -1), 1, weight[:channels], weight[:channels]).view_as(x)


# A function of the operators, rows, a weight and targets, and how often it must move the rows.
OPERATORS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "rms_norm": (lambda o, x, w, _: o.rms_norm(x, w.shape, w, 1e-5), 2),
    "layer_norm": (lambda o, x, w, _: o.layer_norm(x, w.shape, w, w), 2),
    "group_norm": (group_norm, 2),
    "softmax": (lambda o, x, *_: o.softmax(x, -1), 2),
    "cross_entropy": (lambda o, x, _, target: o.cross_entropy(x, target, reduction="none"), 1),
}
# A gradient reads the rows and, but for the loss, their result's gradient.
BACKWARD_TRIPS = {"rms_norm": 3, "layer_norm": 3, "group_norm": 3, "softmax": 3, "cross_entropy": 2}


def operands(rows: int, length: int, dtype: torch.dtype, device: str) -> tuple[Tensor, ...]:
    x, weight = (torch.randn(shape, dtype=dtype, device=device) for shape in [(rows, length), (length,)])
    return x, weight, torch.randint(length, (rows,), device=device)


def with_gradient(call: Callable[..., Tensor], grad: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(call(x, *rest), x, grad[-len(x) :].to(x.dtype))[0]


def check(ours: Callable[..., Tensor], eager: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor) -> None:
    """Our error against float64 may be twice eager's, plus one unit in the last place."""
    last = slice(-CHECKED_ROWS, None)
    exact = eager(x[last].double(), weight.double(), target[last])
    own, theirs = ((f(x, weight, target)[last] - exact).norm() / exact.norm() for f in (ours, eager))
    if not own <= 2 * theirs + torch.finfo(x.dtype).eps:
        sys.exit(f"wrong result for rows of {x.shape[1]}: error {own:.2e}, eager's {theirs:.2e}")


def rates(name: str, length: int, options: argparse.Namespace) -> list[float]:
    """In TB/s: ours, and perhaps eager's."""
    function, trips = OPERATORS[name]
    arguments = operands(ELEMENTS // length, length, getattr(torch, options.dtype), "cuda")
    calls: list[Any] = [partial(function, each) for each in (torch.ops.tile, F)]
    if options.backward:
        trips += BACKWARD_TRIPS[name]
        grad = torch.randn_like(calls[0](*arguments))
        calls = [partial(with_gradient, call, grad) for call in calls]
    check(*calls, *arguments)
    replays = [Replay(call, [arguments] * 2) for call in calls[: 2 if options.eager else 1]]
    times = alternate(*(partial(replay.microseconds, 5) for replay in replays))
    return [trips * arguments[0].nbytes / time / 1e6 for time in times]


def report_host_times(device: str) -> None:
    print("Host time per call, us: ours / eager")
    arguments = operands(4, 256, torch.float32, device)
    for name, (function, _) in OPERATORS.items():
        calls = [partial(function, each, *arguments) for each in (torch.ops.tile, F)]
        times = alternate(*(partial(host_microseconds, call, 300) for call in calls))
        print(f"{name:<14}", " / ".join(f"{time:.1f}" for time in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--seed", type=int, help="draws three more lengths, multiples of 8")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--backward", action="store_true", help="both passes, with the gradient of the rows")
    parser.add_argument("--eager", action="store_true", help="times it too")
    options = parser.parse_args()
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        return report_host_times("cpu")
    lengths = list(options.lengths)
    if options.seed is not None:
        draw = random.Random(options.seed)
        lengths += [8 * round(2 ** draw.uniform(7, 14)) for _ in range(3)]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {options.dtype}")
    print(f"{'TB/s':<14}", *(f"{length:>11}" for length in lengths))
    for name in options.only:
        figures = [" / ".join(f"{rate:.2f}" for rate in rates(name, length, options)) for length in lengths]
        print(f"{name:<14}", *(f"{each:>11}" for each in figures), flush=True)
    report_host_times("cuda")


if __name__ == "__main__":
    main()
