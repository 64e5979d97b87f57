"""Makes sure that all ranks make the same call, before they exchange states.

A collective on tensors of different sizes aborts the process, and different options give wrong
results silently. So the ranks first gather a vector of fixed size that describes each one's call.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from linattn._core.checks import is_capturing, refuse_if
from linattn._core.in_place import needs_gradient
from linattn._core.torch_private import is_sharded
from linattn._ops.features import FeatureMap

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


def describe(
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
        _describe_map(feature_map, query.device),
        normalize,
        float(eps),
        default_scale if scale is None else float(scale),
        _describe_decay(log_decay),
        beta is not None,
        needs_gradient(key, value, log_decay, beta),
    ]


def _describe_map(feature_map: FeatureMap, device: torch.device) -> str | Tensor:
    """A module's sharded weights are left out: each rank holds another part of the same ones."""
    if isinstance(feature_map, str):
        return feature_map
    if not isinstance(feature_map, nn.Module):
        return "a callable"
    tensors = [*feature_map.parameters(), *feature_map.buffers()]
    whole = [x for x in tensors if x.device == device and not is_sharded(x)]
    return _checksum_of_values(whole) if whole else "a callable"


def _describe_decay(log_decay: Tensor | None) -> int | Tensor:
    if log_decay is None:
        return 0
    return _checksum_of_values([log_decay]) if log_decay.dim() == 1 else log_decay.dim()


def require_agreement(call: list[Any], device: torch.device, group: Any) -> Tensor | None:
    """Raise on every rank unless all describe the same call. It waits for a GPU.

    A CUDA graph cannot raise. While one is captured, this returns whether the ranks differ.
    """
    local = torch.stack([_on_device(x, device) for x in call])
    calls = gather(local, group)
    if is_capturing(calls):
        return (calls != local).any()
    if torch.compiler.is_compiling():
        message = "linattn: all ranks must have the same options, and shapes but for the length"
        refuse_if(calls != local, message)
    elif not calls.is_meta:
        _compare(call, calls.cpu(), dist.get_rank(group))
    return None


def _on_device(field: Any, device: torch.device) -> Tensor:
    """Filled on the device, since a CUDA graph cannot capture a copy from a list."""
    if isinstance(field, Tensor):
        return field
    number = _checksum(field) if isinstance(field, str) else field
    return torch.full([], number, dtype=torch.float64, device=device)


def _compare(call: list[Any], calls: Tensor, rank: int) -> None:
    if refused := calls[:, 0].isnan().nonzero()[:, 0].tolist():
        raise ValueError(f"linattn: rank {refused[0]} refused its arguments; its error says why")
    if differences := (calls != calls[rank]).T.nonzero().tolist():
        field, other = differences[0]
        own = "" if isinstance(call[field], Tensor) else f", which has {call[field]}"
        raise ValueError(
            f"linattn: {_FIELDS[field]} must be the same on every rank, but rank {other} differs "
            f"from rank {rank}{own}"
        )


def report_refusal(tokens: Sequence[object], group: Any) -> None:
    """Take part in the others' :func:`require_agreement`, so that they raise instead of waiting."""
    device = next((x.device for x in tokens if isinstance(x, Tensor)), None)
    gather(torch.full([len(_FIELDS)], torch.nan, dtype=torch.float64, device=device), group)


def gather(x: Tensor, group: Any) -> Tensor:
    """``[ranks, *x.shape]``."""
    gathered = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(gathered), x.contiguous(), group)
    return gathered


def _checksum(name: str) -> int:
    """The same in every process, unlike ``hash``, and exact in float64."""
    return sum(ord(letter) * 131**place for place, letter in enumerate(name)) % (2**53 - 111)


def _checksum_of_values(tensors: list[Tensor]) -> Tensor:
    """A negative float64 scalar, so unlike any other field's value. It sums the values' bits as
    integers, which gives the same result in any order."""
    bits = torch.cat([x.detach().float().flatten() for x in tensors]).view(torch.int32).long()
    places = torch.arange(bits.size(0), device=bits.device)
    return -1 - ((bits * (2 * places + 1)).sum() % 2**52).double()
