"""Keeps AOTAutograd's traces beside our kernels, so that a second process traces only with Dynamo."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.fx import GraphModule

from torch_tile import _C


@functools.cache
def _identity() -> str:
    """Of all that shapes a trace. AOTAutograd's own key does not name the compiler."""
    package = Path(__file__).parent
    digest = hashlib.sha256((package.parent / "libtile_ops.so").read_bytes())
    for source in sorted(package.glob("*.py")):
        digest.update(source.read_bytes())
    return _C.cache_key([digest.hexdigest()])


def _has_changing_float(module: GraphModule) -> bool:
    """The cache would keep its first value."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return any(isinstance(node.meta.get("example_value"), torch.SymFloat) for graph in graphs for node in graph.nodes)


@contextlib.contextmanager
def trace_cache(module: GraphModule, mode: str) -> Iterator[None]:
    folder = _C.cache_directory()
    settings = {
        "enable_autograd_cache": config.enable_autograd_cache
        and bool(folder)
        and _C.is_cache_enabled()
        and not _has_changing_float(module),
        "enable_remote_autograd_cache": False,
        "bundled_autograd_cache": True,
        # Only the backward graph's translation is done early. Its kernels wait for the first call.
        "force_non_lazy_backward_lowering": True,
    }
    tag = f"{torch.compiler.config.cache_key_tag} tile {mode} {_identity()}"
    with (
        config.patch(settings),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        mock.patch.object(AOTAutogradCache, "_get_tmp_dir", lambda: str(Path(folder, "traces"))),
    ):
        yield
