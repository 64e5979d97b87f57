"""Reads the call of an accelerated model, and hands its layout to the layers.

The recurrent layers get the layout as a keyword. The softmax layers get masks that agree with it.
"""

from functools import partial
from typing import Any

from torch import Tensor

from linattn._core.checks import is_vmapped
from linattn._pickles import pickled

from .._calls.arguments import (
    Arguments,
    by_name,
    model_tokens,
    no_keywords,
    replace_arguments,
    takes_keywords,
)
from .._calls.caches import find_cache, holds_tokens, records_past
from .._calls.documents import MARKS
from .._calls.history import EMPTY, read_history
from .._calls.layout import LAYOUT, read_call
from .._calls.refusals import Refusals, may_be_replayed
from .families import recurrent_gemma
from .layer_call import RECORDS, refuse_arguments
from .relay import open_envelope
from .softmax import model_traits, softmax_arguments, softmax_obstacle

_READ = (*MARKS, "cu_seq_lens_k", "max_length_q", "max_length_k")


@pickled
def prepare_accelerated_model(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The forward pre-hook of the model around the layers."""
    if LAYOUT in kwargs:
        return args, kwargs
    kwargs = open_envelope(kwargs)
    given = by_name(model, args, kwargs)
    tokens = model_tokens(given)
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return args, kwargs  # the model reports that
    refuse_arguments(kwargs, model._linattn_set_by_the_layer)  # before any layer fills its cache
    cache, traits = find_cache(given), model_traits(model)
    if model.config.model_type == "recurrent_gemma":
        recurrent_gemma.prepare_call(model, cache)
    is_replayed = may_be_replayed(tokens, cache)
    history = EMPTY
    if holds_tokens(cache, model._linattn_layer_idx):
        records = records_past(cache, model._linattn_layer_idx)
        history = read_history(cache, tokens, is_replayed, records)
    obstacle = partial(_obstacle, model, given)
    layout, changes = read_call(given, tokens, traits, history, Refusals(is_replayed), obstacle)
    is_mapped = layout.padding is not None and is_vmapped(layout.padding)
    if traits.has_attention and (layout.documents is not None or is_mapped):
        changes |= softmax_arguments(model, given | changes, layout.documents)
    if not takes_keywords(model):  # its layers then read the mask themselves
        changes = {name: x for name, x in changes.items() if name in model._linattn_parameters}
        return replace_arguments(model._linattn_parameters, args, kwargs, changes)
    args, kwargs = replace_arguments(model._linattn_parameters, args, kwargs, changes)
    # A convolution left alone would refuse the marks, and offsets would overrule a padding mask.
    kept = {name: x for name, x in kwargs.items() if name not in _READ or name in changes}
    return args, kept | {LAYOUT: layout}


def _obstacle(model: Any, given: dict[str, Any], is_padded: bool) -> str | None:
    """Why the model could not keep documents apart in this call."""
    if records_past(find_cache(given), model._linattn_layer_idx):
        return RECORDS
    if not takes_keywords(model):
        return no_keywords(model)
    return model._linattn_convolution_left or softmax_obstacle(model, given, is_padded)
