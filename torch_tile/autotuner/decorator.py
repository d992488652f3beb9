"""The autotuner as a decorator, stacked above `jit`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch_tile._jit import JITFunction, JITKernel
from torch_tile._jit.decorator import Args, Form, Keywords, Reading
from torch_tile.autotuner import search
from torch_tile.autotuner.inputs import get_autotune_inputs
from torch_tile.autotuner.search import Config
from torch_tile.autotuner.trial import Settings
from torch_tile.language.program import PrimFunc
from torch_tile.utils.tensor import TensorSupplyType

Configs = Sequence[Config] | Callable[..., Sequence[Config]]


class TunedFunction(JITFunction):
    """A jit function that searches for the values of the parameters that a call leaves out."""

    def __init__(
        self, function: JITFunction, configs: Configs, settings: Settings, unspecialized: Sequence[str]
    ) -> None:
        super().__init__(function.func, function.options)
        if unknown := set(unspecialized) - self.signature.parameters.keys():
            raise ValueError(f"do_not_specialize has {', '.join(sorted(unknown))}, which {self.func.__name__} lacks")
        self.settings = settings
        self._configs = configs if callable(configs) else search.checked(configs, self.signature)
        self._unspecialized = unspecialized
        self._winners: dict[Hashable, JITKernel] = {}
        self._tuned: dict[Hashable, JITKernel] = {}

    def _configs_for(self, args: Args, kwargs: Keywords) -> list[Config]:
        """Nothing if the call gives a tuned parameter itself."""
        configs = self._configs
        if callable(configs):
            configs = search.checked(configs(*args, **kwargs), self.signature)
        given = {*list(self.signature.parameters)[: len(args)], *kwargs}
        return configs if all(given.isdisjoint(search.parameters_of(config)) for config in configs) else []

    def readings(self, args: Args, kwargs: Keywords) -> tuple[Reading, ...]:
        configs = self._configs_for(args, kwargs)
        return super().readings(args, kwargs | search.parameters_of(configs[0] if configs else {}))

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        return self.kernel_for(args, kwargs).prim_func

    def kernel_for(self, args: Args, kwargs: Keywords) -> JITKernel:
        configs = self._configs_for(args, kwargs)
        if not configs:
            return super().kernel_for(args, kwargs)

        def trace(parameters: Keywords) -> PrimFunc:
            return self.trace(self.request(args, kwargs | parameters))

        request = self.request(args, kwargs | search.parameters_of(configs[0]))
        if request.key() in self._tuned:
            return self._tuned[request.key()]
        sources = self._sources(request.arguments, {})
        sizes = [name for name, source in sources.items() if source.parameter in self._unspecialized]
        problem = request.key(without=[*self._unspecialized, *sizes])
        if problem in self._winners:
            kernel = search.build(trace, self._winners[problem].config or {}, self.options)
        elif search.is_capturing():
            return search.first_that_compiles(trace, configs, self.options)
        else:
            inputs = self._tuning_inputs(args, kwargs)
            kernel = self._winners[problem] = search.search(trace, configs, self.options, self.settings, inputs).kernel
        self._tuned[request.key()] = kernel
        return kernel

    def _tuning_inputs(self, args: Args, kwargs: Keywords) -> list[Any] | None:
        """An eager call's own arguments serve unless the user asked for others."""
        chosen = get_autotune_inputs()
        asked = self.settings.supply_prog is not None or self.settings.supply_type is not TensorSupplyType.Auto
        if chosen is not None or asked or not self.is_eager:
            return chosen
        form = self.form(len(args), tuple(kwargs))
        values = (*args, *kwargs.values(), *form.defaults)
        inputs = [values[i] for i in form.inputs]
        return None if form.missing or all(value is None for value in inputs) else inputs

    def _learn(self, form: Form, static: Hashable, args: Args, kwargs: Keywords) -> JITKernel:
        kernel = super()._learn(form, static, args, kwargs)
        if search.is_capturing():
            del form.known[static]  # so that the first call after the capture tunes
        return kernel


def autotune(
    func: JITFunction | None = None,
    *,
    configs: Configs,
    do_not_specialize: Sequence[str] | None = None,
    **settings: Any,
) -> Any:
    """`configs` is a list of keyword dicts, or a function of the call's arguments that gives one.

    `settings` are warmup, rep, timeout, supply_type, ref_prog, supply_prog, rtol, atol, max_mismatched_ratio,
    skip_check, manual_check_prog, cache_input_tensors, early_stop and early_stop_factor.
    """
    chosen = Settings(**settings)

    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise TypeError(f"autotune goes above jit, but it was given {function!r}")
        return TunedFunction(function, configs, chosen, do_not_specialize or ())

    return decorate if func is None else decorate(func)
