"""Switches for the whole process."""

import json
import logging
import os
from typing import Any

from torch_tile import _C

logger = logging.getLogger("torch_tile")

# With their defaults. The first two are read by the C++ library.
VARIABLES = {
    "TILELANG_CACHE_DIR": "",
    "TILELANG_DISABLE_CACHE": "0",
    "TILELANG_AUTO_TUNING_DISABLE_CACHE": "0",
    "TILELANG_AUTO_TUNING_CPU_COUNTS": "-1",
    "TILELANG_AUTO_TUNING_MAX_CPU_COUNT": "-1",
    "TILELANG_DEFAULT_TARGET": "auto",
    "TILELANG_VERBOSE": "0",
}


def variable(name: str) -> str:
    return os.environ.get(name) or VARIABLES[name]


def is_on(name: str) -> bool:
    return variable(name).lower() in ("1", "true", "yes", "on")


def _parsed(name: str, kind: type) -> Any:
    try:
        value = json.loads(variable(name))
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"{name} is {variable(name)!r}, which is no {kind.__name__} in JSON")
    return value


def default_target() -> Any:
    name = "TILELANG_DEFAULT_TARGET"
    return _parsed(name, dict) if variable(name).startswith("{") else variable(name)


def tuning_threads() -> int:
    limits = [_parsed(f"TILELANG_AUTO_TUNING_{name}", int) for name in ("CPU_COUNTS", "MAX_CPU_COUNT")]
    return min(count for count in (len(os.sched_getaffinity(0)), *limits) if count > 0)


def set_log_level(level: int | str) -> None:
    """At "INFO", every compile and every candidate of the autotuner is logged."""
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def enable_cache() -> None:
    _C.enable_cache(True)


def disable_cache() -> None:
    """Kernels and tuning results are no longer read from disk or written to it."""
    _C.enable_cache(False)


def is_cache_enabled() -> bool:
    return _C.is_cache_enabled()
