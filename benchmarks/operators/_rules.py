"""Causal linear attention under each rule: its inputs and calls, and its cases on a GPU.

Tensors are indexed [B, H, T, D]. The inputs are the query, the key, the value and then the gates.
"""

from dataclasses import dataclass, replace
from functools import partial
from random import Random
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import linattn
from harness.bench import Bench, Shape
from harness.card_rows import Peer, card_rows
from harness.problem import FORWARD, Function, Problem, whole
from harness.tables import Rows, label
from peers import fla, plain

USUAL_SHAPE = (4, 16, 8192, 128)  # on a GPU

# Under the usual decay, the state keeps about exp(-25) of a token after MEMORY more. The gated
# reference goes token by token, so on a GPU it is given only the last TAIL + MEMORY tokens.
MEMORY, TAIL = 512, 512
USUAL_DECAY = 0.1

# Such a check cannot see a wrong carry between the segments of a long call. Under this decay, and
# with beta below WEAK_BETA, the state keeps a quarter of a token after 16,384 more. Every token is
# then checked, against the CPU's kernels in float64.
WEAK_DECAY, WEAK_BETA = 1e-5, 0.02
STRONG_DECAY = 20.0
CARRYING_SHAPE = (1, 4, 8192, 128)  # so few heads that a GPU splits them

softmax = partial(scaled_dot_product_attention, is_causal=True)


def last_head(x: Tensor) -> Tensor:
    """Of every sequence."""
    return x[:, -1:]


def random_tokens(shape: Shape) -> list[Tensor]:
    return [torch.randn(shape) for _ in range(3)]


def interleaved(x: Tensor) -> Tensor:
    """The same numbers in the [B, T, H, D] memory that a model gives them."""
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() > 2 else x


def on_cpu(function: Function, *inputs: Tensor) -> Tensor:
    return function(*(x.cpu() for x in inputs)).to(inputs[0].device)


@dataclass(frozen=True)
class Rule:
    name: str
    feature_map: str
    decay_dims: int = 0  # of log_decay: 3 for one per token, 4 for one per channel
    delta: bool = False
    decay: float = USUAL_DECAY  # log_decay is uniform between minus this and 0
    beta: float = 1.0  # beta is uniform between 0 and this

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
            inputs.append(self.beta * torch.rand(shape[:3], device=device))
        return inputs

    def attend(self, library: ModuleType, *inputs: Tensor, **packing: Tensor) -> Tensor:
        """``library`` is ``linattn`` or ``linattn.reference``."""
        options = self._options(*inputs[3:]) | packing
        return library.linear_attention(*inputs[:3], is_causal=True, **options)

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
    sharing: int = 1  # the value heads for each head of the query and the key
    value_dim: int | None = None  # if it is not D
    sequences: int = 0  # of random lengths, packed into a batch of one

    def __str__(self) -> str:
        notes = {
            label(self.dtype): self.dtype != torch.bfloat16,
            f"Hk={self.key_heads}": self.sharing > 1,
            f"V={self.value_dim}": self.value_dim is not None,
            f"{self.sequences} packed": self.sequences > 0,
            "pooled": self.pooled,
            "weak decay": self.decays_weakly,
            "strong decay": self.rule.decay > USUAL_DECAY,
        }
        return label(self.rule.name, self.shape, *(note for note in notes if notes[note]))

    @property
    def key_heads(self) -> int:
        return max(self.shape[1] // self.sharing, 1)

    @property
    def is_step(self) -> bool:
        return self.shape[2] == 1

    @property
    def decays_weakly(self) -> bool:
        return self.rule.decay < USUAL_DECAY

    def offsets(self) -> list[int]:
        """Of the packed sequences, if the case has any."""
        length = self.shape[2]
        cuts = Random(0).sample(range(1, length), max(self.sequences - 1, 0))
        return [0, *sorted(cuts), length] if self.sequences else []

    def draw(self, device: str) -> Problem:
        """The same inputs in every process. The last key head of the last row is checked."""
        torch.manual_seed(0)
        q, k, v, *gates = self.rule.draw(self.shape, device, self.dtype)
        tokens = q[:, : self.key_heads], k[:, : self.key_heads], v[..., : self.value_dim]
        inputs = [interleaved(x) for x in (*tokens, *gates)]
        if self.is_step:
            return self._step(inputs, device)
        problem = replace(self.rule.problem(inputs), given=self._last_group, like_output=2)
        if any(x.dim() == 1 for x in gates):  # a weight's gradient sums over all tokens
            problem.given = whole
        if self.sequences or self.decays_weakly or problem.given is whole:
            problem.function = self._our_call(device)
            problem.reference = partial(on_cpu, self._our_call("cpu"))
        elif self.rule.decay_dims:
            problem.given = lambda x: self._last_group(x)[:, :, -TAIL - MEMORY :]
            problem.kept = lambda x: x[:, :, -TAIL:]
        return problem

    def _our_call(self, device: str) -> Function:
        packing = fla.packing(self.offsets(), device)
        return partial(self.rule.attend, linattn, **packing)

    def _last_group(self, x: Tensor) -> Tensor:
        """The heads that go with the last key head, in the last row."""
        return x[-1:, -x.size(1) // self.key_heads :]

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
            given=self._last_group,
            state_traffic=kv.nbytes + z.nbytes,
            like_output=2,
        )


def with_weak_decay(rule: Rule, shape: Shape = CARRYING_SHAPE) -> Case:
    return Case(replace(rule, decay=WEAK_DECAY, beta=WEAK_BETA), shape)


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
    has_peer = not case.pooled and case.shape != CARRYING_SHAPE
    case = replace(case, shape=bench.shape(case.shape, (2, 2, 128, 32)))
    draw = partial(case.draw, bench.card.device)
    problem = draw()
    seconds = yield from card_rows(bench, str(case), problem, peers_in_torch(case))
    if has_peer:
        outputs = fla.last_outputs(problem.expected(FORWARD)[0]).tolist()
        entry = fla.Entry(
            str(case), case.rule.name, problem.passes, draw, case.offsets(), outputs, seconds, rank
        )
        bench.defer(fla.compare, entry)
