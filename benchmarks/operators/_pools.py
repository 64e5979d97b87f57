"""Recurrences that step on a pool of states, with the checks of their outputs and rows.

Tokens are indexed [B, T, H, ...], and weights [H].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

import linattn
from harness.problem import BOUNDS, Check
from linattn import models, reference
from operators._rules import USUAL_DECAY

Tensors = Sequence[Tensor]


class Recurrence(NamedTuple):
    """A named model at the sizes of a real one."""

    heads: int
    matrix: tuple[int, int]  # a head's state
    draw: Callable[..., list[Tensor]]  # the operands for B,T,H, a decay, and the tokens' placement
    step: Callable[..., Tensor]  # takes the operands, and then the parts of the pool
    exact: Callable[..., tuple[Tensor, Any]]  # the same; the output and the state's matrices
    has_normaliser: bool = False


def delta_operands(shape: tuple[int, ...], decay: float, **like: Any) -> list[Tensor]:
    q, k, v = torch.randn(3, *shape, 128, **like)
    g, beta = torch.rand(2, *shape, device=q.device)
    return [q, normalize(k, dim=3), v, -decay * g, beta]


def exact_delta(*operands: Any) -> tuple[Tensor, Any]:
    q, k, v, g, beta, state = operands
    return reference.gated_delta_rule(q, k, v, g, beta, None, state, True)


def ssd_operands(shape: tuple[int, ...], decay: float, **like: Any) -> list[Tensor]:
    x, (B, C) = torch.randn(*shape, 64, **like), torch.randn(2, *shape[:2], 1, 128, **like)
    dt, A = torch.rand(shape, device=x.device), torch.full(shape[2:], -decay, device=x.device)
    return [x, dt, A, B, C]


def exact_ssd(*operands: Any) -> Any:
    return reference.ssd(*operands[:-1], initial_states=operands[-1], return_final_states=True)


def attention_operands(shape: tuple[int, ...], decay: float, **like: Any) -> list[Tensor]:
    return list(torch.randn(3, *shape, 128, **like))


def attention_step(q: Tensor, k: Tensor, v: Tensor, kv: Tensor, z: Tensor, **more: Any) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return linattn.decode_step(q, k, v, (kv, z), **more).transpose(1, 2)


def exact_attention(q: Tensor, k: Tensor, v: Tensor, kv: Tensor, z: Tensor) -> tuple[Tensor, Any]:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, state = reference.linear_attention_with_state(q, k, v, (kv, z))
    return out.transpose(1, 2), state[0]


RECURRENCES = {
    "gated delta": Recurrence(
        32, (128, 128), delta_operands, models.gated_delta_rule_step, exact_delta
    ),
    "Mamba-2": Recurrence(24, (64, 128), ssd_operands, models.ssd_step, exact_ssd),
    "elu, normalised": Recurrence(
        16, (128, 128), attention_operands, attention_step, exact_attention, has_normaliser=True
    ),
}


class Probe(NamedTuple):
    """What a check looks at: the last head, at some tokens of the batch's last row."""

    times: slice = slice(None)
    read: int = -1  # the pool's row before those tokens, counted as Python does
    written: int = -1  # and after them


@dataclass
class Load:
    """Tokens, and a pool for them."""

    recurrence: Recurrence
    operands: Tensors
    pool: Tensors

    def step(self, **keywords: Any) -> Callable[[], Tensor]:
        """Lists become tensors here, before any timing."""
        for name, x in keywords.items():
            if isinstance(x, list):
                keywords[name] = torch.tensor(x, device=self.pool[0].device)
        return partial(self.recurrence.step, *self.operands, *self.pool, **keywords)

    def on_tokens(self, change: Callable[[Tensor], Tensor]) -> "Load":
        """Other tokens on the same pool."""
        operands = [change(x) if x.dim() > 1 else x for x in self.operands]
        return Load(self.recurrence, operands, self.pool)

    def on_copy(self, dtype: torch.dtype = torch.float32) -> "Load":
        """The same tokens on a copy of the pool."""
        return Load(self.recurrence, self.operands, [x.to(dtype, copy=True) for x in self.pool])

    def check(self, *probes: Probe) -> Check:
        """Compares the output and the written rows with the reference, from the pool as it is."""
        expected = [x for probe in probes for x in self._exact(probe)]

        def select(results: Tensors) -> Tensors:
            return [
                x.cpu()
                for times, _, row in probes
                for x in (results[0][-1:, times, -1:], self.pool[0][row, None, -1:])
            ]

        bound = max(BOUNDS[self.operands[0].dtype], BOUNDS[self.pool[0].dtype])
        return Check(expected, bound, select)

    def _exact(self, probe: Probe) -> tuple[Tensor, Tensor]:
        own = [x[-1:, probe.times, -1:] if x.dim() > 1 else x[-1:] for x in self.operands]
        own += [x[probe.read, None, -1:] for x in self.pool]
        return self.recurrence.exact(*(x.to("cpu", torch.float64) for x in own))


def draw_load(
    name: str,
    shape: tuple[int, ...],
    rows: int,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    decay: float = USUAL_DECAY,
) -> Load:
    """Tokens of ``shape``, B,T,H, and a float32 pool of ``rows`` states."""
    recurrence = RECURRENCES[name]
    pool = [torch.randn(rows, shape[2], *recurrence.matrix, device=device)]
    if recurrence.has_normaliser:
        pool.append(1 + torch.rand(pool[0].shape[:3], device=device))
    return Load(recurrence, recurrence.draw(shape, decay, device=device, dtype=dtype), pool)
