"""The calls that the GPU benchmark times: their inputs, and their results in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from timing import Shape, label, relative_error, with_backward
from torch import Tensor

import linattn

# query, key and value; any of log_decay, beta, a and b; for a step, kv, z and perhaps slots
Inputs = dict[str, Tensor]
Attend = Callable[[Inputs], Tensor]
Results = Sequence[Tensor]  # the output, then any gradients

BOUNDS = {torch.bfloat16: 1e-2, torch.float32: 1e-5}  # those of docs/numerics.md

# A gate is uniform in (-0.1, 0], so the state keeps about exp(-25) of a token after MEMORY more.
# The gated reference goes token by token. It is therefore given only the last TAIL + MEMORY tokens.
MEMORY, TAIL = 512, 512


@dataclass(frozen=True)
class Rule:
    feature_map: str
    decay_dims: int = 0  # of log_decay: 3 for one per token, 4 for one per channel
    delta: bool = False
    low_rank: bool = False

    @property
    def normalize(self) -> bool:
        return self.feature_map == "elu"


RULES = {
    "bare": Rule("identity"),
    "elu": Rule("elu"),
    "token": Rule("identity", decay_dims=3),
    "channel": Rule("identity", decay_dims=4),
    "delta": Rule("l2norm", decay_dims=3, delta=True),
    "kda": Rule("l2norm", decay_dims=4, delta=True),
    "rwkv7": Rule("identity", decay_dims=4, low_rank=True),
}


@dataclass(frozen=True)
class Case:
    """Causal attention under one of RULES. With one token, it is a decode step."""

    rule: str
    shape: Shape
    dtype: torch.dtype = torch.bfloat16
    pooled: bool = False  # a step with slots, on states that are stored with V before K

    @property
    def is_step(self) -> bool:
        return self.shape[2] == 1

    @property
    def passes(self) -> tuple[str, ...]:
        return ("step",) if self.is_step else ("forward", "with backward")

    def __str__(self) -> str:
        notes = " float32" * (self.dtype == torch.float32) + " pooled" * self.pooled
        return f"{self.rule} {label(self.shape)}{notes}"

    def shrunk(self) -> "Case":
        """The case at a size that a CPU can rehearse."""
        batch, _, length, dim = self.shape
        length = 1 if self.is_step else max(length // 16, 128)
        return replace(self, shape=(min(batch, 2), 2, length, dim))


# A peer is tuned in this order, except that the steps, which take it seconds, go first.
CASES = [
    *(Case(rule, (4, 16, 8192, 128)) for rule in RULES),
    Case("delta", (1, 16, 32768, 128)),
    *(Case(rule, (1, 32, 4096, 64)) for rule in ("kda", "rwkv7")),
    Case("bare", (8, 32, 2048, 256)),
    Case("elu", (8, 32, 4096, 64), torch.float32),
    *(
        Case(rule, shape)
        for shape in [(8, 32, 4096, 64), (1, 8, 65536, 128), (8, 8, 1024, 64)]
        for rule in ("bare", "elu")
    ),
    *(Case(rule, (64, 32, 1, 128)) for rule in ("elu", "delta", "kda", "rwkv7")),
    Case("delta", (4, 16, 1, 128)),
    *(Case(rule, (64, 32, 1, 128), pooled=True) for rule in ("token", "delta")),
]


def draw(case: Case, device: str) -> tuple[Inputs, Tensor]:
    """The inputs and an upstream gradient, the same in every process.

    They are indexed [B, H, T, D], and lie in the [B, T, H, D] memory that a model gives them.
    """
    torch.manual_seed(0)
    rule = RULES[case.rule]
    batch, heads, length, dim = case.shape
    size = (batch, length, heads, dim)
    *tokens, upstream = torch.randn(4, *size, device=device, dtype=case.dtype).transpose(2, 3)
    inputs = dict(zip(("query", "key", "value"), tokens, strict=True))
    if rule.decay_dims:
        gates = -0.1 * torch.rand(size[: rule.decay_dims], device=device)
        inputs["log_decay"] = gates.transpose(1, 2)
    if rule.delta:
        inputs["beta"] = torch.rand(size[:3], device=device).transpose(1, 2)
    if rule.low_rank:
        unit = torch.nn.functional.normalize(torch.randn(size, device=device), dim=3).transpose(
            1, 2
        )
        inputs["a"], inputs["b"] = (x.to(case.dtype) for x in (-unit, unit * torch.rand_like(unit)))
    if case.is_step:
        inputs["kv"] = torch.randn(batch, heads, dim, dim, device=device)
        inputs["z"] = torch.rand(batch, heads, dim if rule.normalize else 0, device=device)
    if case.pooled:  # the last sequence, which is checked, has the last row
        order = torch.arange(batch, device=device)
        inputs["slots"] = torch.cat([order[:-1].flip(0), order[-1:]])
        inputs["kv"] = inputs["kv"].mT
    return inputs, upstream


def rwkv7(inputs: Inputs, *, reference: bool) -> Tensor:
    names = ("query", "key", "value", "log_decay", "a", "b")
    r, k, v, w, a, b = (inputs[name].transpose(1, 2) for name in names)
    if "kv" in inputs and not reference:
        return linattn.models.rwkv7_step(r, k, v, w, a, b, inputs["kv"]).transpose(1, 2)
    call = linattn.reference.rwkv7 if reference else linattn.models.rwkv7
    return call(r, k, v, w, a, b, initial_state=inputs.get("kv"))[0].transpose(1, 2)


def attend(case: Case, inputs: Inputs, *, reference: bool = False) -> Tensor:
    rule = RULES[case.rule]
    if rule.low_rank:
        return rwkv7(inputs, reference=reference)
    arguments: dict[str, Any] = {"feature_map": rule.feature_map, "normalize": rule.normalize}
    arguments |= inputs
    if not case.is_step:
        library = linattn.reference if reference else linattn
        return library.linear_attention(**arguments, is_causal=True)
    arguments["state"] = arguments.pop("kv"), arguments.pop("z")
    if reference:
        return linattn.reference.linear_attention_with_state(**arguments)[0]
    return linattn.decode_step(**arguments)


def as_call(
    contender: Attend, name: str, inputs: Inputs, upstream: Tensor
) -> Callable[[], Results]:
    """The pass called ``name``."""
    if name != "with backward":
        return lambda: (contender(inputs),)
    return with_backward(
        lambda *leaves: contender(dict(zip(inputs, leaves, strict=True))),
        list(inputs.values()),
        upstream,
    )


def expected_results(case: Case, inputs: Inputs, upstream: Tensor) -> Results:
    """The results of the last head in float64; under a decay, of its last TAIL tokens."""
    forgets = RULES[case.rule].decay_dims > 0 and not case.is_step
    given = slice(-TAIL - MEMORY if forgets else 0, None)
    kept = slice(-TAIL if forgets else 0, None)
    head = {name: x[-1:, -1:, given].double() for name, x in inputs.items() if name != "slots"}
    reference = partial(attend, case, reference=True)
    call = as_call(reference, case.passes[-1], head, upstream[-1:, -1:, given].double())
    return [x.detach()[:, :, kept] for x in call()]


def error_of(result: Tensor, expected: Tensor) -> float:
    """The relative error on the tokens that ``expected`` covers."""
    return relative_error(result[-1:, -1:, -expected.size(2) :], expected)


def least_bytes(name: str, inputs: Inputs, upstream: Tensor) -> int:
    """The memory traffic of a pass that reads each operand and writes each result once."""
    read = sum(x.nbytes for x in inputs.values())
    if name == "step":
        return read + upstream.nbytes + inputs["kv"].nbytes + inputs["z"].nbytes
    if name == "forward":
        return read + upstream.nbytes
    return 3 * read + 2 * upstream.nbytes  # the inputs twice and their gradients; out and its own
