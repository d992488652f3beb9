"""Seeded random programs of views, arithmetic, reductions, products, indexing and mutation.

Their values are small whole numbers, so every order of summation gives the same bits, and no comparison hangs on a
rounding. Only a result may go through a smooth function. `python tests/random_graphs.py FIRST END` checks a range of
seeds.
"""

import argparse
import contextlib
import io
import math
import random
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from backend_checks import check, taken_strides

import torch_tile

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 17, 32]
SIZES_OF_SEVERAL_TILES = [40, 64, 72, 130, 300, 1100]
DTYPES = [torch.float32, torch.float32, torch.float32, torch.float64, torch.int64, torch.int32, torch.bfloat16]
MOST_ELEMENTS = 20_000
LARGEST_VALUE = 200  # bfloat16 holds every whole number up to here


class Program:
    """Each line is tried in eager as it is written, and dropped if eager refuses it."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.trains = self.random.random() < 0.25
        self.dynamic = self.random.random() < 0.2
        self.sizes = self.random.sample(SIZES, 3)
        if seed % 3 == 2:
            self.sizes[0] = self.random.choice(SIZES_OF_SEVERAL_TILES)
        self.inputs = self.describe_inputs()
        self.lines = []
        self.rerun()
        length = self.random.randint(4, 14)
        while len(self.lines) < length:
            self.try_line()
        computed = list(self.values)[len(self.inputs) :] or list(self.values)
        returned = {computed[-1], *self.random.sample(computed, min(len(computed), 3))}
        results = ", ".join(self.smooth(name) for name in sorted(returned))
        header = f"def program({', '.join(list(self.values)[: len(self.inputs)])}):"
        self.source = "\n    ".join([header, *self.lines, f"return {results}"])

    def describe_inputs(self):
        return [self.describe_input() for _ in range(self.random.randint(1, 3))]

    def describe_input(self):
        shape = self.random.choices(self.sizes, k=self.random.choice([1, 2, 2, 3, 3]))
        while math.prod(shape) > MOST_ELEMENTS:
            shape = shape[1:]
        dtype = self.random.choice(DTYPES[:-1] if self.trains else DTYPES)
        order = self.random.sample(range(len(shape)), len(shape)) if self.chance(0.3) else range(len(shape))
        return shape, dtype, list(order), self.random.choice([0, 0, 0, 1, 3])

    def make_args(self, device="cpu"):
        generator, args = torch.Generator().manual_seed(self.seed), []
        for shape, dtype, order, offset in self.inputs:
            flat = torch.randint(-3, 4, (offset + math.prod(shape),), generator=generator).to(device, dtype)
            args.append(
                flat[offset:].view(shape).permute(order).requires_grad_(self.trains and dtype.is_floating_point)
            )
        return args

    def rerun(self):
        self.values = {f"x{i}": each for i, each in enumerate(self.make_args())}
        exec("\n".join(self.lines), {"torch": torch, "F": F}, self.values)

    def try_line(self):
        kinds = [self.view, self.view, self.unary, self.binary, self.binary, self.reduction, self.product]
        kind = self.random.choice([*kinds, self.rearrangement, self.indexing, *[self.mutation] * (not self.trains)])
        name = self.pick(lambda _: True)
        text = kind(name, self.values[name])
        line = text if kind == self.mutation else f"v{len(self.values)} = {text}"
        try:
            exec(line, {"torch": torch, "F": F}, self.values)
            is_good = all(
                0 < x.numel() <= MOST_ELEMENTS and x.double().abs().max() <= LARGEST_VALUE for x in self.values.values()
            )
        except (RuntimeError, IndexError, TypeError):
            is_good = False
        if is_good:
            self.lines.append(line)
        else:
            self.rerun()

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def pick(self, suits, otherwise=None):
        """More likely a recent value."""
        names = [name for name, value in self.values.items() if suits(value)]
        return self.random.choices(names, range(1, len(names) + 1))[0] if names else otherwise

    def dim(self, x):
        """A dimension and its size."""
        dim = self.random.randrange(max(x.dim(), 1))
        return dim, x.shape[dim] if x.dim() else 1

    def partner(self, name, x):
        """A value that broadcasts with x."""

        def fits(y):
            return y is not x and all(1 in (a, b) or a == b for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

        return self.pick(fits, name)

    def slice(self, x):
        dim, size = self.dim(x)
        start = self.random.randrange(size)
        return "[" + ":, " * dim + self.one_of(f"{start}", f"{start}:", f":{start + 1}", f"{start // 2}::2") + "]"

    def view(self, name, x):
        dim, size = self.dim(x)
        factor = self.one_of(*(n for n in range(1, size + 1) if size % n == 0))
        return name + self.one_of(
            self.slice(x),
            self.slice(x),
            f".permute({self.random.sample(range(x.dim()), x.dim())})",
            f".transpose({dim}, -1)",
            f".unflatten({dim}, ({factor}, -1))",
            f".flatten({dim})",
            f".reshape(-1, {factor})",
            f".unsqueeze({dim}).expand({[-1] * dim + [3] + [-1] * (x.dim() - dim)})",
            f".chunk(2, {dim})[-1]",
            f".unfold({dim}, {factor}, {self.one_of(1, 2, factor)})",
            ".diagonal()",
            ".contiguous()",
        )

    def unary(self, name, x):
        dtype = self.random.choice(DTYPES[:-1] if self.trains else DTYPES)
        return self.one_of(
            *(name + each for each in (" + 1", " * -2", " > 0", " % 3", ".abs()", ".relu()", ".clone()", ".sign()")),
            f"{name}.clamp(-2, 3)",
            f"{name}.to({dtype})",
            f"{name}.square()",
            f"{name} - {name}.shape[-1]",
            f"torch.ones_like({name})",
            f"{name} + torch.arange({name}.shape[-1], device={name}.device)",
        )

    def binary(self, name, x):
        other = self.partner(name, x)
        return self.one_of(
            *(f"{name} {operator} {other}" for operator in ("+", "+", "-", "*", "*", "<", "==")),
            f"torch.maximum({name}, {other})",
            f"torch.where({name} > 0, {other}, {name})",
            f"{name}.masked_fill({other} < 0, 2)",
        )

    def reduction(self, name, x):
        dim, _ = self.dim(x)
        dims = sorted({dim, self.dim(x)[0]})
        keep = f"keepdim={self.chance(0.6)}"
        return self.one_of(
            f"{name}.sum({dims}, {keep})",
            f"{name}.sum({dim}, {keep})",
            f"{name}.amax({dims}, {keep})",
            f"{name} - {name}.amin({dim}, keepdim=True)",
            f"{name} + {name}.sum({dims}, keepdim=True)",
            f"{name}.max({dim}, {keep})[{self.one_of(0, 1)}]",
            f"{name}.argmin({dim})",
            f"{name}.any({dim})",
            f"{name}.cumsum({dim})",
            f"{name}.sum()",
        )

    def product(self, name, x):
        suits = lambda y: y.dim() >= 2 and y.dtype == x.dtype and x.shape[-1:] in (y.shape[-1:], y.shape[-2:-1])  # noqa: E731
        other = self.pick(suits, name)
        return self.one_of(f"{name} @ {other}", f"{name} @ {other}.mT", f"F.linear({name}, {other}, {other}[:, 0])")

    def rearrangement(self, name, x):
        dim, size = self.dim(x)
        other = self.pick(lambda y: y.shape == x.shape)
        return self.one_of(
            f"torch.cat([{name}, {other}], {dim})",
            f"torch.cat([{name}{self.slice(x)}, {other}], {dim})",
            f"torch.stack([{other}, {name}], {dim})",
            f"F.pad({name}, ({self.one_of(-1, 0, 2)}, 1), value={self.one_of(0, 2)})",
            f"{name}.flip({dim})",
            f"{name}.roll({self.random.randrange(size)}, {dim})",
            f"{name}.repeat_interleave(2, {dim})",
            f"{name}.tril({self.one_of(-1, 0, 1)})",
            f"{name}.sort(dim={dim}, stable=True)[{self.one_of(0, 1)}]",
        )

    def places(self, name, size):
        """Distinct indices below `size`."""
        return f"torch.arange({size - 1}, -1, -{self.one_of(1, 2)}, device={name}.device)"

    def indexing(self, name, x):
        dim, size = self.dim(x)
        repeating = f"({self.pick(lambda y: y.dim() == 1, f'{name}.flatten()[:5]')}.long() % {size})"
        alike = f"({self.pick(lambda y: y.shape == x.shape)}.long() % {size})"
        return self.one_of(
            f"{name}[{':, ' * dim}{repeating}]",
            f"{name}.index_select({dim}, {self.places(name, size)})",
            f"{name}.gather({dim}, {alike})",
            f"{name}.scatter_add({dim}, {alike}, {name})",
            f"{name}.index_fill({dim}, {repeating}, 7)",
        )

    def mutation(self, name, x):
        # Eager's own result is undefined where a tensor overlaps itself, or what is being read.
        if x.numel() != len(
            set(torch.arange(x.untyped_storage().size()).as_strided(x.shape, x.stride()).flatten().tolist())
        ):
            return f"{name}.shape[{x.dim()}]"
        dim, size = self.dim(x)
        other, part, places = self.partner(name, x), self.slice(x), self.places(name, size)
        return self.one_of(
            f"{name}.mul_(2)",
            f"{name}.add_({other}.clone())",
            f"{name}.copy_({other} * 1)",
            f"{name}.copy_({name}.flip({dim}))",
            f"{name}{part} = 1",
            f"{name}{part} += 2",
            f"{name}{part} = -{other}{part}",
            f"{name}[{name} > 1] = 0",
            f"{name}.index_copy_({dim}, {places}, {name}.index_select({dim}, {places}).flip({dim}) + 1)",
        )

    def smooth(self, name):
        x = self.values[name]
        if x.dtype not in (torch.float32, torch.float64) or x.dim() == 0 or self.chance(0.6):
            return name
        dim, _ = self.dim(x)
        return self.one_of(
            f"{name}.softmax({dim})", f"({name} / 8).tanh()", f"{name}.logsumexp({dim})", f"{name}.mean({dim})"
        )

    def function(self):
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        return scope["program"]


class Layers(Program):
    """Products of a few weights, with what decoders put around them. Every value but the inputs x2 to x6 is rows."""

    def describe_inputs(self):
        rows, self.width = self.one_of(1, 1, 2, 4, 9, 40), self.one_of(16, 24, 32, 64)
        self.trains = False  # the gradients would not be whole numbers
        dtype = self.one_of(torch.bfloat16, torch.bfloat16, torch.float32)
        weights, order = [(self.width, self.width)] * 3, self.one_of([0, 1], [1, 0])
        shapes = [(rows, self.width)] * 2 + weights + [(self.width,), (2, rows, self.width)]
        orders = [order if 2 <= i < 5 and self.chance(0.9) else range(len(shape)) for i, shape in enumerate(shapes)]
        return [
            (shape, dtype, list(order), int(self.chance(0.05))) for shape, order in zip(shapes, orders, strict=True)
        ]

    def pick(self, suits, otherwise=None):
        names = [name for name in self.values if name[0] == "v" or name in ("x0", "x1")]
        return self.one_of(*names[-3:]) if self.chance(0.8) else self.one_of(*names)

    def linear(self, name):
        weight = self.one_of("x2", "x3", "x4")
        return self.one_of(f"({name} @ {weight})", f"F.linear({name}, {weight})", f"F.linear({name}, {weight}, x5)")

    def product(self, name, x):
        return self.one_of(
            self.linear(name),
            f"{self.linear(name)}.sign() * {self.linear(name)}",
            f"{self.linear(name)} + {self.partner(name, x)}",
            f"torch.cat([{self.linear(name)}[:, 8:], {name} @ x3[:, :8]], 1)",
        )

    view = product

    def unary(self, name, x):
        return self.one_of(f"{name}.sign()", f"{name}.clamp(-2, 2) * x5.sign()", f"{name}.relu() % 3")

    def reduction(self, name, x):
        return self.one_of(
            f"({name} - {name}.amax(1, keepdim=True)) % 3",
            f"({name} + {name}.float().sum(1, keepdim=True)).sign().to(x5.dtype)",
        )

    def rearrangement(self, name, x):
        run = self.one_of(2, 8, self.width)
        heads = f"{name}.unflatten(1, (-1, {run}))"
        return self.one_of(
            f"torch.cat([-{heads}[..., {run // 2}:], {heads}[..., :{run // 2}]], 2).flatten(1) + {name}",
            f"{heads}.flip(2).flatten(1) * x5.sign()",
            f"{name}.roll(1, {self.one_of(0, 1)})",
        )

    def indexing(self, name, x):
        return self.one_of(
            f"x6[{self.one_of(0, 1)}] + {name}",
            f"torch.bmm({name}[:, None], torch.stack([x2, x3])[x1[:, 0].long() % 2])[:, 0]",
        )

    def mutation(self, name, x):
        return self.one_of(
            f"x6.index_copy_(0, x5[:1].long() % 2, {name}[None])",
            f"x6[1] = {name}",
            f"{self.one_of('x0', 'x1')}.add_({name}.sign())",
            "x2.mul_(-1)",
        )


def tracing_is_right(program, device):
    torch._dynamo.reset()
    try:
        traced = torch.compile(program.function(), backend="aot_eager", fullgraph=True)(*program.make_args(device))
        expected = program.function()(*program.make_args(device))
        torch.testing.assert_close(traced, expected)
    except Exception:
        return False
    return taken_strides(traced) == taken_strides(expected)


def check_seed(seed, device="cpu", kind=Program):
    """False if it fails under aot_eager too, and so says nothing about the backend."""
    program = kind(seed)
    print(f"seed {seed}: dynamic={program.dynamic} trains={program.trains} {program.inputs}\n{program.source}")
    torch._dynamo.reset()
    with torch._dynamo.config.patch(assume_static_by_default=not program.dynamic):
        try:
            check(program.function(), lambda: program.make_args(device), any_unit_strides=True)
        except Exception:
            if tracing_is_right(program, device):
                raise
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--simulate", metavar="CHIP")
    parser.add_argument("--layers", dest="kind", action="store_const", const=Layers, default=Program)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.compiler.config.force_disable_caches = True
    failures, excused = [], []
    for seed in range(*options.seeds):
        simulation = torch_tile.simulate(options.simulate) if options.simulate else contextlib.nullcontext()
        try:
            with simulation, contextlib.redirect_stdout(io.StringIO()) as described:
                excused += [] if check_seed(seed, options.device, options.kind) else [seed]
        except Exception:
            failures.append(seed)
            print(described.getvalue(), traceback.format_exc(-1)[-900:], flush=True)
    print(f"{len(range(*options.seeds))} programs. Wrong under aot_eager too: {excused}. Failed: {failures or 'none'}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
