"""Reads another package's layer, and refuses whatever a block made from it would drop."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from linattn._core import torch_private
from linattn._core.forwards import forward_function
from linattn.nn._gated_delta_net import GatedDeltaNet
from linattn.nn._mamba2 import Mamba2

Weights = dict[str, Tensor]

_PACKAGES = ("transformers.", "fla.", "mamba_ssm.", "linattn.", "torch.")
_ONLY_TORCHS = ("Linear", "Conv1d", "Sequential", "Identity")  # adapters reuse these names
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}  # their names, and ours
_MAY_DIFFER = ("__init__", "__repr__", "extra_repr", "reset_parameters")  # in a subclass
_HARMLESS_HOOKS = {  # the first is accelerate's, and the second only records outputs
    ("linattn._pickles", "prepare_accelerated_layer"),
    ("transformers.utils.output_capturing", "output_capturing_hook"),
}
_REQUIRED = object()


class Recipe(NamedTuple):
    """A block's class, its constructor's arguments, and its parameters by their names."""

    kind: type[GatedDeltaNet] | type[Mamba2]
    options: dict[str, Any]
    weights: Weights


class Source:
    """A layer, whose parts are named by their paths. It notes which of them have been read."""

    def __init__(self, layer: nn.Module, kind: type) -> None:
        self.layer, self.kind = layer, kind
        self.copied_classes: list[str] = []  # those with a known name, from an unknown package
        self._read: set[str] = set()
        self.check_module("", kind.__name__)

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"linattn: cannot make a block of {type(self.layer).__name__}: {reason}")

    def get(self, path: str, default: object = _REQUIRED) -> Any:
        """An attribute of the layer or of one of its modules."""
        value: object = self.layer
        for name in filter(None, path.split(".")):
            value = getattr(value, name, _REQUIRED)
        if value is _REQUIRED and default is _REQUIRED:
            self.refuse(f"it has no {path}, unlike the versions that linattn knows")
        return default if value is _REQUIRED else value

    def require(self, path: str, *allowed: object) -> None:
        """Refuse any other value of an option that the blocks lack."""
        if (value := self.get(path)) not in allowed:
            self.refuse(f"{path} must be {' or '.join(map(repr, allowed))}, got {value!r}")

    def require_silu(self, path: str) -> None:
        self.require(path, "silu", "swish")

    def gate_activation(self, path: str) -> str:
        self.require(path, *_ACTIVATIONS)
        return _ACTIVATIONS[self.get(path)]

    def check_module(self, path: str, *class_names: str) -> None:
        """Refuse a module unless calling it only runs the code of a class of one of these names."""
        module, label = self.get(path), path or "it"
        kind = find_class(module, class_names)
        if kind is None:
            self.refuse(
                f"{label} must be a plain {' or '.join(class_names)}, got {_class_path(module)}; "
                "merge adapters and undo quantisation first"
            )
        if method := _replaced_method(module, kind):
            self.refuse(f"{label}, a {_class_path(module)}, has another {method} than its original")
        if hook := _foreign_hook(module):
            self.refuse(f"{label} has the hook {hook}, which the block would not run")
        if not kind.__module__.startswith(_PACKAGES):
            self.copied_classes.append(f"{kind.__module__}.{kind.__name__}")
        self._read.add(path)

    def parameter(self, path: str) -> Tensor:
        """The parameter's values and ``requires_grad``, apart from the layer's graph."""
        x = self.get(path)
        if type(x) is not nn.Parameter or torch_private.is_sharded(x):
            self.refuse(
                f"{path} must be a plain parameter, and not sharded, quantised or parametrized, "
                f"got {_class_path(x)}"
            )
        if x.dtype not in _DTYPES or x.layout is not torch.strided:
            self.refuse(f"{path} must be dense and have 16 bits or more, got {x.dtype}, {x.layout}")
        self._read.add(path)
        values = x.detach().clone() if x.is_inference() else x.detach()
        return values.requires_grad_(x.requires_grad)

    def buffer(self, path: str) -> Tensor:
        self._read.add(path)
        return self.get(path)

    def linear(self, path: str, may_have_bias: bool = False) -> Weights:
        self.check_module(path, "Linear")
        return self._weight_and_bias(path, may_have_bias)

    def convolution(self, path: str) -> Weights:
        """The weights of a causal depthwise convolution."""
        self.check_module(path, "ShortConvolution", "Conv1d")
        conv = self.get(path)
        causal = {"padding": (conv.kernel_size[0] - 1,), "padding_mode": "zeros"}
        depthwise = {"stride": (1,), "dilation": (1,), "groups": conv.in_channels}
        for name, value in (depthwise | causal).items():
            self.require(f"{path}.{name}", value)
        return self._weight_and_bias(path, True)

    def join(self, read: Callable[[str], Weights], *paths: str) -> Weights:
        """The weights of one module that has the output channels of all these."""
        parts = [read(path) for path in paths]
        properties: dict[str, Callable[[Weights], object]] = {
            "bias": lambda part: "bias" in part,
            "size": lambda part: part["weight"].shape[1:],
            "dtype": lambda part: [x.dtype for x in part.values()],
            "device": lambda part: [x.device for x in part.values()],
            "requires_grad": lambda part: [x.requires_grad for x in part.values()],
        }
        for name, of in properties.items():
            if any(of(part) != of(parts[0]) for part in parts):
                self.refuse(f"{', '.join(paths)} become one module, but differ in their {name}")
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    def check_all_is_read(self) -> None:
        layer = self.layer
        parts = (*layer.named_modules(), *layer.named_parameters(), *layer.named_buffers())
        if unread := [path for path, _ in parts if path not in self._read]:
            self.refuse(f"the block has no place for {', '.join(unread)}")

    def _weight_and_bias(self, path: str, may_have_bias: bool) -> Weights:
        has_bias = may_have_bias and self.get(f"{path}.bias") is not None
        keys = ("weight", "bias") if has_bias else ("weight",)
        return {key: self.parameter(f"{path}.{key}") for key in keys}


def flat(parts: dict[str, Weights]) -> Weights:
    """The weights of several modules, each under its module's name."""
    return {f"{name}.{key}": x for name, part in parts.items() for key, x in part.items()}


def find_class(module: object, names: Collection[str]) -> type | None:
    """The nearest class of the module with one of these names, from a known package if any is."""
    found = [x for x in _classes(module) if x.__name__ in names]
    known = [x for x in found if x.__module__.startswith(_PACKAGES)]
    copies = [x for x in found if x.__name__ not in _ONLY_TORCHS]
    return next(iter(known + copies), None)


def _classes(module: object) -> list[type]:
    """The module's classes, without those of ``accelerate``, which compute what their bases do."""
    return [x for x in type(module).__mro__ if "_linattn_original" not in vars(x)]


def _class_path(x: object) -> str:
    return f"{type(x).__module__}.{type(x).__qualname__}"


def _replaced_method(module: nn.Module, kind: type[nn.Module]) -> str | None:
    """A method of ``kind`` that a subclass, a patch or the module itself has replaced."""
    if forward_function(module) is not type(module).forward:
        return "forward"
    home = getattr(inspect.unwrap(kind.forward), "__module__", None) or ""
    if (
        kind.__module__.startswith(_PACKAGES)
        and home.split(".")[0] != kind.__module__.split(".")[0]
    ):
        return "forward"
    classes = _classes(module)
    methods = {name for name, x in vars(kind).items() if inspect.isfunction(x)} | {"__call__"}
    replaced = (methods - {"forward"}) & vars(module).keys()
    for subclass in classes[: classes.index(kind)]:
        replaced |= (methods | {"forward"}) & vars(subclass).keys()
    return min(replaced.difference(_MAY_DIFFER), default=None)


def _foreign_hook(module: nn.Module) -> str | None:
    """The name of a hook of the module that may change a result."""
    for hook in torch_private.hooks(module):
        name = getattr(hook, "__name__", type(hook).__name__)
        if (getattr(hook, "__module__", None), name) not in _HARMLESS_HOOKS:
            return name
    mover = vars(module).get("_hf_hook")  # a device_map's, which only moves tensors
    if mover is not None and type(mover).__name__ != "AlignDevicesHook":
        return type(mover).__name__
    return "that offloads its weights" if getattr(mover, "offload", False) else None
