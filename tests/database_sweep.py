"""Runs PyTorch's operator and module databases through the backend, against eager.

Importing the databases freezes flags of `torch.backends`, so this is a program of its own. With no options it tries
two samples of every operator.
"""

import argparse
import contextlib
import copy
import logging
import random
import sys
import types
import unittest
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_tile

# The databases import this package, and only for a base class.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.testing._internal.common_modules import module_db  # noqa: E402
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo  # noqa: E402

VIEW_NAMES = """
    T mT as_strided atleast_1d atleast_2d atleast_3d broadcast_to chunk diagonal dsplit expand expand_as flatten hsplit
    movedim narrow permute ravel reshape reshape_as select split split_with_sizes squeeze t tensor_split transpose
    unbind unflatten unfold unsqueeze view view_as vsplit
"""
# Their values are undefined, or depend on the order of equal elements or of writes.
UNCOMPARABLE = ("empty", "new_empty", "resize", "topk", "scatter", "index_put", "index_copy", "put")


def is_core(op):
    """Pointwise operators, reductions and views."""
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo) or op.name in VIEW_NAMES.split()


def tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def observe(fn, args, kwargs, run, parameters=()):
    """The results and the gradients, and whatever else `run` gives."""
    args, kwargs = copy.deepcopy((args, kwargs))
    torch.manual_seed(0)
    result, extra = run(fn, *args, **kwargs)
    outputs = [each for each in tensors(result) if each.requires_grad and not each.is_complex()]
    inputs = [each for each in [*tensors((args, kwargs)), *parameters] if each.requires_grad]
    weights = [torch.arange(each.numel(), device=each.device).view(each.shape).cos().to(each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs and inputs else ()
    gradients = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, gradients, strict=False)]
    return (result, gradients), extra


def eagerly(fn, *args, **kwargs):
    return fn(*args, **kwargs), None


def traced_only(fn, *args, **kwargs):
    torch._dynamo.reset()
    return torch.compile(fn, backend="aot_eager")(*args, **kwargs), None


def compiled(fn, *args, **kwargs):
    torch._dynamo.reset()
    report = torch_tile.explain(fn, *args, **kwargs)
    return report.result, report


def assert_close(ours, eager, dtype):
    scale = max([each.nan_to_num(0, 0, 0).abs().max().item() for each in tensors(eager) if is_dense_real(each)] + [1])
    tolerance = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 3e-5}.get(dtype, 1e-6)
    limits = {"rtol": tolerance, "atol": tolerance * min(scale, 100)} if dtype.is_floating_point else {}
    torch.testing.assert_close(ours, eager, equal_nan=True, **limits)


def is_real(tensor):
    return tensor.numel() > 0 and not tensor.is_complex()


def is_dense_real(tensor):
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0


def check(name, fn, args, kwargs, dtype, failures, parameters=()):
    """The backend's report, or None if the sample says nothing about the backend."""
    try:
        expected, _ = observe(fn, args, kwargs, eagerly, parameters)
    except Exception:
        return None
    try:
        ours, report = observe(fn, args, kwargs, compiled, parameters)
        if "aten.randint.low" in report.fallbacks or name.startswith(UNCOMPARABLE):
            ours, expected = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (ours, expected))
            torch.testing.assert_close(ours, expected)
        else:
            assert_close(ours, expected, dtype)
    except Exception as error:
        # What tracing alone gets wrong is not ours.
        try:
            assert_close(observe(fn, args, kwargs, traced_only, parameters)[0], expected, dtype)
        except Exception:
            return None
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
        failures.append(name)
        print(f"FAILED {name} {shown}: {type(error).__name__}: {str(error)[:400]}", flush=True)
        return None
    return report


def sweep_operator(op, options, dtype, chooser, failures):
    """Whether it was lowered: None if no sample ran."""
    name = f"{op.name}.{op.variant_test_name}".rstrip(".")
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(options.device)
    wants_gradients = options.backward and differentiable and dtype.is_floating_point
    torch.manual_seed(options.seed)
    samples = list(op.sample_inputs(options.device, dtype, requires_grad=wants_gradients))
    lowered = None
    for sample in chooser.sample(samples, min(options.samples, len(samples))):
        args = (sample.input, *sample.args)
        report = check(name, lambda *a, **k: op.op(*a, **k), args, sample.kwargs, dtype, failures)
        if report is not None and report.graphs and all(is_real(x) for x in tensors((args, report.result))):
            lowered = lowered is not False and not report.fallbacks.keys() - {"aten.randint.low"}
    return lowered


def sweep_module(info, options, dtype, chooser, failures):
    torch.manual_seed(options.seed)
    samples = info.module_inputs_func(info, options.device, dtype, options.backward, training=options.backward)
    for sample in chooser.sample(samples, min(options.samples, len(samples))):
        if sample.forward_input is None or info.is_lazy:
            continue
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module.to(options.device, dtype).train(options.backward)
        given = sample.forward_input
        fn = lambda *a, module=module, **k: module(*a, **k)  # noqa: E731
        check(info.name, fn, given.args, given.kwargs, dtype, failures, list(module.parameters()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only entries whose names start with these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--simulate", metavar="CHIP")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="each entry gets one of these")
    parser.add_argument("--modules", action="store_true", help="the modules' database, not the operators'")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--entries", type=int, help="how many to draw")
    parser.add_argument("--samples", type=int, default=2, help="for each entry")
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="every Nth entry")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.compiler.config.force_disable_caches = True

    chooser = random.Random(options.seed)
    entries = [
        each for each in (module_db if options.modules else op_db) if each.name.startswith((*options.names,) or "")
    ]
    entries = entries[options.share[0] :: options.share[1]]
    if options.entries:
        entries = chooser.sample(entries, options.entries)
    failures, core = [], {}
    with torch_tile.simulate(options.simulate) if options.simulate else contextlib.nullcontext():
        for entry in entries:
            supported = entry.supported_dtypes(options.device)
            dtypes = [dtype for name in options.dtypes if (dtype := getattr(torch, name)) in supported]
            if not dtypes:
                continue
            sweep = sweep_module if options.modules else sweep_operator
            lowered = sweep(entry, options, chooser.choice(dtypes), chooser, failures)
            if lowered is not None and is_core(entry):
                core[f"{entry.name}.{entry.variant_test_name}".rstrip(".")] = lowered
    if core:
        print(f"Lowered {sum(core.values())} of {len(core)} real pointwise, reduction and view entries. Left to ATen:")
        print(" ".join(name for name, lowered in core.items() if not lowered))
    print(f"{len(entries)} entries, {len(failures)} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
