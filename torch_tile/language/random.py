"""Random numbers: Philox 4x32 with ten rounds, keyed by the seed and counting by sequence and offset."""

import math
from typing import Any

from torch_tile.language import scalars
from torch_tile.language.buffers import new_variable
from torch_tile.language.dtypes import UINT32, UINT64, DType
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.kernels import get_block_binding, get_thread_binding, get_thread_extent
from torch_tile.language.trace import current_kernel, emit, snapshot
from torch_tile.language.values import Value, convert, select

_PHILOX = "curandStatePhilox4_32_10_t"
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts each thread's stream `off` numbers into sequence `seq`, which by default is the thread's own."""
    if generator != _PHILOX:
        unsupported(f"the generator {generator} is not supported. Use {_PHILOX}")
    if seq is None:
        seq = convert(get_block_binding(), UINT64) * get_thread_extent() + get_thread_binding()
    parts = {"seed": seed, "sequence": seq, "position": off}
    current_kernel().generator = [new_variable(name, UINT64, value) for name, value in parts.items()]


def _halves(wide: Value) -> list[Value]:
    # Naming each step keeps the expression of ten rounds small.
    named = Value(emit().let(here(), "philox", wide))
    return [convert(named, UINT32), convert(named >> 32, UINT32)]


def rng_rand() -> Value:
    """The stream's next uint32."""
    if current_kernel().generator is None:
        fail("call T.rng_init first, in the same kernel")
    seed, sequence, position = current_kernel().generator
    here_in_stream = snapshot(position)
    position[0] = here_in_stream + 1
    key, words = _halves(seed), [*_halves(here_in_stream >> 2), *_halves(sequence)]
    for _ in range(10):
        first, second = (_halves(convert(word, UINT64) * by) for word, by in zip(words[::2], _MULTIPLIERS, strict=True))
        words = [second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]]
        key = [half + convert(step, UINT32) for half, step in zip(key, _KEY_STEPS, strict=True)]
    is_odd, is_late = (here_in_stream & 1) != 0, (here_in_stream & 2) != 0
    return select(is_late, select(is_odd, words[3], words[2]), select(is_odd, words[1], words[0]))


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """Uniform in (0, 1], or standard normal."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        fail(f"bit is 32 or 64 and dist is uniform or normal, not {bit} and {dist!r}")
    if dist == "normal":
        return scalars.sqrt(-2 * scalars.log(rng_rand_float(bit))) * scalars.cos(rng_rand_float(bit) * math.tau)
    count = rng_rand() if bit == 32 else convert(rng_rand(), UINT64) << 32 | rng_rand()
    return (convert(count, DType(f"float{bit}")) + 0.5) * 2.0**-bit
