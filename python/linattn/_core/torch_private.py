"""Every private name of torch that linattn uses.

Each is looked up when its feature is used, so that a change in torch breaks that feature and not
``import linattn``. The two that the import itself calls do nothing if torch has changed.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module


def transforms_are_active() -> bool:
    """Whether this runs under ``torch.vmap`` or a transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


def active_transforms() -> set[str]:
    """The transforms around this call: some of "Vmap", "Grad", "Jvp" and "Functionalize"."""
    return {layer.key().name for layer in torch._C._functorch.get_interpreter_stack() or ()}


def transform_layers(x: Tensor) -> list[Tensor]:
    """x, and the tensor inside each wrapper that a transform has put around it."""
    layers = [x]
    while torch._C._functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def is_mapped(x: Tensor) -> bool:
    """Whether the outermost wrapper of x is that of ``torch.vmap``."""
    return torch._C._functorch.is_batchedtensor(x)


def intercept_transforms(
    library: torch.library.Library, op: Any, kernel: Callable[..., Any]
) -> None:
    """Under any transform, call ``kernel(by_torch, *arguments)`` in place of ``op``. The function
    ``by_torch(*arguments)`` does what torch would have done."""
    key = "FuncTorchDynamicLayerFrontMode"  # the dispatch key that comes before each transform

    def intercept(keys: Any, *values: Any) -> Any:
        return kernel(partial(original.call_boxed, keys), *values)

    with suppress(RuntimeError):  # torch then refuses to differentiate op under torch.func
        original = torch.library.get_kernel(op, key)
        library.impl(op, intercept, key, with_keyset=True)


def has_kernel(name: str, device: torch.device) -> bool:
    """Whether the operator of this qualified name has a kernel of its own for the device."""
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def name_for_export(named_tuple: type, name: str) -> None:
    """Let ``torch.export.save`` store a program that takes or returns this named tuple."""
    with suppress(AttributeError, TypeError):  # torch.export.save then refuses such a program
        torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def functionalizing_mode() -> Any:
    """The dispatch mode in which exporters rewrite an operator that works in place."""
    return torch._subclasses.functional_tensor.FunctionalTensorMode


def assert_on_host(holds: Any) -> None:
    """Make a graph that is being exported assert a symbolic bool when it runs."""
    torch._check(holds)


def is_exporting() -> bool:
    """``torch.compiler.is_exporting``, which in torch 2.11 is True under ``torch.compile`` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_fake(x: Tensor) -> bool:
    """Whether x claims a device but has no memory, as under ``FakeTensorMode``."""
    return isinstance(x, torch._subclasses.FakeTensor)


def is_sharded(x: Tensor) -> bool:
    """Whether x is a ``DTensor``, or a parameter that the first FSDP has flattened."""
    return hasattr(x, "placements") or getattr(x, "_fsdp_flattened", False)


def is_tracing() -> bool:
    """Whether ``torch.jit.trace`` is recording. Later versions of torch have no such tracer."""
    return not torch.compiler.is_compiling() and getattr(torch._C, "_is_tracing", bool)()


def has_forward_ad() -> bool:
    """Whether tensors may carry the tangents of forward-mode AD."""
    return torch.autograd.forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a mode, a transform, the tracer or forward-mode AD sees each operator. It is for
    eager calls, so test ``torch.compiler.is_compiling`` first."""
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or getattr(torch._C, "_is_tracing", bool)()
    )


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch has oneDNN, and lets it multiply in this dtype on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``linear`` by oneDNN, on the weight as it lies. It has no gradient."""
    dense_bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, dense_bias, "none", [], "")


def schema(op: Any) -> Any:
    """An operator's ``arguments`` and ``returns``."""
    return op._schema


def base_of(x: Tensor) -> Tensor:
    """The tensor that x is a view of, or x."""
    return x if x._base is None else x._base


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of some nested containers, with the function applied to each tensor."""
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def member(module: nn.Module, name: str) -> Any:
    """A parameter or a submodule, without the failed lookup that makes ``getattr`` slow."""
    if name not in module.__dict__:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._modules:
            return module._modules[name]
    return getattr(module, name)


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's own dict of hooks, by id."""
    return module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook of the module's own sees its output."""
    return bool(module._forward_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module, or its backward pass, runs hooks of the module's own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's own hooks, for its calls and their backward passes."""
    tables = (module._forward_pre_hooks, module._forward_hooks)
    backward_tables = (module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in (*tables, *backward_tables) for hook in table.values()]


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def allow_fused_softmax(layer: nn.MultiheadAttention, allow: bool) -> None:
    """Set the flag by which ``nn.TransformerEncoderLayer`` bypasses its attention in eval mode.
    torch also reads it to tell whether the layer has one projection or three."""
    layer._qkv_same_embed_dim = allow
