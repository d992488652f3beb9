"""Switches for the whole process."""

import logging

from torch_tile import _C

logger = logging.getLogger("torch_tile")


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
