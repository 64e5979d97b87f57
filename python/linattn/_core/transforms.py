"""The operators under ``torch.vmap`` and ``torch.func``, by rules that follow from their tables.

Those transforms refuse C++ autograd functions. While one is active, the public operators come here
and run the same private forward and backward operators through Python ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from linattn._core.dtypes import autocast_by_rule
from linattn._core.tables import Arguments, Table, as_tuple, bind, name_of, pick, read_tables
from linattn._core.torch_private import active_transforms, has_kernel, intercept_transforms, schema


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"linattn: {what} are not supported; linattn.reference has them, for short sequences"
    )


def _autograd_function(table: Table) -> Any:
    """This operator's private forward and backward operators, as an autograd function."""

    class Forward(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*values: Any) -> Any:
            return as_tuple(table.forward(*values))

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            results = list(zip(table.results, output, strict=True))
            saved = bind(table.forward, inputs) | {row.name: x for row, x in results if row.saved}
            ctx.options = {name: x for name, x in saved.items() if not isinstance(x, Tensor)}
            ctx.tensor_names = [name for name in saved if name not in ctx.options]
            ctx.save_for_backward(*(saved[name] for name in ctx.tensor_names))
            ctx.mark_non_differentiable(*(x for row, x in results if not row.is_differentiable))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            needed = bind(table.forward, ctx.needs_input_grad)
            arguments = ctx.options | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
            for result, grad in zip(table.results, grads, strict=True):
                if not result.is_state or arguments["returns_state"]:
                    arguments[f"grad_{result.name}"] = grad
            arguments |= {row.wanted: needed[row.name] for row in table.arguments if row.wanted}
            results = as_tuple(Backward.apply(*pick(table.backward, arguments)))
            gradients = dict(zip(table.result_names(table.backward), results, strict=True))
            return tuple(gradients.get(name) if needed[name] else None for name in needed)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            _refuse("forward-mode derivatives")

    class Backward(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*values: Any) -> Any:
            return table.backward(*values)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            pass

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            _refuse("second derivatives")

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            _refuse("forward-mode derivatives")

    return Forward


def _differentiate(table: Table, function: Any, op: Any, values: Sequence[Any]) -> Any:
    """Run a public, differentiable form through ``function``."""
    arguments = {row.name: row.initial_value for row in table.arguments} | bind(op, values)
    for row in table.arguments:
        if isinstance(arguments[row.name], Tensor):
            arguments[row.name] = autocast_by_rule(arguments[row.name], row.autocast)
    arguments["returns_state"] = op is table.with_state
    if "Grad" in active_transforms() and isinstance(values[0], Tensor):
        arguments["saves"] = has_kernel("linattn::_saving_devices", values[0].device)
    results = function.apply(*pick(table.forward, arguments))[: len(schema(op).returns)]
    return results[0] if len(results) == 1 else results


def _transformed(table: Table, function: Any, op: Any, by_torch: Any, *values: Any) -> Any:
    """A public form under any transform. ``by_torch`` is what torch would have done."""
    active = active_transforms()
    if "Functionalize" in active:
        if op is table.step:
            raise NotImplementedError(
                f"linattn: func.functionalize cannot rewrite {name_of(op)}, which updates the "
                f"state in place; use {name_of(table.with_state)}"
            )
        if "Grad" in active:  # torch has no rule for an autograd function there
            raise NotImplementedError(
                "linattn: func.functionalize cannot be combined with func.grad, vjp or jacrev; "
                "use torch.autograd.grad"
            )
    elif op is not table.step:
        return _differentiate(table, function, op, values)
    return by_torch(*values)


def _batched(table: Table, op: Any, info: Any, dims: Sequence[int | None], *values: Any) -> Any:
    """Fold the mapped dimension into the batch, or call once per slice if that cannot be."""
    count = info.batch_size
    mapped = {name for name, dim in zip(bind(op, ()), dims, strict=False) if dim is not None}
    if op is table.step and any(row.is_state and row.name not in mapped for row in table.arguments):
        raise ValueError(
            f"linattn: under vmap, {name_of(op)} needs a state that is mapped over too"
        )

    def stack(x: Any, dim: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0)

    arguments = bind(op, [stack(x, dim) for x, dim in zip(values, dims, strict=True)])
    stacks = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}

    def call(tensors: Arguments) -> tuple[Tensor, ...]:
        return as_tuple(op(*(arguments | tensors).values()))

    first = next(iter(stacks.values()))
    ranks = {row.name: row.batch_rank for row in table.arguments}
    if count == 0:  # a slice on the meta device gives the results' shapes
        shapes = call({name: x.new_empty(x.shape[1:], device="meta") for name, x in stacks.items()})
        results = tuple(x.new_empty(0, *x.shape, device=first.device) for x in shapes)
    elif op is table.step or any(x.dim() - 1 < ranks.get(name, 1) for name, x in stacks.items()):
        calls = [call({name: x[i] for name, x in stacks.items()}) for i in range(count)]
        results = tuple(map(torch.stack, zip(*calls, strict=True)))
    else:
        folded = call({name: x.flatten(0, 1) for name, x in stacks.items()})
        results = tuple(x.unflatten(0, (count, x.size(0) // count)) for x in folded)
    return (results[0], 0) if len(results) == 1 else (results, (0,) * len(results))


def register_rules(namespace: str) -> torch.library.Library:
    """Register the rules of every table in ``torch.ops.<namespace>``, while the result lives."""
    library = torch.library.Library(namespace, "IMPL")
    for table in read_tables(namespace):
        public = [op for op in (table.plain, table.with_state, table.step) if op is not None]
        function = _autograd_function(table)
        for op in public:
            intercept_transforms(library, op, partial(_transformed, table, function, op))
        for op in table.forms():
            torch.library.register_vmap(op, partial(_batched, table, op), lib=library)
    return library


_registrations = register_rules("linattn")
torch.library.register_vmap(
    torch.ops.linattn._padding_from_additive.default,
    lambda info, dims, mask: (torch.ops.linattn._padding_from_additive(mask), dims[0]),
    lib=_registrations,
)
