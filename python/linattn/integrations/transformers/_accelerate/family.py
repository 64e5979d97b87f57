"""How a family of models tells ``accelerate`` what to replace."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from linattn._pickles import pickled


class Slot(nn.Module):
    """Our replacement for one function that a layer calls; ``slots`` puts it in place.

    ``torch.compile`` calls its ``forward`` on another module, so that must not use ``self``.
    """

    kernel_layer_name = "linattn"
    set_by_the_layer: tuple[str, ...] = ()  # the function's keywords that a caller must not give

    def __init__(self) -> None:
        from kernels import register_kernel_mapping  # type: ignore[import-untyped]

        super().__init__()
        # With a name that it knows and has no kernel for, kernelize passes by without a warning.
        register_kernel_mapping({self.kernel_layer_name: {}})

    def __reduce__(self) -> Any:
        return type(self), ()


@pickled
class NoFusedLayer(Slot):
    def forward(self, *_args: Any, **_kwargs: Any) -> None:
        """In training, Mamba first tries a kernel for the whole layer. None declines."""


class Family(NamedTuple):
    """``slots`` is keyed by the names of functions of ``transformers``, the rest by its classes.
    A class of another package is named with its module."""

    slots: Mapping[str, type[Slot]] = {}
    # Our forward for a recurrent layer without such functions, and for the parts of that layer.
    layers: Mapping[str, Callable[..., Any]] = {}
    parts: Mapping[str, Callable[..., Any]] = {}
    # Our forward for a layer's gated norm. One that we cannot reproduce is left alone.
    norms: Mapping[str, Callable[..., Any]] = {}
    # For eager calls that need no gradient: the module's result in fewer operators, or None.
    shortcuts: Mapping[str, Callable[..., Any]] = {}
    # Raises if a layer or a part has options that our forward cannot honour.
    checks: Mapping[str, Callable[[Any], None]] = {}
    # For a backbone or a head with a forward of ours: gives its subclass's methods, by their names.
    models: Mapping[str, Callable[[Any], Mapping[str, Callable[..., Any]]]] = {}
    # The method that the untouched forward calls and ours does not, which must not be overridden.
    bypassed: Mapping[str, str] = {}
    # The child whose weights our forward reads without calling it, which offloading must be told.
    read_directly: Mapping[str, str] = {}
    # For a module that passes no keywords on, the argument in which ``relay`` carries them.
    carriers: Mapping[str, str] = {}
    # For a backbone, the class with a head that passes no keywords on to it.
    heads: Mapping[str, str] = {}
    # Further methods for a class that gets a subclass, by their names.
    methods: Mapping[str, Mapping[str, Callable[..., Any]]] = {}
