"""Runs a model on softmax attention, and shows what each layer hands to its attention function."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .mask import Mask

OBSERVER = "linattn_observer"  # the attention function's name, and the keyword that carries it


class Observation(NamedTuple):
    """One call of a layer's attention function. The tensors are ``[B, heads, T, D]``."""

    layer: Any
    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    options: dict[str, Any]  # the function's keyword arguments

    @property
    def scale(self) -> float:
        return softmax_scale(self.query, self.options)


def softmax_scale(query: Tensor, options: dict[str, Any]) -> float:
    scaling = options.get("scaling")
    return query.size(3) ** -0.5 if scaling is None else scaling


@torch.no_grad()
def observe(
    model: Any, input_ids: Tensor, observer: Callable[[Observation], None], **inputs: Any
) -> Any:
    """The backbone's output with softmax in every layer, whether or not the model is converted."""
    body = backbone(model)
    config, observed = body.config, copy.copy(body.config)  # other models may share the first
    observed._attn_implementation = OBSERVER
    inputs = {"use_cache": False, "return_dict": True, OBSERVER: observer} | inputs
    try:
        replace_config(body, config, observed)
        with evaluating(body):
            return body(input_ids=input_ids.to(input_device(model)), **inputs)
    finally:
        replace_config(body, observed, config)


def backbone(model: Any) -> Any:
    """The innermost ``PreTrainedModel``. Calls with a head and calls without one both pass it."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"linattn: model must be a transformers.PreTrainedModel, got {type(model).__name__}"
        )
    return [x for x in model.modules() if isinstance(x, PreTrainedModel)][-1]


def input_device(model: Any) -> torch.device:
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded to disk


def replace_config(model: nn.Module, old: Any, new: Any) -> None:
    for module in model.modules():
        if getattr(module, "config", None) is old:
            module.config = new


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def check_input_ids(model: Any, input_ids: Any) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        kind = input_ids.dtype if isinstance(input_ids, Tensor) else type(input_ids).__name__
        raise TypeError(f"linattn: input_ids must be an int32 or int64 tensor, got {kind}")
    if input_ids.dim() != 2 or input_ids.numel() == 0:
        raise ValueError(
            f"linattn: input_ids must have shape [rows, T] and not be empty, "
            f"got {list(input_ids.shape)}"
        )
    size = len(model.get_input_embeddings().weight)
    if (wrong := input_ids[(input_ids < 0) | (input_ids >= size)]).numel() > 0:
        raise ValueError(f"linattn: input_ids must be from 0 to {size - 1}, got {int(wrong[0])}")


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **options: Any
) -> tuple[Tensor, None]:
    observer = options.pop(OBSERVER, None)
    known = {name: options.get(name) for name in ("scaling", "is_causal")}
    mask = attention_mask.dense(query.device)
    out, _ = sdpa_attention_forward(layer, query, key, value, mask, **known)
    if observer is not None:  # a layer that drops its keywords is missed, and then refused
        observer(Observation(layer, query, key, value, out.transpose(1, 2), options))
    return out, None


AttentionInterface.register(OBSERVER, _attend)
AttentionMaskInterface.register(OBSERVER, Mask)
