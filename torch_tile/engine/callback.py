"""Programs import this name without using it."""

from typing import Any, NoReturn


def register_cuda_postproc_callback(*args: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("register_cuda_postproc_callback edits generated C source, and torch_tile generates none")
