"""Reads a call once, into the ``Layout`` that its layers use and arguments that agree with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.checks import has_values, is_vmapped, may_be_any
from linattn._core.documents import Documents

from .caches import find_cache
from .continuing import FILLED, check_continues, next_history, read_past, with_flaw
from .documents import read_marks, refusal, starts_within
from .history import History, without_tensors
from .limits import check_gaps, check_rotation, check_router_loss
from .masks import Keys, read_mask
from .positions import Counting, next_shift, own_positions, without_counted
from .refusals import Refusals
from .traits import Traits

LAYOUT = "linattn_layout"  # the keyword that carries it from a model to its layers


class Layout(NamedTuple):
    """Where the tokens of a ``[B, T]`` call stand. As a tuple, it is moved by a ``device_map``."""

    padding: Tensor | None  # [B, T], True = ignore
    documents: Documents | None  # None if each row is one
    history: History | None = None  # for the layers to note on the cache
    continues: bool = False  # from a cache that holds tokens
    is_refused: Tensor | None = None  # in a CUDA graph, which cannot raise


def read_call(
    given: dict[str, Any],
    tokens: Tensor,
    traits: Traits,
    history: History,
    refusals: Refusals,
    obstacle: Callable[[bool], str | None],
) -> tuple[Layout, dict[str, Any]]:
    """The layout of a call with the arguments ``given``, on ``[B, T, ...]`` tokens.

    Also returns the arguments to give the model in place of the caller's: a mask of booleans, and
    positions that count neither padding nor other documents. ``obstacle(is_padded)`` says why the
    model could not keep documents apart in this call, or returns None.
    """
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    cached = history.length if traits.has_attention else None
    keys = read_mask(mask, tokens, cached, traits.window if traits.only_slides else None, refusals)
    past = read_past(given, tokens, keys, traits, history, refusals)
    marks = read_marks(given, tokens)
    if keys is None and not marks and (history.is_empty or not traits.has_attention):
        plain = Layout(None, None, next_history(history, past, tokens.size(1)))
        return plain, {} if traits.has_attention or mask is None else {"attention_mask": None}

    # Padding, and how many tokens of its row precede each token.
    is_token = _own_tokens(keys, tokens)
    padding = ~is_token if keys is not None and may_be_any(~is_token) else None
    counts = None if past.count is None else past.count + is_token.cumsum(1) - is_token.long()
    counting = None
    if counts is not None and positions is not None:
        positions = positions.to(tokens.device)
        if _may_be_counted(positions, counts, keys, marks, traits, history):
            whole = keys if past.is_in_mask else None
            counting = Counting.of_call(is_token, _cached_columns(history), whole, mask)
            marks = without_counted(marks, positions, counts, counting)

    # Documents, within which the tokens are counted anew.
    if not history.is_empty:
        check_continues(marks, is_token, past, traits, history, refusals)
    documents, shift, starts = None, None, _find_starts(marks, is_token, keys)
    if starts is not None and may_be_any(starts):
        reason = FILLED if not history.is_empty else _obstacle(starts, marks, mask)
        if reason := reason or obstacle(padding is not None):
            refusals.check(starts, refusal(reason))
        elif not starts.is_meta:
            documents = Documents.starting_at(starts)
            counts = documents.positions(padding)
            shift = next_shift(counts[None], is_token.cumsum(1) - 1, is_token, history)
    if keys is not None:
        check_gaps(keys, counts, traits, refusals)
        check_router_loss(traits.config, given, keys, refusals)

    # The mask and the positions for the model.
    changes = _mask_changes(given, is_token, padding, keys, traits, history)
    if traits.has_attention and counts is not None:
        is_numbered = keys is not None and keys.starts is not None
        counts = counts if padding is None else counts * is_token
        positions = own_positions(
            positions, counts, counting, history, traits.first_position, is_numbered
        )
        check_rotation(traits.config, positions, is_token, documents, refusals)
        shift = next_shift(positions, counts, is_token, history) if positions.dim() == 3 else shift
        changes["position_ids"] = positions

    # What the cache will have read.
    after = next_history(history, past, tokens.size(1), padding, marks.get("seq_idx"), shift)
    if traits.has_attention and documents is not None and starts is not None:
        after = with_flaw(after, starts, "its attention layers hold packed documents")
    elif traits.reads_padding and padding is not None:
        # A model drops the mask of a step, so there even padding on the left is read.
        was_read = is_token.any(1, keepdim=True) | past.has_tokens | (tokens.size(1) == 1)
        flaw = f"{traits.reads_padding}, and its state holds padding"
        after = with_flaw(after, padding[:, -1:] & was_read, flaw)
    after = without_tensors(after) if refusals.is_replayed else after
    return Layout(padding, documents, after, not history.is_empty, refusals.gathered), changes


def _own_tokens(keys: Keys | None, tokens: Tensor) -> Tensor:
    """``[B, T]``: which of the call's tokens are not padding."""
    if keys is None:
        return torch.ones(tokens.size(0), tokens.size(1), dtype=torch.bool, device=tokens.device)
    return keys.of_call(keys.is_token)


def _may_be_counted(
    positions: Tensor,
    counts: Tensor,
    keys: Keys | None,
    marks: dict[str, Tensor],
    traits: Traits,
    history: History,
) -> bool:
    """False if the given positions can stand, which spares most decode steps a closer look."""
    if traits.first_position != 0:
        return True
    if keys is None and len(marks) == 1 and positions.dim() < 3:
        return False
    if history.is_empty:
        return True
    return may_be_any(positions != (counts if history.shift is None else counts + history.shift))


def _cached_columns(history: History) -> Any:
    return 0 if history.length is None else history.length


def _find_starts(marks: dict[str, Tensor], is_token: Tensor, keys: Keys | None) -> Tensor | None:
    """``[B, T]``: the tokens that follow one of another document. None if nothing marks any."""
    in_mask = None if keys is None else keys.starts
    if not marks or is_token.size(1) == 1:
        return in_mask
    starts = starts_within(marks, is_token)
    return starts if in_mask is None else starts | in_mask


def _obstacle(starts: Tensor, marks: dict[str, Tensor], mask: Any) -> str | None:
    """Why no model could keep documents apart in this call."""
    if isinstance(mask, dict):
        return "attention_mask is not a tensor"
    if is_vmapped(starts):
        return "torch.vmap maps over their boundaries"
    # Otherwise every graph with a mask would have to run its batch as packed documents.
    if not has_values(starts) and not marks and len(mask.shape) == 2:
        return "a compiled or traced call needs position_ids, seq_idx or cu_seq_lens_q for that"
    return None


def _mask_changes(
    given: dict[str, Any],
    is_token: Tensor,
    padding: Tensor | None,
    keys: Keys | None,
    traits: Traits,
    history: History,
) -> dict[str, Any]:
    """Layers multiply by the mask's values, and ignore a 4-D one unless they are softmax layers."""
    mask: Any = given.get("attention_mask")
    own = None if padding is None else is_token
    if isinstance(mask, dict):
        return {"attention_mask": mask | {"linear_attention": own}}
    if not traits.has_attention:
        # transformers reads a mask's values, which vmap forbids. Our kernels need no zeros.
        return {
            "attention_mask": None if is_vmapped(is_token) and not traits.reads_padding else own
        }
    if keys is None:
        # With neither a mask nor a cache, transformers takes a jump in positions for a boundary.
        positions: Any = given.get("position_ids")
        is_bare = mask is None and positions is not None and find_cache(given) is None
        may_jump = is_bare and (not has_values(positions) or bool((positions.diff() != 1).any()))
        return {"attention_mask": is_token} if may_jump else {}
    if not isinstance(history.length, int):
        return {"attention_mask": keys.is_token} if len(mask.shape) == 2 else {}
    width = history.length + is_token.size(1)
    known = keys.is_token[:, :width]
    return {"attention_mask": pad(known, (width - known.size(1), 0))}
