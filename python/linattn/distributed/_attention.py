"""Linear attention over the tokens of all ranks, which exchange only their states."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from linattn._core.checks import check_constants
from linattn._core.dtypes import autocast, autocast_dtype, autocast_gates
from linattn._core.in_place import needs_gradient
from linattn._core.kinds import check_optional_tensors, check_tensors
from linattn._ops.features import FeatureMap, exponential_arguments, is_exponential, plain_arguments
from linattn.distributed import _ranks
from linattn.distributed._exchange import state_before, sum_of_states
from linattn.distributed._slices import Slice

_FIELDS = (
    "the batch size",
    "the number of query heads",
    "the number of key heads",
    "the number of value heads",
    "the number of features",
    "the size of a value",
    "the dtype",
    "is_causal",
    "the weights and the kind of feature_map",
    "normalize",
    "eps",
    "scale",
    "the constant values and the number of dimensions of log_decay",
    "whether there is a beta",
    "whether key, value or a gate requires a gradient",  # if so, the backward pass gathers
)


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
    _ranks.check_member(group)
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
        tokens, options, per_key = operands(query, key, value, options, None)
        _check(*tokens, is_causal, options, per_key)
    except Exception:  # the other ranks are waiting to compare
        device = next((x.device for x in (query, key, value) if isinstance(x, Tensor)), None)
        _ranks.report_refusal(_FIELDS, device, group)
        raise
    call = _describe(*tokens, dtype, is_causal, feature_map, normalize, eps, scale, log_decay, beta)
    differ = _ranks.require_agreement(_FIELDS, call, query.device, group)
    out = attend(*tokens, is_causal, options, per_key, Slice.of_one_sequence(group)).to(dtype)
    return out if differ is None else out.masked_fill(differ, torch.nan)


def operands(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], cu_seqlens: Tensor | None
) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any], dict[str, Tensor | None]]:
    """The tokens, the options and the tensors per key, after autocast and a callable φ."""
    if is_exponential(options["feature_map"]):
        packed = options | {"cu_seqlens": cu_seqlens}
        tokens, options = exponential_arguments(query, key, value, packed)
        del options["cu_seqlens"]
    else:
        q, k, name = plain_arguments(
            query, key, options["feature_map"], options["key_padding_mask"], cu_seqlens
        )
        tokens = (autocast(q), autocast(k), autocast(value))  # as the public operator would
        gates = {gate: autocast_gates(options[gate]) for gate in ("log_decay", "beta")}
        options = options | gates | {"feature_map": name}
    per_key = {name: options.pop(name) for name in ("key_padding_mask", "log_decay", "beta")}
    return tokens, options, per_key


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dtype: torch.dtype,
    is_causal: bool,
    feature_map: FeatureMap,
    normalize: bool,
    eps: float,
    scale: float | None,
    log_decay: Tensor | None,
    beta: Tensor | None,
) -> list[Any]:
    """A number, a string or a checksum in a tensor, for each of ``_FIELDS``. Query and key come
    after a callable φ."""
    default_scale = 1.0 if normalize else key.size(3) ** -0.5
    return [
        query.size(0),
        query.size(1),
        key.size(1),
        value.size(1),
        key.size(3),
        value.size(3),
        str(dtype),
        is_causal,
        _ranks.describe_map(feature_map, query.device),
        normalize,
        float(eps),
        default_scale if scale is None else float(scale),
        _describe_decay(log_decay),
        beta is not None,
        needs_gradient(key, value, log_decay, beta),
    ]


def _describe_decay(log_decay: Tensor | None) -> int | Tensor:
    if log_decay is None:
        return 0
    return _ranks.checksum_of_values([log_decay]) if log_decay.dim() == 1 else log_decay.dim()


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


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    options: dict[str, Any],
    per_key: dict[str, Tensor | None],
    part: Slice,
) -> Tensor:
    """This rank's output, from :func:`operands` that all ranks have agreed on."""
    own = {
        name: part.handed_on(x, 1 if name == "key_padding_mask" else 2)
        for name, x in per_key.items()
    }
    own_key, own_value = part.handed_on(key, 2), part.handed_on(value, 2)
    local, transition = summarize(query, own_key, own_value, options, own)
    if is_causal:
        before = part.with_later_sequences(state_before(part, local, transition))
    else:  # the state then holds this rank's keys too
        before = sum_of_states(local, part.group)
        key, value, per_key = key[:, :, :0].detach(), value[:, :, :0].detach(), {}
    if options["normalize"]:
        kv, z = before[..., :-1], before[..., -1]
    else:
        kv, z = before, before.new_zeros(*before.shape[:2], 0)
    options = options | per_key | {"cu_seqlens": part.cu_seqlens}
    return torch.ops.linattn._forward(query, key, value, False, kv, z, is_causal, **options)[0]


def summarize(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    per_key: dict[str, Tensor | None],
) -> tuple[Tensor, Tensor | None]:
    """The state that these tokens give from zero, with z as a last column, and their transition."""
    forward, log_decay = torch.ops.linattn._forward, per_key["log_decay"]
    # The outputs are dropped. With gates the call must be causal, which needs a query for each key,
    # so it gets zeros.
    is_delta_rule = per_key["beta"] is not None
    gated = is_delta_rule or log_decay is not None
    no_query = key.new_zeros(()).expand_as(key) if gated else query[:, :, :0]
    _, kv, z, _ = forward(no_query, key, value, True, is_causal=gated, **options, **per_key)
    local = torch.cat([kv, z[..., None]], 3) if options["normalize"] else kv
    if is_delta_rule:  # the transition is what becomes of the identity if all values are 0
        size = key.size(3)
        zeros = value.new_zeros(()).expand(*value.shape[:3], size)
        identity = torch.eye(size, dtype=kv.dtype, device=kv.device).expand(*kv.shape[:3], size)
        result = forward(
            no_query, key, zeros, True, identity, z.detach(), True, **options, **per_key
        )
        return local, result[1]
    if log_decay is None:
        return local, None
    return local, _summed_log_decay(log_decay, per_key["key_padding_mask"], key, local).exp()


def _summed_log_decay(log_decay: Tensor, mask: Tensor | None, key: Tensor, state: Tensor) -> Tensor:
    """The sum over this rank's tokens, ``[B, H, K, 1]``."""
    gates = log_decay[None, :, None] if log_decay.dim() == 1 else log_decay
    gates = gates[..., None] if gates.dim() == 3 else gates
    gates = gates.expand(key.size(0), -1, key.size(2), -1)
    if mask is not None:
        gates = gates.masked_fill(mask[:, None, :, None], 0)
    return gates.sum(2, dtype=state.dtype).expand(state.shape[:3])[..., None]
