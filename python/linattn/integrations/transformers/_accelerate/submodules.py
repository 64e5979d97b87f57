"""Calls a submodule that is more than its weights, such as one with an adapter or a hook.

The kernels take a convolution's weights and never call it. That is right only for a plain one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from linattn._core.forwards import forward_function
from linattn._core.torch_private import has_hooks

from .layer_call import LayerCall


def plain(module: Any, kind: type[nn.Module]) -> Any:
    """The module of this kind whose weights alone give ``module``'s result, or None.

    A parametrization counts as plain, since reading the weight applies it. So does the hook of a
    ``device_map``, which only moves tensors.
    """
    if has_hooks(module):
        return None
    if type(module).__name__ == "ModulesToSaveWrapper":  # PEFT's, which calls one of its copies
        weight = getattr(module, "weight", None)
        copies = [x for x in module.modules() if isinstance(x, kind) and x.weight is weight]
        # Only a call loads the weights of a copy that is offloaded.
        return plain(copies[0], kind) if copies and not copies[0].weight.is_meta else None
    return module if forward_function(module) is kind.forward else None


def on_each_document(
    causal: Callable[[Tensor], Tensor], x: Tensor, past: Tensor | None, reach: int, call: LayerCall
) -> Tensor:
    """Apply a function of ``[B, T, C]`` tokens in which each sees the ``reach`` before it.

    The function is given rows without their padding, in which each document follows ``reach``
    zeros, or the tokens ``past``, ``[B, reach, C]``. Padded tokens get zeros.
    """
    batch, length, channels = x.shape
    if past is None or call.documents is not None:
        past = x.new_zeros(batch, reach, channels)
    if call.padding is None and call.documents is None:
        return causal(torch.cat([past, x], 1))[:, reach:]
    columns, room = torch.arange(length, device=x.device).expand(batch, length), length
    if call.documents is not None:
        numbers = call.documents.numbers
        columns = columns + reach * (numbers - numbers[:, :1])
        room += reach * (call.documents.offsets.size(0) - 1 - batch)
    if call.padding is not None:  # it goes to a spare column, after all others
        columns = (columns - call.padding.cumsum(1)).masked_fill(call.padding, room)
    index = columns.unsqueeze(2).expand_as(x)
    spread = x.new_zeros(batch, room + 1, channels).scatter(1, index, x)[:, :room]
    y = causal(torch.cat([past, spread], 1))[:, reach:]
    return pad(y, (0, 0, 0, 1)).gather(1, index)
