"""The operators under ``torch.vmap`` and ``torch.func.grad``.

Those transforms refuse C++ autograd functions. While one is active, the public operators come here
and run the same private pair through Python ones.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linattn import _library  # noqa: F401  (registers the operators)
from linattn._state import widen

Arguments = dict[str, Any]

_ops = torch.ops.linattn
_TOKENS = ("query", "key", "value")
_GATES = ("log_decay", "beta")
_DIFFERENTIABLE = (*_TOKENS, "kv", "z", *_GATES)  # in the order of _backward's results


def _bind(op: Any, values: Sequence[Any]) -> Arguments:
    """Every argument of ``op`` by name. The dispatcher leaves out trailing defaults."""
    return {
        argument.name: values[i] if i < len(values) else argument.default_value
        for i, argument in enumerate(op.default._schema.arguments)
    }


def _pick(op: Any, arguments: Arguments) -> list[Any]:
    return [arguments.get(name, default) for name, default in _bind(op, ()).items()]


def autocast(tokens: Tensor) -> Tensor:
    """What autocast does to the tokens of a public operator, for a call of a private one."""
    device = tokens.device.type
    if not _is_autocasting(device):
        return tokens
    lowers = tokens.is_floating_point() and tokens.dtype != torch.float64
    return tokens.to(torch.get_autocast_dtype(device)) if lowers else tokens


def autocast_gates(gates: Tensor | None) -> Tensor | None:
    if gates is None or not _is_autocasting(gates.device.type) or not gates.is_floating_point():
        return gates
    return widen(gates)


def without_autocast(tokens: Tensor) -> AbstractContextManager[Any]:
    device = tokens.device.type
    return torch.autocast(device, enabled=False) if _is_autocasting(device) else nullcontext()


def _is_autocasting(device: str) -> bool:
    return device in ("cpu", "cuda") and torch.is_autocast_enabled(device)


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*values: Any) -> Any:
        return _ops._forward(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arguments = _bind(_ops._forward, inputs) | {"centre": output[3]}
        ctx.options = {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}
        ctx.tensor_names = [name for name in arguments if name not in ctx.options]
        ctx.save_for_backward(*(arguments[name] for name in ctx.tensor_names))
        ctx.mark_non_differentiable(output[3])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        arguments = ctx.options | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        arguments["grad_out"] = grads[0]
        arguments["wants_decay_grad"] = _bind(_ops._forward, ctx.needs_input_grad)["log_decay"]
        if arguments["returns_state"]:
            arguments["grad_kv"], arguments["grad_z"] = grads[1:3]
        results = _Backward.apply(*_pick(_ops._backward, arguments))
        named = dict(zip(_DIFFERENTIABLE, results, strict=True))
        return tuple(
            named.get(name) if needed else None
            for name, needed in _bind(_ops._forward, ctx.needs_input_grad).items()
        )


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*values: Any) -> Any:
        return _ops._backward(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError(
            "linattn: second derivatives are not supported; linattn.reference has them, "
            "for short sequences"
        )


def _attend(op: Any, *values: Any) -> Any:
    returns_state = op is _ops.linear_attention_with_state
    arguments: Arguments = {"is_causal": True, "returns_state": returns_state, **_bind(op, values)}
    arguments |= {name: autocast(arguments[name]) for name in _TOKENS}
    arguments |= {name: autocast_gates(arguments[name]) for name in _GATES}
    results = _Forward.apply(*_pick(_ops._forward, arguments))
    return results[:3] if returns_state else results[0]


def _batched(op: Any, info: Any, dims: Sequence[int | None], *values: Any) -> tuple[Any, Any]:
    """Fold the mapped dimension into the batch, or call once per slice if that cannot be."""
    count = info.batch_size
    mapped = {name for name, dim in zip(_bind(op, ()), dims, strict=False) if dim is not None}
    in_place = ("kv", "z") if op is _ops.decode_step else ()
    if not mapped.issuperset(in_place):
        raise ValueError("linattn: under vmap, decode_step needs a state that is mapped over too")

    def stack(x: Any, dim: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0)

    arguments = _bind(op, [stack(x, dim) for x, dim in zip(values, dims, strict=True)])
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}

    def call(parts: Arguments) -> tuple[Tensor, ...]:
        results = op(*(arguments | parts).values())
        return results if isinstance(results, tuple) else (results,)

    constant_decay = "log_decay" in tensors and tensors["log_decay"].dim() == 2
    if "cu_seqlens" in tensors or constant_decay or in_place:
        calls = [call({name: x[i] for name, x in tensors.items()}) for i in range(count)]
        results = tuple(map(torch.stack, zip(*calls, strict=True)))
    else:
        batch = tensors["query"].size(1)
        folded = call({name: x.flatten(0, 1) for name, x in tensors.items()})
        # A result that the call does not have is an empty vector.
        results = tuple(x.unflatten(0, (count, batch if x.dim() > 1 else 0)) for x in folded)
    return (results[0], 0) if len(results) == 1 else (results, (0,) * len(results))


_registrations = torch.library.Library("linattn", "IMPL")
for _op in (_ops.linear_attention, _ops.linear_attention_with_state):
    _registrations.impl(_op.default, partial(_attend, _op), "FuncTorchDynamicLayerFrontMode")
for _op in (_ops._forward, _ops._backward, _ops.decode_step):
    torch.library.register_vmap(_op.default, partial(_batched, _op), lib=_registrations)
torch.library.register_vmap(
    _ops._padding_from_additive.default,
    lambda info, dims, mask: (_ops._padding_from_additive(mask), dims[0]),
    lib=_registrations,
)
