"""The recurrences that weigh each write, beside the call with a decay per token under them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import linattn
from harness.bench import Bench, Shape
from harness.problem import BOUNDS, PASSES, Contender, Problem, as_call
from harness.tables import Ratio, Rows, Table, grid, label, milliseconds

QUICK_SHAPE = (1, 40, 2, 16, 16)
DTYPES = (torch.float32, torch.bfloat16)
LAYOUTS = ("rows", "packed")
DOCUMENTS = 8  # in a packed row


@dataclass(frozen=True)
class Recurrence:
    """A function of ``linattn.models`` that takes q, k, v, and then gates of ``[B, T, H]``."""

    name: str
    shape: Shape  # B, T, H, K, V
    draw_gates: Callable[[Shape], list[Tensor]]
    rank: int = 1  # above 1 it is Mamba-3's MIMO form, beside a call on that many times the tokens

    def __str__(self) -> str:
        return label(self.title(), self.shape)

    def title(self) -> str:
        return f"`{self.name}`" + (f", rank {self.rank}" if self.rank > 1 else "")

    def call(self, library: ModuleType, *inputs: Tensor, **packing: Any) -> Tensor:
        return getattr(library, self.name)(*inputs, **packing)[0]


def mamba3_gates(shape: Shape) -> list[Tensor]:
    """g, dt and lam."""
    return [-0.1 * torch.rand(shape), 0.1 * torch.rand(shape), torch.rand(shape)]


def mlstm_gates(shape: Shape) -> list[Tensor]:
    """i and f, near xLSTM's initial biases. The divisor then stays clear of its maximum's kink."""
    return [torch.randn(shape) - 10, torch.randn(shape) + 4]


RECURRENCES = [
    Recurrence("mamba3", (1, 2048, 24, 128, 64), mamba3_gates),
    Recurrence("mamba3", (1, 512, 24, 128, 64), mamba3_gates, rank=4),
    Recurrence("mlstm", (1, 2048, 16, 64, 128), mlstm_gates),
    Recurrence("mlstm", (1, 2048, 16, 128, 128), mlstm_gates),
    Recurrence("mlstm", (1, 512, 8, 256, 512), mlstm_gates),
]


def with_token_decay(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **packing: Any) -> Tensor:
    return torch.ops.linattn.gated_attention(q, k, v, g, **packing)


def on_cpu(bench: Bench, recurrence: Recurrence, dtype: torch.dtype, layout: str) -> Rows:
    """The reference checks the first head."""
    batch, length, heads, key_dim, value_dim = bench.shape(recurrence.shape, QUICK_SHAPE)
    gates = (batch, length, heads)
    rank = recurrence.rank
    rows = gates if rank == 1 else (batch, length, rank, heads)
    tokens = [torch.randn(*rows, size, dtype=dtype) for size in (key_dim, key_dim, value_dim)]
    packing = {}
    if layout == "packed":
        cuts = torch.randint(length, (DOCUMENTS - 1,)).sort().values.tolist()
        packing["cu_seqlens"] = torch.tensor([0, *cuts, length])
    problem = Problem(
        partial(recurrence.call, linattn.models, **packing),
        partial(recurrence.call, linattn.reference, **packing),
        [*tokens, *recurrence.draw_gates(gates)],
        given=lambda x: x[:, :, :, :1] if x.dim() == 5 else x[:, :, :1],
        like_output=2,
    )
    decayed = partial(with_token_decay, **{name: x * rank for name, x in packing.items()})
    *positions, upstream = (x.flatten(1, -3) for x in (*tokens, problem.upstream))
    g = -0.1 * torch.rand(batch, length * rank, heads)
    bound = max(BOUNDS[dtype], 2e-5)  # that of a decay's gradient
    for pass_name in PASSES:
        yardstick = as_call(pass_name, decayed, [*positions, g], upstream)
        contenders = {
            recurrence.name: problem.contender(pass_name, bound=bound),
            "a decay per token": Contender(yardstick, None),
        }
        mine, other = bench.time(contenders).values()
        yield {
            "": recurrence.title(),
            "B,T,H,K,V": label(recurrence.shape),
            "case": label(dtype, layout, pass_name),
            "linattn": milliseconds(mine),
            "a decay per token": milliseconds(other),
            "time": Ratio(mine / other, at_most=2),
        }


TABLES = [
    Table("decay", "cpu", "Weighted writes, ms", on_cpu, grid(RECURRENCES, DTYPES, LAYOUTS)),
]
