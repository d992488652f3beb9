"""The options of `jit` and `compile`, checked and in one spelling."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_tile._jit.settings import default_target, is_on
from torch_tile.transform import PassConfigKey

OutIdx = int | Sequence[int] | None
Target = str | Mapping[str, Any] | None
PassConfigs = Mapping[Any, Any] | None
Flags = str | Sequence[str] | None

_KINDS = {"auto": None, "cuda": "cuda", "hip": "hip", "c": "cpu", "llvm": "cpu", "cpu": "cpu"}
_BACKENDS = ("auto", "tvm_ffi", "cython", "nvrtc", "torch", "cutedsl")
_TYPICAL_CHIPS = {"cuda": "sm_90a", "hip": "gfx942"}


def _kind_and_chip(target: Target) -> tuple[str | None, str | None]:
    if isinstance(target, Mapping):
        target = f"{target.get('kind')} {target.get('arch', target.get('mcpu', ''))}"
    name, _, details = str(target or "auto").partition(" ")
    if name not in _KINDS:
        raise ValueError(f"target is {name!r}, not one of {', '.join(_KINDS)}")
    chip = re.search(r"sm_\w+|gfx\w+", details)
    if chip is None:
        return _KINDS[name], _TYPICAL_CHIPS.get(name)
    return _KINDS[name], "sm_90a" if chip[0] == "sm_90" else chip[0]


def _pass_configs(configs: PassConfigs) -> dict[PassConfigKey, Any]:
    try:
        return {PassConfigKey(key): value for key, value in (configs or {}).items()}
    except ValueError as error:
        raise ValueError(f"pass_configs: {error}") from None


def _flags(flags: Flags) -> tuple[str, ...]:
    return tuple((flags if isinstance(flags, str) else " ".join(flags or ())).split())


@dataclass(frozen=True)
class Options:
    out_idx: tuple[int, ...] | None = None
    kind: str | None = None  # "cuda", "hip" or "cpu"; with None, wherever the tensors are
    chip: str | None = None  # whose code to show when there is no GPU
    pass_configs: dict[PassConfigKey, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    verbose: bool = False
    debug_root_path: str | None = None

    @staticmethod
    def of(
        out_idx: OutIdx = None,
        execution_backend: str | None = None,
        target: Target = None,
        verbose: bool | None = None,
        pass_configs: PassConfigs = None,
        compile_flags: Flags = None,
        debug_root_path: str | None = None,
        target_host: Target = None,
    ) -> Options:
        if execution_backend is not None and execution_backend not in _BACKENDS:
            raise ValueError(f"execution_backend is {execution_backend!r}, not one of {', '.join(_BACKENDS)}")
        outputs = None if out_idx is None else (out_idx,) if isinstance(out_idx, int) else tuple(out_idx)
        kind, chip = _kind_and_chip(default_target() if target is None else target)
        logs = is_on("TILELANG_VERBOSE") if verbose is None else verbose
        return Options(outputs, kind, chip, _pass_configs(pass_configs), _flags(compile_flags), logs, debug_root_path)

    def over(self, pass_configs: PassConfigs, flags: Flags) -> Options:
        """With what a function's own body asks for beneath them."""
        return replace(
            self, pass_configs=_pass_configs(pass_configs) | self.pass_configs, flags=_flags(flags) + self.flags
        )

    def under(self, pass_configs: PassConfigs) -> Options:
        return replace(self, pass_configs=self.pass_configs | _pass_configs(pass_configs))

    @property
    def wide_indices(self) -> bool:
        bits = self.pass_configs.get(PassConfigKey.TL_CONFIG_INDEX_BITWIDTH)
        if bits not in (None, 32, 64):
            raise ValueError(f"pass_configs: TL_CONFIG_INDEX_BITWIDTH is {bits!r}, not 32 or 64")
        return bool(bits == 64)

    @property
    def fast_math(self) -> bool:
        flags = self.flags + _flags(self.pass_configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS))
        asked = self.pass_configs.get(PassConfigKey.TL_ENABLE_FAST_MATH, False)
        return bool(asked) or not {"--use_fast_math", "-use_fast_math"}.isdisjoint(flags)
