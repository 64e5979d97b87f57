"""Linear attention over the tokens of all ranks, which exchange only their states."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from linattn._core.checks import check_constants
from linattn._core.dtypes import autocast, autocast_dtype, autocast_gates
from linattn._core.kinds import check_optional_tensors, check_tensors
from linattn._ops.features import FeatureMap, exponential_arguments, is_exponential, plain_arguments
from linattn.distributed import _ranks


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    is_causal: bool = False,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    """This rank's part of :func:`linattn.linear_attention` over all ranks' tokens, in rank order.

    The tensors and the output have that function's shapes, with this rank's share of the tokens
    for T. The shares may have any lengths, 0 included; all else must be the same on every rank of
    ``group``.

    The ranks first compare their shapes, options and shared weights. Then each sums its own state,
    they gather those sums, and all read side by side. The backward pass gathers too, so either all
    ranks run it or none. With ``beta``, each rank's sum comes with the K by K matrix by which
    its tokens multiply the state before them.

    Raises:
        ValueError: on every rank if they disagree, and on the others if one refuses its arguments.
    """
    if dist.get_rank(group) < 0:
        raise ValueError(f"linattn: group must include this process, rank {dist.get_rank()}")
    try:
        check_tensors(query=query, key=key, value=value)
        check_optional_tensors(key_padding_mask=key_padding_mask, log_decay=log_decay, beta=beta)
        check_constants(eps=eps, scale=scale)
        dtype = autocast_dtype(value)
        options: dict[str, Any] = {
            "feature_map": feature_map,
            "normalize": normalize,
            "eps": eps,
            "scale": scale,
        }
        options |= {"key_padding_mask": key_padding_mask, "log_decay": log_decay, "beta": beta}
        if is_exponential(feature_map):
            tokens, options = exponential_arguments(query, key, value, options)
        else:
            q, k, options["feature_map"] = plain_arguments(
                query, key, feature_map, key_padding_mask, None
            )
            tokens = (autocast(q), autocast(k), autocast(value))  # as the public operator would
            options |= {"log_decay": autocast_gates(log_decay), "beta": autocast_gates(beta)}
        per_key = {name: options.pop(name) for name in ("key_padding_mask", "log_decay", "beta")}
        _check(*tokens, is_causal, options, per_key)
    except Exception:  # the other ranks are waiting to compare
        _ranks.report_refusal([query, key, value], group)
        raise
    call = _ranks.describe(
        *tokens, dtype, is_causal, feature_map, normalize, eps, scale, log_decay, beta
    )
    differ = _ranks.require_agreement(call, query.device, group)
    out = _attend(*tokens, is_causal, options, per_key, group).to(dtype)
    return out if differ is None else out.masked_fill(differ, torch.nan)


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    options: dict[str, Any],
    per_key: dict[str, Tensor | None],
) -> None:
    """The call on shapes alone, so that a bad argument raises before the states are exchanged."""
    given = {"query": query, "key": key, "value": value} | per_key
    tensors = {name: x for name, x in given.items() if x is not None}
    for name, x in tensors.items():
        if x.device != query.device:
            raise ValueError(
                f"linattn: {name} must be on query's device, {query.device}, got {x.device}"
            )
    shapes = {name: x.to("meta") for name, x in tensors.items()}
    torch.ops.linattn.linear_attention(**shapes, is_causal=is_causal, **options)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    options: dict[str, Any],
    per_key: dict[str, Tensor | None],
    group: Any,
) -> Tensor:
    forward, normalize = torch.ops.linattn._forward, options["normalize"]
    log_decay, mask = per_key["log_decay"], per_key["key_padding_mask"]
    # The first call sums this rank's tokens into a state, and its output is dropped. With gates it
    # must be causal, which needs a query for each key, so it gets zeros.
    is_delta_rule = per_key["beta"] is not None
    gated = is_delta_rule or log_decay is not None
    no_query = key.new_zeros(()).expand_as(key) if gated else query[:, :, :0]
    _, kv, z, _ = forward(no_query, key, value, True, is_causal=gated, **options, **per_key)
    local = torch.cat([kv, z[..., None]], 3) if normalize else kv
    if is_delta_rule:  # the transition is what becomes of the identity if all values are 0
        size = key.size(3)
        zeros = value.new_zeros(()).expand(*value.shape[:3], size)
        identity = torch.eye(size, dtype=kv.dtype, device=kv.device).expand(*kv.shape[:3], size)
        transition = forward(
            no_query, key, zeros, True, identity, z.detach(), True, **options, **per_key
        )[1]
    else:
        transition = _summed_log_decay(log_decay, mask, key, local).exp()
    before = _Exchange.apply(local, transition, is_causal, group)
    kv, z = (before[..., :-1], before[..., -1]) if normalize else (before, z.detach())
    if not is_causal:  # the state already holds this rank's keys
        key, value, per_key = key[:, :, :0].detach(), value[:, :, :0].detach(), {}
    return forward(query, key, value, False, kv, z, is_causal, **options, **per_key)[0]


def _summed_log_decay(
    log_decay: Tensor | None, mask: Tensor | None, key: Tensor, state: Tensor
) -> Tensor:
    """The sum over this rank's tokens, ``[B, H, K, 1]``, or ``[B, H, K, 0]`` without decay."""
    if log_decay is None:
        return state.detach()[..., :0]
    gates = log_decay[None, :, None] if log_decay.dim() == 1 else log_decay
    gates = gates[..., None] if gates.dim() == 3 else gates
    gates = gates.expand(key.size(0), -1, key.size(2), -1)
    if mask is not None:
        gates = gates.masked_fill(mask[:, None, :, None], 0)
    return gates.sum(2, dtype=state.dtype).expand(state.shape[:3])[..., None]


class _Exchange(torch.autograd.Function):
    """The state that this rank starts from: that of the ranks before it, or of all.

    A rank takes the state S before it to ``transition·S + local``. The transition is a matrix, a
    column that stands for a diagonal one, or empty for the identity.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, transition: Tensor, is_causal: bool, group: Any) -> Tensor:
        rank, width = dist.get_rank(group), local.size(3)
        gathered = _ranks.gather(torch.cat([local, transition], 3), group)
        states, transitions = gathered[..., :width], gathered[..., width:].clone()
        ctx.is_causal, ctx.group = is_causal, group
        before = _fold(states[:rank], transitions[:rank]) if is_causal else states.sum(0)
        ctx.save_for_backward(transitions, before if transition.size(3) else None)
        return before

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (transitions, before), rank = ctx.saved_tensors, dist.get_rank(ctx.group)
        grads = _ranks.gather(grad, ctx.group)
        if not ctx.is_causal:
            return grads.sum(0), None, None, None
        are_matrices = transitions.size(4) > 1
        later = (transitions.mT if are_matrices else transitions)[rank + 1 :]
        after = _fold(grads[rank + 1 :].flip(0), later.flip(0))
        if before is None:
            return after, None, None, None
        if are_matrices:
            return after, _product(after, before.mT), None, None
        return after, (after * before).sum(3, keepdim=True), None, None


def _fold(states: Tensor, transitions: Tensor) -> Tensor:
    """``S ← transition·S + state`` for each rank along dimension 0, from S = 0."""
    if transitions.size(4) == 0:
        return states.sum(0)
    are_matrices = transitions.size(4) > 1
    multiply = _product if are_matrices else torch.mul
    total = states.new_zeros(states.shape[1:])
    for state, transition in zip(states, transitions, strict=True):
        # A transition that expands may have overflowed, but it still takes 0 to 0.
        is_zero = (total == 0).all(2, keepdim=True) if are_matrices else total == 0
        total = multiply(transition, total).masked_fill(is_zero, 0) + state
    return total


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In float64, which neither autocast nor a setting for tf32 rounds."""
    return (a.double() @ b.double()).to(a.dtype)
