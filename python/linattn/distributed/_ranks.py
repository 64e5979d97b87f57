"""Makes sure that all ranks make the same call, before they exchange states.

A collective on tensors of different sizes aborts the process, and different options give wrong
results silently. So the ranks first gather a vector of fixed size that describes each one's call.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from linattn._core.checks import is_capturing, refuse_if
from linattn._core.torch_private import is_sharded
from linattn._ops.features import FeatureMap


def check_member(group: Any) -> None:
    if dist.get_rank(group) < 0:
        raise ValueError(f"linattn: group must include this process, rank {dist.get_rank()}")


def whole_tensors(tensors: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """Those that ranks can compare. Of a sharded one, each rank holds another part."""
    return [x for x in tensors if x.device == device and not is_sharded(x)]


def describe_map(feature_map: FeatureMap, device: torch.device) -> str | Tensor:
    """A feature map's name, or the checksum of its weights."""
    if isinstance(feature_map, str):
        return feature_map
    if not isinstance(feature_map, nn.Module):
        return "a callable"
    whole = whole_tensors([*feature_map.parameters(), *feature_map.buffers()], device)
    return checksum_of_values(whole) if whole else "a callable"


def require_agreement(
    fields: Sequence[str], call: list[Any], device: torch.device, group: Any
) -> Tensor | None:
    """Raise on every rank unless all describe the same call. It waits for a GPU.

    ``call`` has a number, a string or a checksum for each of the names in ``fields``.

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
        _compare(fields, call, calls.cpu(), dist.get_rank(group))
    return None


def _on_device(field: Any, device: torch.device) -> Tensor:
    """Filled on the device, since a CUDA graph cannot capture a copy from a list."""
    if isinstance(field, Tensor):
        return field
    number = _checksum(field) if isinstance(field, str) else field
    return torch.full([], number, dtype=torch.float64, device=device)


def _compare(fields: Sequence[str], call: list[Any], calls: Tensor, rank: int) -> None:
    if refused := calls[:, 0].isnan().nonzero()[:, 0].tolist():
        raise ValueError(f"linattn: rank {refused[0]} refused its arguments; its error says why")
    if differences := (calls != calls[rank]).T.nonzero().tolist():
        field, other = differences[0]
        own = "" if isinstance(call[field], Tensor) else f", which has {call[field]}"
        raise ValueError(
            f"linattn: {fields[field]} must be the same on every rank, but rank {other} differs "
            f"from rank {rank}{own}"
        )


def report_refusal(fields: Sequence[str], device: torch.device | None, group: Any) -> None:
    """Take part in the others' :func:`require_agreement`, so that they raise instead of waiting."""
    gather(torch.full([len(fields)], torch.nan, dtype=torch.float64, device=device), group)


def gather(x: Tensor, group: Any) -> Tensor:
    """``[ranks, *x.shape]``."""
    gathered = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(gathered), x.contiguous(), group)
    return gathered


def _checksum(name: str) -> int:
    """The same in every process, unlike ``hash``, and exact in float64."""
    return sum(ord(letter) * 131**place for place, letter in enumerate(name)) % (2**53 - 111)


def checksum_of_text(thing: object, device: torch.device) -> Tensor:
    """The checksum of a ``repr`` of any length, as a float64 scalar."""
    return _on_device(zlib.crc32(repr(thing).encode()), device)


def checksum_of_values(tensors: list[Tensor]) -> Tensor:
    """A negative float64 scalar, so unlike any other field's value. It sums the values' bits as
    integers, which gives the same result in any order."""
    bits = torch.cat([x.detach().float().flatten() for x in tensors]).view(torch.int32).long()
    places = torch.arange(bits.size(0), device=bits.device)
    return -1 - ((bits * (2 * places + 1)).sum() % 2**52).double()
