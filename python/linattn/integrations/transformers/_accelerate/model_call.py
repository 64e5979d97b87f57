"""Keeps the documents of a packed batch apart in a whole model, or refuses the batch.

A hook on the model finds the documents once, whichever way they are marked, and hands them to the
recurrent layers. The softmax layers get masks that keep the documents apart.
"""

from typing import Any

from torch import Tensor

from linattn._core.checks import may_be_any
from linattn._pickles import pickled

from .._calls.arguments import Arguments, by_name, model_tokens, replace_arguments
from .._calls.caches import cache_obstacle, find_cache, holds_tokens, new_cache, uses_cache
from .._calls.documents import find_starts, to_documents
from .._calls.padding import find_padding, is_padded_on_the_right, padding_of_4d_mask
from .families import recurrent_gemma
from .layer_call import refuse_arguments
from .relay import DOCUMENTS, PADDING, open_envelope
from .softmax import softmax_arguments, softmax_kinds, softmax_obstacle


@pickled
def prepare_accelerated_model(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The forward pre-hook of the model around the layers."""
    kwargs = open_envelope(kwargs)
    given = by_name(model, args, kwargs)
    tokens = model_tokens(given)
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return args, kwargs  # the model reports that
    refuse_arguments(kwargs, model._linattn_set_by_the_layer)  # before any layer fills its cache
    if model.config.model_type == "recurrent_gemma":
        recurrent_gemma.prepare_call(model, find_cache(given))
    _check_cache(find_cache(given), model._linattn_layer_idx)
    padding = find_padding(given.get("attention_mask"), tokens)
    changes: dict[str, Any] = {}
    # A mask of ones is dropped. Not in a step on a GPU, where looking at it would wait for the GPU.
    if padding is not None and (padding.is_cpu or tokens.size(1) > 1) and not may_be_any(padding):
        padding = None
        if not softmax_kinds(model):  # MambaModel would apply even a mask of ones in each layer
            changes["attention_mask"] = None
    if padding is not None and model.config.model_type == "recurrent_gemma":
        changes = recurrent_gemma.for_padding(given, padding)
    if tokens.size(1) > 1:
        changes |= _for_sequences(model, given | changes, padding)
    elif padding is not None:
        changes[PADDING] = padding  # models drop a step's mask
    args, kwargs = replace_arguments(model._linattn_parameters, args, kwargs, changes)
    dropped = ("seq_idx", "cu_seqlens")  # a convolution left alone would refuse these
    return args, {name: x for name, x in kwargs.items() if name not in dropped}


def _for_sequences(model: Any, given: dict[str, Any], padding: Tensor | None) -> dict[str, Any]:
    """The arguments to change in a call on more than one token."""
    changes: dict[str, Any] = {}
    ignored = padding_of_4d_mask(given) if padding is None else padding
    if (starts := find_starts(given, model_tokens(given), ignored)) is not None:
        obstacle = (
            model._linattn_convolution_left
            or cache_obstacle(find_cache(given), model._linattn_layer_idx)
            or softmax_obstacle(model, given, padding)
        )
        changes[DOCUMENTS] = documents = to_documents(starts, obstacle)
        if documents is not None and softmax_kinds(model):
            changes |= softmax_arguments(model, given, documents, padding)
            changes |= _forbid_continuing(model, given, "its softmax layers hold packed documents")
    if (left := model._linattn_convolution_left) and is_padded_on_the_right(padding):
        changes |= _forbid_continuing(model, given, f"{left}, and its state holds padding")
    return changes


def _forbid_continuing(model: Any, given: dict[str, Any], flaw: str) -> dict[str, Any]:
    """Note on the call's cache why the next call must refuse it. This call's results are right.

    If the model would make a cache itself, one is made here, and returned as an argument to add.
    """
    if not uses_cache(model, given):
        return {}
    if (cache := find_cache(given)) is not None:
        cache._linattn_flaw = flaw
        return {}
    cache = new_cache(model)
    cache._linattn_flaw = flaw
    return {"cache": cache}


def _check_cache(cache: Any, layer_idx: int | None) -> None:
    if (flaw := getattr(cache, "_linattn_flaw", None)) is None:
        return
    if holds_tokens(cache, layer_idx):
        raise ValueError(f"linattn: cannot continue from this cache, since {flaw}")
    cache._linattn_flaw = None  # it has been reset
