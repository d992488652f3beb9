"""Reads an AMD code object's main loop from its machine code, knowing nothing of the compiler that made it."""

import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import networkx
import numpy as np

WAVE = 64
ISSUE_CYCLES = 4
QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_|v_mul_(lo|hi)_[iu]32|v_mad_[iu]64")
Lanes = Any  # a register in every thread of a block, as an array of int64


class Instruction(NamedTuple):
    name: str
    operands: list[str]
    modifiers: dict[str, str]
    text: str


def llvm_tool(name: str) -> str:
    found = shutil.which(f"{name}-22") or shutil.which(name, path=Path(__file__).parents[1] / ".llvm/bin")
    if found is None:
        raise FileNotFoundError(f"{name} of LLVM 22 was not found. Run scripts/install")
    return found


def parse(line: str) -> Instruction:
    name, *words = re.sub(r"\(.*?\)", "", line).replace(", ", " ").split()
    modifiers = dict(word.split(":", 1) for word in words if re.match(r"\w\w+:", word))
    return Instruction(
        re.sub(r"_e(32|64)$", "", name), [word for word in words if not re.match(r"\w\w+:", word)], modifiers, line
    )


def disassemble(image: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(image)
        file.flush()
        command = [llvm_tool("llvm-objdump"), "-d", "--symbolize-operands", "--no-leading-addr", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def control_flow(image: bytes) -> Any:
    """A graph whose nodes count from 0, the entry, and each have their `code`."""
    blocks: list[list[Instruction]] = [[]]
    labels = {}
    for line in disassemble(image).splitlines():
        if label := re.match(r"<(L\d+)>:", line):
            labels[label[1]] = len(blocks)
            blocks.append([])
        elif line.startswith("\t") and "//" in line:
            blocks[-1].append(parse(line.split("//")[0].strip()))
            if re.match(r"s_(c?branch|endpgm)", blocks[-1][-1].name):
                blocks.append([])
    graph = networkx.DiGraph()
    graph.add_nodes_from((index, {"code": code}) for index, code in enumerate(blocks))
    for index, code in enumerate(blocks[:-1]):
        last = code[-1].name if code else ""
        if "branch" in last:
            graph.add_edge(index, labels[code[-1].operands[0]])
        if last not in ("s_branch", "s_endpgm"):
            graph.add_edge(index, index + 1)
    return graph


def main_loop(graph: Any) -> tuple[list[Instruction], list[Instruction]]:
    """A way into the innermost loop around the most MFMAs, and a usual round of it.

    That round makes every access and product that a round can, and otherwise goes the shortest way: past the
    zeroing of a first step and the masking of an edge.
    """

    def code(blocks: list[int]) -> list[Instruction]:
        return [instruction for block in blocks for instruction in graph.nodes[block]["code"]]

    def count(blocks: list[int], prefixes: tuple[str, ...]) -> int:
        return sum(instruction.name.startswith(prefixes) for instruction in code(blocks))

    busiest = max(graph, key=lambda block: count([block], ("v_mfma",)))
    dominators = networkx.immediate_dominators(graph, 0)
    tree = networkx.DiGraph((above, block) for block, above in dominators.items() if above != block)
    head = busiest
    while not (rounds := list(rounds_from(graph.subgraph({head, *networkx.descendants(tree, head)}), head, busiest))):
        head = dominators[head]
    usual = max(rounds, key=lambda blocks: (count(blocks, ("v_mfma", "ds_", "buffer_", "global_")), -len(code(blocks))))
    return code(networkx.shortest_path(graph, 0, head)[:-1]), code(usual)


def rounds_from(graph: Any, head: int, through: int) -> Iterator[list[int]]:
    for last in graph.predecessors(head):
        paths = [[head]] if last == head else networkx.all_simple_paths(graph, head, last)
        yield from (path for path in paths if through in path)


@functools.cache
def mfma_cycles(text: str, chip: str) -> int:
    """As LLVM's model of the chip has them."""
    command = [llvm_tool("llvm-mca"), "-mtriple=amdgcn", f"-mcpu={chip}", "-iterations=1"]
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return ISSUE_CYCLES * round(float(re.findall(r"Block RThroughput: (\S+)", report)[0]))


def mfma_share(loop: list[Instruction], chip: str) -> float:
    """Of the cycles that one wave takes to issue the loop if nothing overlaps, not even with an MFMA."""
    examples = {instruction.name: instruction.text for instruction in loop}
    products = others = 0
    for name, operands, *_ in loop:
        if name.startswith("v_mfma"):
            products += mfma_cycles(examples[name], chip)
        elif name == "s_nop":
            others += ISSUE_CYCLES * (int(operands[0]) + 1)
        else:
            others += ISSUE_CYCLES * (4 if QUARTER_RATE.match(name) else 1)
    return products / (products + others)


def bit_function(table: int, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    rows = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1]
    return functools.reduce(np.bitwise_or, rows, a & 0)


ARITHMETIC: dict[str, Callable[..., Lanes]] = {
    r"movk?_[bi]32|accvgpr_(read|write|mov)_b32": lambda a: a,
    r"add_[iu]32": lambda a, b: a + b,
    r"sub_[iu]32": lambda a, b: a - b,
    r"subrev_u32": lambda a, b: b - a,
    r"mul_(i32|lo_u32|u32_u24)": lambda a, b: a * b,
    r"and_b32": lambda a, b: a & b,
    r"andn2_b32": lambda a, b: a & ~b,
    r"or_b32": lambda a, b: a | b,
    r"xor_b32": lambda a, b: a ^ b,
    r"not_b32": lambda a: ~a,
    r"lshl_b32": lambda a, b: a << b,
    r"lshr_b32": lambda a, b: a >> b,
    r"lshlrev_b32": lambda a, b: b << a,
    r"lshrrev_b32": lambda a, b: b >> a,
    r"bfe_u32": lambda a, b, c: a >> b & (1 << c) - 1,
    r"bfe_i32": lambda a, b, c: a << 64 - b - c >> 64 - c,
    r"add3_u32": lambda a, b, c: a + b + c,
    r"or3_b32": lambda a, b, c: a | b | c,
    r"xad_u32": lambda a, b, c: (a ^ b) + c,
    r"mad_u32_u24": lambda a, b, c: a * b + c,
    r"and_or_b32": lambda a, b, c: a & b | c,
    r"lshl_or_b32": lambda a, b, c: a << b | c,
    r"lshl_add_u32": lambda a, b, c: (a << b) + c,
    r"add_lshl_u32": lambda a, b, c: a + b << c,
}


class Registers:
    """Follows integer arithmetic on constants and the thread's index. Any other result is unknown."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.known: dict[str, Lanes] = {"v0": np.arange(threads)}

    def read(self, operand: str) -> Lanes:
        if re.fullmatch(r"-?\d+|0x[\da-f]+", operand):
            return np.full(self.threads, int(operand, 0) & 0xFFFFFFFF)
        return self.known.get(operand)

    def run(self, instruction: Instruction) -> None:
        name, operands, modifiers, _ = instruction
        if not operands or re.match(r"s_cmp|ds_write|\w+_store", name):
            return
        function = next((f for pattern, f in ARITHMETIC.items() if re.fullmatch(pattern, name[2:])), None)
        if name == "v_bitop3_b32":
            function = functools.partial(bit_function, int(modifiers["bitop3"], 0))
        inputs = [self.read(operand) for operand in operands[1:]]
        self.known.pop(operands[0], None)
        if several := re.fullmatch(r"(\w)\[(\d+):(\d+)\]", operands[0]):
            for number in range(int(several[2]), int(several[3]) + 1):
                self.known.pop(f"{several[1]}{number}", None)
        elif function and not name.startswith("s_bfe") and all(value is not None for value in inputs):
            self.known[operands[0]] = function(*inputs) & 0xFFFFFFFF


def served_together(size: int, writes: bool, wide_banks: bool) -> list[list[int]]:
    """The lanes of each pass, for accesses of `size` bytes."""
    if size == 16 and not writes:
        halves = [[0, 12, 20, 24], [4, 8, 16, 28]] if wide_banks else [[0, 20], [4, 16], [8, 28], [12, 24]]
        return [[half + first + i for first in group for i in range(4)] for half in (0, 32) for group in halves]
    lanes = (256 if wide_banks else 128) // max(size, 4)
    return [list(range(first, first + lanes)) for first in range(0, WAVE, lanes)]


def extra_passes(instruction: Instruction, registers: Registers, chip: str) -> int:
    """That bank conflicts cost an LDS access, over all of a block's waves."""
    form = re.fullmatch(r"ds_(read|write)(2?)(st64)?_[biu](\d+)(_d16(_hi)?)?", instruction.name)
    if form is None:
        return 0
    writes, size = form[1] == "write", int(form[4]) // 8
    addresses = registers.read(instruction.operands[0 if writes else 1])
    if addresses is None:
        raise ValueError(f"cannot work out the addresses of {instruction.text}")
    unit = size * (WAVE if form[3] else 1) if form[2] else 1
    offsets = [int(instruction.modifiers.get(key, "0")) for key in (["offset0", "offset1"] if form[2] else ["offset"])]
    # How gfx950 serves a pair of reads is not documented, so it has to pass either way.
    widths = [False] if chip != "gfx950" or writes else [False, True] if form[2] else [True]
    extra = 0
    for wide_banks in widths:
        for offset in offsets:
            for wave in (addresses + offset * unit).reshape(-1, WAVE):
                for lanes in served_together(size, writes, wide_banks):
                    words = np.unique(wave[lanes, None] // 4 + np.arange(max(size // 4, 1)))
                    extra += int(np.bincount(words % (64 if wide_banks else 32)).max()) - 1
    return extra


@dataclass
class LoopFigures:
    mfma_share: float
    bank_conflicts: int  # extra passes in one round of a block
    load_bytes: set[int]  # of the global loads, for each lane
    waves_per_simd: int
    registers: int
    lds_bytes: int
    scratch_bytes: int


def resources(log: str) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"(\w+): (\d+)", log)}


def measure(image: bytes, log: str, chip: str) -> LoopFigures:
    metadata = resources(log)
    threads, lds = metadata["max_flat_workgroup_size"], metadata["group_segment_fixed_size"]
    way_in, loop = main_loop(control_flow(image))
    registers = Registers(threads)
    for instruction in way_in:
        registers.run(instruction)
    conflicts = 0
    for instruction in loop:
        conflicts += extra_passes(instruction, registers, chip)
        registers.run(instruction)
    sizes = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, "short": 2, "dword": 4}
    loads = [re.match(r"(?:buffer|global|flat)_load_([a-wyz]+)(?:x(\d))?", instruction.name) for instruction in loop]
    by_registers = min(512 // (-(-metadata["vgpr_count"] // 8) * 8), 8)
    blocks = min(by_registers * 4 * WAVE // threads, (160 if chip == "gfx950" else 64) * 1024 // max(lds, 1))
    return LoopFigures(
        mfma_share(loop, chip),
        conflicts,
        {sizes[load[1]] * int(load[2] or 1) for load in loads if load},
        blocks * threads // (4 * WAVE),
        metadata["vgpr_count"],
        lds,
        metadata["private_segment_fixed_size"],
    )
