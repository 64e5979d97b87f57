"""Refuses documents packed into one row, whose tokens the layers' convolution would mix.

``transformers`` marks them in three ways. ``seq_idx`` and ``cu_seq_lens_q`` reach a recurrent layer
as keyword arguments. ``position_ids`` may stop at the model around it, and are checked there.
"""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_REFUSAL = (
    "linattn: an accelerated model cannot keep packed documents apart, but {}; "
    "give each document a row of its own"
)


def check_layer_call(hidden_states: Tensor, options: dict[str, Any]) -> None:
    documents = options.get("seq_idx")
    if documents is not None:
        _refuse_if((documents != documents[..., :1]).any(), "seq_idx marks several in a row")
    offsets = options.get("cu_seq_lens_q")
    if offsets is not None and len(offsets) - 1 > len(hidden_states):
        raise ValueError(_REFUSAL.format("cu_seq_lens_q marks several in a row"))


def guard(model: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Check ``position_ids`` in the innermost ``PreTrainedModel`` around each layer.

    Calls to a model with a head and calls to its backbone both pass there.
    """
    owners = dict.fromkeys(layers, model)
    for module in model.modules():  # outer ones come first
        if hasattr(type(module), "base_model_prefix"):
            owners |= {layer: module for layer in module.modules() if layer in owners}
    for owner in owners.values():
        if check_model_call not in owner._forward_pre_hooks.values():
            owner.register_forward_pre_hook(check_model_call, with_kwargs=True)


def check_model_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Pickled models name this function."""
    if len(args) > 1:
        kwargs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    positions = kwargs.get("position_ids")
    if positions is None or positions.size(-1) < 2:
        return
    # Multimodal models stack positions in time, height and width, which repeat within an image.
    # In a stack of four, the text's positions come first.
    if positions.dim() == 3 and positions.size(0) == 4:
        positions = positions[0]
    if positions.dim() != 2:
        return
    restarts = _restarts(positions, kwargs.get("attention_mask"))
    _refuse_if(restarts, "position_ids restart within a row")


def _refuse_if(packed: Tensor, cause: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(~packed, _REFUSAL.format(cause))
    elif not packed.is_meta and packed:
        raise ValueError(_REFUSAL.format(cause))


def _restarts(positions: Tensor, mask: Tensor | dict[str, Any] | None) -> Tensor:
    """Whether a token's position, in ``[B, T]``, fails to exceed all before it, padding aside."""
    if isinstance(mask, dict):  # a mask for each kind of layer
        mask = mask.get("linear_attention")
    is_token = torch.ones_like(positions, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        is_token = mask[:, -positions.size(1) :].to(positions.device) != 0
    highest = torch.where(is_token, positions, positions.min() - 1).cummax(1).values
    return (is_token[:, 1:] & (positions[:, 1:] <= highest[:, :-1])).any()
