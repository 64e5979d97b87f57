"""The two things that ranks exchange, with their gradients: states, and a few tokens.

The backward pass of each is a collective too. So every rank's output must depend on the result in
autograd's graph, even on the first rank, where it is all zeros.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from linattn.distributed._ranks import gather
from linattn.distributed._slices import Slice


def state_before(part: Slice, local: Tensor, transition: Tensor | None = None) -> Tensor:
    """The state that this rank starts from, ``[B, H, K, V]``.

    A rank takes the state S before it to ``transition·S + local``. The transition is a matrix, a
    column that stands for a diagonal one, or None for the identity.
    """
    transition = local.detach()[..., :0] if transition is None else transition
    return _Exchange.apply(local, transition, part.earlier, part.later, part.group)


def sum_of_states(local: Tensor, group: Any) -> Tensor:
    """The sum of all ranks' states, ``[B, H, K, V]``."""
    every = (0, dist.get_world_size(group))
    return _Exchange.apply(local, local.detach()[..., :0], every, every, group)


def tokens_before(
    part: Slice, tensors: list[Tensor], mask: Tensor | None, *, first: int = 0, last: int
) -> tuple[list[Tensor], Tensor]:
    """The ``first`` and the ``last`` tokens that earlier ranks have of the sequence that this rank
    continues, not counting ignored ones. They may come from several ranks.

    The tensors are ``[B, T, C]``, in one dtype. Each result is ``[B, first + last, C]``, in order,
    and the mask beside them is True for the rows that no token fills.
    """
    tensors = [part.handed_on(x) for x in tensors]
    like = tensors[0]
    kept = (
        like.new_ones(like.shape[:2], dtype=torch.bool) if mask is None else ~part.handed_on(mask)
    )
    ends, filled = _ends(tensors, kept, first, last)
    gathered = _Gather.apply(torch.cat([*ends, filled[..., None].to(like.dtype)], 2), part.group)
    earlier = gathered[slice(*part.earlier)].transpose(0, 1).flatten(1, 2)
    *tensors, flags = earlier.split([*(x.size(2) for x in tensors), 1], 2)
    ends, filled = _ends(tensors, flags[..., 0] != 0, first, last)
    return ends, ~filled


def _ends(
    tensors: list[Tensor], kept: Tensor, first: int, last: int
) -> tuple[list[Tensor], Tensor]:
    """Each row's ``first`` and ``last`` kept tokens, none twice, and which places they fill."""
    if kept.size(1) == 0:  # gather needs a token to point at
        tensors, kept = [pad(x, (0, 0, 0, 1)) for x in tensors], pad(kept, (0, 1))
    counts = kept.cumsum(1)
    total, places = counts[:, -1:], torch.arange(first + last, device=kept.device)
    ordinals = places + (places >= first) * (total - first - last).clamp(min=0)
    index = torch.searchsorted(counts, ordinals + 1).clamp(max=kept.size(1) - 1)[..., None]
    filled = ordinals < total
    ends = [x.gather(1, index.expand(-1, -1, x.size(2))) for x in tensors]
    return [x.masked_fill(~filled[..., None], 0) for x in ends], filled


class _Gather(torch.autograd.Function):
    """Every rank's tensor, stacked."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return gather(x, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None


class _Exchange(torch.autograd.Function):
    """Folds the states of the range of ranks ``earlier``. Those in ``later`` fold in this rank's.

    A transition without columns is the identity.
    """

    @staticmethod
    def forward(
        ctx: Any,
        local: Tensor,
        transition: Tensor,
        earlier: tuple[int, int],
        later: tuple[int, int],
        group: Any,
    ) -> Tensor:
        width, ranks = local.size(3), slice(*earlier)
        gathered = gather(torch.cat([local, transition], 3), group)
        states, transitions = gathered[..., :width], gathered[..., width:]
        before = _fold(states[ranks], transitions[ranks])
        ctx.later, ctx.group = later, group
        ctx.save_for_backward(
            transitions[slice(*later)].clone(), before if transition.size(3) else None
        )
        return before

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        transitions, before = ctx.saved_tensors
        grads = gather(grad, ctx.group)[slice(*ctx.later)]
        are_matrices = transitions.size(4) > 1
        after = _fold(grads.flip(0), (transitions.mT if are_matrices else transitions).flip(0))
        if before is None:
            of_transition = None
        elif are_matrices:
            of_transition = _product(after, before.mT)
        else:
            of_transition = (after * before).sum(3, keepdim=True)
        return after, of_transition, None, None, None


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
