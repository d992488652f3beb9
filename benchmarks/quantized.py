"""Times torch_tile.nn.QuantizedLinear beside cuBLAS on the 16-bit weight. Needs a GPU.

The method is in docs/performance.md.
"""

import argparse
import copy
import math
import sys
from functools import partial

import torch
import torch.nn.functional as F
from timing import FEWEST_CALLS, Replay, alternate, copies_to_rotate

from torch_tile.nn import QuantizedLinear

SIZE = 8192
ROWS = {"int4": [1, 16, 64, 256, 1024, 4096], "int8": [16], "mxfp4": [16], "nvfp4": [16], "nf4": [16]}


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. N = K = {SIZE}")
    print(f"{'':<16}{'ours, us':>10}{'cuBLAS':>10}{'speed':>8}")
    weights = [torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    for format, counts in ROWS.items():
        first = QuantizedLinear.from_float(weights[0], format=format)
        layers = [copy.deepcopy(first) for _ in range(copies_to_rotate(first.codes.nbytes))]
        for rows in counts:
            x = torch.randn(rows, SIZE, dtype=torch.bfloat16, device="cuda")
            exact = F.linear(x[-16:].double(), first.dequantized().double())
            if not (first(x)[-16:] - exact).norm() <= torch.finfo(x.dtype).eps * exact.norm():
                sys.exit(f"wrong result for {format} with {rows} rows")
            turns = math.ceil(FEWEST_CALLS / len(layers))
            ours = Replay(QuantizedLinear.__call__, [(layer, x) for layer in layers] * turns)
            peer = Replay(F.linear, [(x, weight) for weight in weights] * (FEWEST_CALLS // 2))
            count = peer.replays_in_a_round()
            ours_time, peer_time = alternate(*(partial(replay.microseconds, count) for replay in (ours, peer)))
            print(f"{f'{format}, M = {rows}':<16}{ours_time:>10.1f}{peer_time:>10.1f}{peer_time / ours_time:>7.2f}x")


if __name__ == "__main__":
    main()
