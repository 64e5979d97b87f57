"""A call's arguments by name, for forward pre-hooks."""

import inspect
from collections.abc import Callable
from typing import Any

from linattn._core.torch_private import forward_pre_hooks, map_tensors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def add_hook(module: Any, hook: Callable[..., Arguments]) -> None:
    """Add a forward pre-hook, once. The names of the module's parameters are noted for
    :func:`by_name`, since reading a signature takes longer than a decode step's kernels."""
    module._linattn_parameters = positional_parameters(type(module).forward)
    if hook not in forward_pre_hooks(module).values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call of the module by name, the positional ones too."""
    if not args:
        return kwargs
    return dict(zip(module._linattn_parameters, args, strict=False)) | kwargs


def takes_keywords(model: Any) -> bool:
    """False for a user's own model whose ``forward`` has no ``**kwargs``."""
    return getattr(model, "_linattn_takes_keywords", True)


def no_keywords(model: Any) -> str:
    return f"{type(model).__name__}'s forward takes no **kwargs"


def model_tokens(given: dict[str, Any]) -> Any:
    """A model's input among its arguments: ids, ``[B, T]``, or embeddings, ``[B, T, E]``."""
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def moved(value: Any, *args: Any, **kwargs: Any) -> Any:
    """``Tensor.to`` on each tensor in some tuples, lists and dicts."""
    return map_tensors(lambda x: x.to(*args, **kwargs), value)


def positional_parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(forward).parameters.values()
    return tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)[1:]


def replace_arguments(
    parameters: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    changes: dict[str, Any],
) -> Arguments:
    """A call with some arguments changed, whether they were given by position or by name."""
    positional = parameters[: len(args)]
    first = (changes.get(name, x) for name, x in zip(positional, args, strict=False))
    named = {name: x for name, x in changes.items() if name not in positional}
    return (*first, *args[len(positional) :]), kwargs | named
