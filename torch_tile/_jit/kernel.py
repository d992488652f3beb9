"""A traced function, ready to be called."""

from __future__ import annotations

import logging
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch.compiler import is_compiling

from torch_tile import _C
from torch_tile._jit import hooks, registry
from torch_tile._jit.launcher import declarations, make_launcher, output_indices
from torch_tile._jit.options import Options, OutIdx
from torch_tile._jit.settings import logger
from torch_tile.language.program import Param, PrimFunc
from torch_tile.profiler import Profiler, TensorSupplyType

Stream = torch.Stream | int | None


class _Binary(NamedTuple):
    assembly: str
    image: bytes
    log: str


def _stream_with_handle(handle: int) -> torch.Stream:
    return torch.cuda.get_stream_from_external(handle) if handle else torch.cuda.default_stream()


class JITKernel:
    """Runs where its tensors are. Each variant that a call needs is compiled once, on first use."""

    def __init__(
        self, func: PrimFunc, out_idx: OutIdx = None, *, options: Options | None = None, **choices: Any
    ) -> None:
        """Takes the arguments of `compile`, or `options` in their place."""
        options = options or Options.of(out_idx, **choices)
        if not isinstance(func, PrimFunc):
            raise TypeError(f"a kernel is made from a T.prim_func, not from {func!r}")
        self.options = options.over(func.pass_configs, func.compile_flags)
        self.prim_func = func = func.with_wide_indices() if self.options.wide_indices else func
        self.params = list(func.params)
        self.out_idx = output_indices(func, options.out_idx)
        self.input_params = [param for index, param in enumerate(func.params) if index not in self.out_idx]
        # Set by the autotuner.
        self.config: dict[str, Any] | None = None
        self.latency: float | None = None
        self.ref_latency: float | None = None
        self._launcher = make_launcher(func, self.out_idx, self.options)
        self._call = self._launcher.caller()
        self._listings: dict[Any, list[_Binary]] = {}
        self.token = registry.register(self)
        if options.debug_root_path is not None:
            self._write_sources(Path(options.debug_root_path))

    def __call__(self, *args: Any, stream: Stream = None, skip_check: bool = False) -> Any:
        """Takes the parameters that are not outputs. Returns None, the one output, or a list of them."""
        if is_compiling():
            from torch_tile._jit.graph import call_kernel

            return call_kernel(self.token, *args, stream=stream)
        return self.launch(args, stream, skip_check)

    def launch(self, args: tuple[Any, ...], stream: Stream = None, skip_check: bool = False) -> Any:
        """A call that is never recorded in a graph."""
        if isinstance(stream, int):
            stream = _stream_with_handle(stream)
        if hooks.installed:
            return hooks.run_inside(hooks.installed[:], self, args, partial(self._call, args, stream, skip_check))
        return self._call(args, stream, skip_check)

    def __deepcopy__(self, memo: dict[int, Any]) -> JITKernel:
        """Like a function, it is shared by the copies of a module that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<JITKernel {self.name}({', '.join(param.name for param in self.input_params)})>"

    @property
    def name(self) -> str:
        return self.prim_func.name

    @cached_property
    def written_inputs(self) -> list[int]:
        """The positions of the arguments that a call changes."""
        return [
            position
            for position, param in enumerate(self.input_params)
            if param.buffer is not None and self._launcher.writes(self.params.index(param))
        ]

    @cached_property
    def fingerprint(self) -> str:
        """Stands for all that decides what a call does, and is the same in every process."""
        params = [(param.name, param.dtype, param.is_pointer, param.may_overlap) for param in self.params]
        choices = (self.name, params, self.out_idx, self.options.kind, self.options.fast_math)
        return _C.cache_key([self.prim_func.script(), declarations(self.prim_func), repr(choices)])

    def default_device(self) -> torch.device:
        """Where it runs unless its tensors are elsewhere."""
        return self._launcher.default_device()

    def layouts(
        self, params: Sequence[Param], inputs: Sequence[Any], sizes: dict[str, int]
    ) -> list[tuple[list[int], list[int]]]:
        """The sizes and strides of tensor parameters, from some of the inputs and from dynamic sizes by name."""
        return self._launcher.layouts([self.params.index(param) for param in params], tuple(inputs), sizes)

    def prepare(self, device: torch.device | None = None) -> None:
        """Compiles now for fresh tensors of round sizes. Other threads run meanwhile."""
        device, start = device or self.default_device(), time.monotonic()
        self._launcher.compile(device)
        level = logging.WARNING if self.options.verbose else logging.INFO
        logger.log(level, "%s is ready for %s after %.3f s", self.name, device, time.monotonic() - start)

    def prepare_if_target_is_known(self) -> None:
        """With no GPU, a kernel may yet be meant for the simulator, and might not compile for the CPU."""
        if self.options.kind == "cpu" or self._has_gpu():
            self.prepare()

    def _has_gpu(self) -> bool:
        return _C.current_simulation() is not None or self.default_device().type == "cuda"

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, tensor_supply_type)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return self.get_profiler().run_once(func)

    def get_tuner_result(self) -> dict[str, Any]:
        if self.config is None:
            raise ValueError(f"{self.name} was not made by the autotuner")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def _binaries(self) -> list[_Binary]:
        simulated = _C.current_simulation()
        place = self.default_device() if simulated is None else simulated.chip
        if place not in self._listings:
            compiled = self._launcher.binaries(None if self._has_gpu() else self.options.chip)
            self._listings[place] = [_Binary(*binary) for binary in compiled]
        return self._listings[place]

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """PTX for an NVIDIA GPU, and assembly for other targets."""
        return "\n".join(binary.assembly for binary in self._binaries())

    def get_host_source(self) -> str:
        """The tile IR, which says what is launched and on which grids. No host code is generated."""
        return self.prim_func.script()

    kernel_source = property(get_kernel_source)
    host_source = property(get_host_source)

    def show_source(self, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise ValueError(f"which is {which!r}, not kernel, host or both")
        if which != "host":
            print(self.get_kernel_source())
        if which != "kernel":
            print(self.get_host_source())

    def export_sources(self, kernel_path: str | Path | None = None, host_path: str | Path | None = None) -> None:
        if kernel_path is None and host_path is None:
            raise ValueError("export_sources needs a kernel_path or a host_path")
        for path, source in ((kernel_path, self.get_kernel_source), (host_path, self.get_host_source)):
            if path is not None:
                _write(path, source())

    def _write_sources(self, folder: Path) -> None:
        stem = f"{self.name}-{self.fingerprint[:8]}"
        self.export_sources(folder / f"{stem}.s", folder / f"{stem}.tile")

    def _nvidia_binaries(self) -> list[_Binary]:
        binaries = self._binaries()
        if not all(".target sm_" in binary.assembly for binary in binaries):
            raise RuntimeError(f'{self.name} is not compiled for an NVIDIA GPU here. Give it target="cuda".')
        return binaries

    def get_ptx(self) -> str:
        return "\n".join(binary.assembly for binary in self._nvidia_binaries())

    def get_sass(self) -> str:
        if shutil.which("nvdisasm") is None:
            raise RuntimeError("SASS comes from nvdisasm, of the CUDA toolkit, which is not on PATH")
        return "\n".join(_disassemble(binary.image) for binary in self._nvidia_binaries())

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def show_sass(self) -> None:
        print(self.get_sass())

    def export_ptx(self, path: str | Path) -> None:
        _write(path, self.get_ptx())

    def export_sass(self, path: str | Path) -> None:
        _write(path, self.get_sass())

    def export_library(self, kernel_file: str | Path) -> NoReturn:
        raise NotImplementedError("export_library writes a TVM module, which is out of scope. Use export_ptx.")

    def _most(self, pattern: str) -> int:
        return max((int(count) for binary in self._binaries() for count in re.findall(pattern, binary.log)), default=-1)

    def _registers(self, nvidia_pattern: str, amd_pattern: str, nvidia_unit: int = 1) -> int:
        count = max(self._most(nvidia_pattern) // nvidia_unit, self._most(amd_pattern))
        if count < 0:
            raise RuntimeError(f'{self.name} is not compiled for a GPU here. Give it target="cuda" or target="hip".')
        return count

    @property
    def n_regs(self) -> int:
        """Registers per thread, in the kernel that has most."""
        return self._registers(r"[Uu]sed (\d+) registers", r"vgpr_count: (\d+)")

    @property
    def n_spills(self) -> int:
        """Registers spilled, in the kernel that spills most."""
        return self._registers(r"(\d+) bytes spill stores", r"vgpr_spill_count: (\d+)", nvidia_unit=4)


def _write(path: str | Path, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(["nvdisasm", file.name], check=True, capture_output=True, text=True).stdout
