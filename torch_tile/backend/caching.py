"""Keeps AOTAutograd's traces beside our kernels, so that a second process traces only with Dynamo."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node

from torch_tile import _C

# Their meaning is all in the graph. Triton kernels, say, are numbers in a table of this process.
_SELF_CONTAINED = ("cond", "while_loop", "flex_attention", "tag_activation_checkpoint")


@functools.cache
def _identity() -> str:
    """Of the code that shapes a trace."""
    package = Path(__file__).parent
    digest = hashlib.sha256((package.parent / "libtile_ops.so").read_bytes())
    for source in sorted(package.glob("*.py")):
        digest.update(source.read_bytes())
    return _C.cache_key([digest.hexdigest(), torch.__version__, torch.version.git_version])


def _is_cacheable(node: Node) -> bool:
    # The cache would keep a changing float's first value.
    if isinstance(node.meta.get("example_value"), torch.SymFloat):
        return False
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() in _SELF_CONTAINED
    # Somebody else's fake kernel or gradient may have changed since.
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return str(node.target).startswith(("aten.", "prims.", "tile.", "_c10d_functional."))
    return True


def _can_cache(module: GraphModule) -> bool:
    modules = [each for each in module.modules() if isinstance(each, GraphModule)]
    has_callbacks = hasattr(module, "saved_tensors_hooks_pack_0") or any(
        "_checkpoint_context_fn" in each.meta for each in modules
    )
    return not has_callbacks and all(_is_cacheable(node) for each in modules for node in each.graph.nodes)


def _key(mode: str, module: GraphModule, inputs: Sequence[Any], aot_config: Any, _: Any) -> tuple[str, list[str]]:
    """AOTAutograd's own key does not name the compiler, and takes a second to hash Inductor and the machine."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            autograd_cache.check_cacheable(each)
    state = [
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.enabled,
        torch._C._get_sdp_priority_order(),
        torch.nn.attention._cur_sdpa_kernel_backends(),
        sorted(config.get_config_copy().items()),
        torch.compiler.config.cache_key_tag,
    ]
    details = _identity(), mode, repr(state), module, inputs, aot_config
    return autograd_cache.AOTAutogradCachePickler(module).get_hash(details), []


@contextlib.contextmanager
def trace_cache(module: GraphModule, mode: str) -> Iterator[None]:
    folder = _C.cache_directory()
    is_wanted = config.enable_autograd_cache and bool(folder) and _C.is_cache_enabled()
    settings = {
        "enable_autograd_cache": is_wanted and _can_cache(module),
        "enable_remote_autograd_cache": False,
        "bundled_autograd_cache": True,
        # Only the backward graph's translation is done early. Its kernels wait for the first call.
        "force_non_lazy_backward_lowering": True,
    }
    with (
        config.patch(settings),
        mock.patch.object(autograd_cache, "autograd_cache_key", functools.partial(_key, mode)),
        mock.patch.object(autograd_cache.AOTAutogradCache, "_get_tmp_dir", lambda: str(Path(folder, "traces"))),
    ):
        yield
