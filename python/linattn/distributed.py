"""One long sequence spread over the ranks of ``torch.distributed``."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from linattn._functional import FeatureMap, map_features
from linattn._transforms import autocast

__all__ = ["linear_attention"]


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
) -> Tensor:
    """This rank's part of :func:`linattn.linear_attention` over all ranks' tokens, in rank order.

    Slices may have any lengths, 0 included; all else must be the same on every rank of ``group``.
    Each rank sums its own state, the ranks gather those sums, and all read side by side. The
    backward pass gathers too, so either all ranks run it or none.
    """
    if dist.get_rank(group) < 0:
        raise ValueError(f"linattn: group must include this process, rank {dist.get_rank()}")
    query, key, fused = map_features(query, key, feature_map, key_padding_mask, None)
    query, key, value = map(autocast, (query, key, value))
    options = {"feature_map": fused, "normalize": normalize, "eps": eps, "scale": scale}
    # The call on shapes alone, so that a bad argument raises before any exchange.
    on_meta = [None if x is None else x.to("meta") for x in (query, key, value, key_padding_mask)]
    torch.ops.linattn.linear_attention(
        *on_meta[:3], is_causal, **options, key_padding_mask=on_meta[3]
    )

    forward = torch.ops.linattn._forward
    _, kv, z, _ = forward(
        query[:, :, :0], key, value, True, **options, key_padding_mask=key_padding_mask
    )
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    seen, seeing = (range(rank), range(rank + 1, ranks)) if is_causal else (range(ranks),) * 2
    flat = _SumOverRanks.apply(torch.cat([kv.flatten(), z.flatten()]), seen, seeing, group)
    kv, z = flat[: kv.numel()].view_as(kv), flat[kv.numel() :].view_as(z)
    if not is_causal:  # the state already holds this rank's keys
        key, value, key_padding_mask = key[:, :, :0].detach(), value[:, :, :0].detach(), None
    return forward(
        query, key, value, False, kv, z, is_causal, **options, key_padding_mask=key_padding_mask
    )[0]


class _SumOverRanks(torch.autograd.Function):
    """The sum of ``x`` over the ranks ``seen``. ``seeing`` are the ranks that sum ours."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seen: range, seeing: range, group: Any) -> Tensor:
        ctx.transposed = (seeing, seen, group)
        gathered = x.new_empty(dist.get_world_size(group), x.numel())
        dist.all_gather(list(gathered), x.contiguous(), group)
        return gathered[seen.start : seen.stop].sum(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _SumOverRanks.apply(grads[0], *ctx.transposed), None, None, None
