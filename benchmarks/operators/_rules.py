"""Causal linear attention under each rule: its inputs and calls, and its cases on a GPU.

Tensors are indexed [B, H, T, D]. The inputs are the query, the key, the value and then the gates.
"""

from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import linattn
from harness.bench import Bench, Shape
from harness.card_rows import Peer, card_rows
from harness.problem import FORWARD, Problem
from harness.tables import Rows, label
from peers import fla, plain

USUAL_SHAPE = (4, 16, 8192, 128)  # on a GPU

# Under the usual decay, the state keeps about exp(-25) of a token after MEMORY more. The gated
# reference goes token by token, so on a GPU it is given only the last TAIL + MEMORY tokens.
MEMORY, TAIL = 512, 512
USUAL_DECAY = 0.1

# Such a check cannot see a wrong carry between the parts of a long call. Under this decay the state
# keeps two thirds of a token after 8,192 more, and every token is checked.
WEAK_DECAY = 1e-4
CARRYING_SHAPE = (1, 128, 2048, 128)  # so many heads that the staged kernels need several slabs

softmax = partial(scaled_dot_product_attention, is_causal=True)


def last_head(x: Tensor) -> Tensor:
    """Of every sequence."""
    return x[:, -1:]


def random_tokens(shape: Shape) -> list[Tensor]:
    return [torch.randn(shape) for _ in range(3)]


def interleaved(x: Tensor) -> Tensor:
    """The same numbers in the [B, T, H, D] memory that a model gives them."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@dataclass(frozen=True)
class Rule:
    name: str
    feature_map: str
    decay_dims: int = 0  # of log_decay: 3 for one per token, 4 for one per channel
    delta: bool = False
    decay: float = USUAL_DECAY  # log_decay is uniform between minus this and 0

    @property
    def normalize(self) -> bool:
        return self.feature_map == "elu"

    def draw(
        self, shape: Shape, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> list[Tensor]:
        """The gates are float32."""
        inputs = [torch.randn(shape, device=device, dtype=dtype) for _ in range(3)]
        if self.decay_dims:
            inputs.append(-self.decay * torch.rand(shape[: self.decay_dims], device=device))
        if self.delta:
            inputs.append(torch.rand(shape[:3], device=device))
        return inputs

    def attend(self, library: ModuleType, *inputs: Tensor) -> Tensor:
        """``library`` is ``linattn`` or ``linattn.reference``."""
        return library.linear_attention(*inputs[:3], is_causal=True, **self._options(*inputs[3:]))

    def step(self, library: ModuleType, *inputs: Tensor, slots: Tensor | None = None) -> Tensor:
        """The last two inputs are the state. The reference takes no slots."""
        q, k, v, *gates, kv, z = inputs
        options = self._options(*gates)
        if library is linattn.reference:
            return library.linear_attention_with_state(q, k, v, (kv, z), **options)[0]
        return library.decode_step(q, k, v, (kv, z), slots=slots, **options)

    def problem(self, inputs: list[Tensor]) -> Problem:
        """A whole call, of which the last head is checked."""
        ours, reference = (partial(self.attend, x) for x in (linattn, linattn.reference))
        return Problem(ours, reference, inputs, given=last_head)

    def _options(self, *gates: Tensor) -> dict[str, Any]:
        named = dict(zip(("log_decay", "beta"), gates, strict=False))
        return {"feature_map": self.feature_map, "normalize": self.normalize, **named}


BARE = Rule("bare", "identity")
ELU = Rule("elu", "elu")
TOKEN = Rule("token", "identity", decay_dims=3)
CHANNEL = Rule("channel", "identity", decay_dims=4)
DELTA = Rule("delta", "l2norm", decay_dims=3, delta=True)
KDA = Rule("kda", "l2norm", decay_dims=4, delta=True)


@dataclass(frozen=True)
class Case:
    """A call on a GPU. With one token, it is a decode step."""

    rule: Rule
    shape: Shape
    dtype: torch.dtype = torch.bfloat16
    pooled: bool = False  # a step with slots, on states that are stored with V before K

    def __str__(self) -> str:
        notes = " float32" * (self.dtype == torch.float32) + " pooled" * self.pooled
        return f"{self.rule.name} {label(self.shape)}{notes}" + " weak decay" * self.decays_weakly

    @property
    def is_step(self) -> bool:
        return self.shape[2] == 1

    @property
    def decays_weakly(self) -> bool:
        return self.rule.decay < USUAL_DECAY

    def draw(self, device: str) -> Problem:
        """The same inputs in every process. The last head of the last sequence is checked."""
        torch.manual_seed(0)
        inputs = [interleaved(x) for x in self.rule.draw(self.shape, device, self.dtype)]
        if self.is_step:
            return self._step(inputs, device)
        problem = replace(self.rule.problem(inputs), given=lambda x: x[-1:, -1:])
        if self.rule.decay_dims and not self.decays_weakly:
            problem.given = lambda x: x[-1:, -1:, -TAIL - MEMORY :]
            problem.kept = lambda x: x[:, :, -TAIL:]
        return problem

    def _step(self, token: list[Tensor], device: str) -> Problem:
        batch, heads, _, dim = self.shape
        kv = torch.randn(batch, heads, dim, dim, device=device)
        z = torch.rand(batch, heads, dim if self.rule.normalize else 0, device=device)
        slots = None
        if self.pooled:  # the last sequence, which is checked, has the last row
            order = torch.arange(batch, device=device)
            kv, slots = kv.mT, torch.cat([order[:-1].flip(0), order[-1:]])
        return Problem(
            partial(self.rule.step, linattn, slots=slots),
            partial(self.rule.step, linattn.reference),
            [*token, kv, z],
            given=lambda x: x[-1:, -1:],
            state_traffic=kv.nbytes + z.nbytes,
        )


def with_weak_decay(rule: Rule, shape: Shape = CARRYING_SHAPE) -> Case:
    return Case(replace(rule, decay=WEAK_DECAY), shape)


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return softmax(query, key, value)


def peers_in_torch(case: Case) -> dict[str, Peer | None]:
    """Plain PyTorch's form of ``elu``, and softmax attention at its size."""
    if case.rule not in (BARE, ELU) or case.is_step:
        return {}
    in_chunks = Peer(partial(plain.all_chunks, chunk=128), fla.BOUND)
    has_flash = case.rule == ELU and case.dtype != torch.float32
    return {
        "PyTorch": in_chunks if case.rule == ELU else None,
        "FlashAttention": Peer(flash_attention, None) if has_flash else None,
    }


def on_card(bench: Bench, case: Case) -> Rows:
    """The case's rows. flash-linear-attention is timed after all of linattn's cases."""
    rank = 0 if case.is_step else 1 if case.shape == USUAL_SHAPE else 2  # steps tune in seconds
    case = replace(case, shape=bench.shape(case.shape, (2, 2, 128, 32)))
    draw = partial(case.draw, bench.card.device)
    problem = draw()
    seconds = yield from card_rows(bench, str(case), problem, peers_in_torch(case))
    if not (case.pooled or case.decays_weakly):
        outputs = fla.last_outputs(problem.expected(FORWARD)[0]).tolist()
        entry = fla.Entry(str(case), case.rule.name, problem.passes, draw, outputs, seconds, rank)
        bench.defer(fla.compare, entry)
