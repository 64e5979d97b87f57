"""flash-linear-attention's calls for the rules of operators/_rules.py, and its table."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import elu, softplus

from harness.bench import Bench
from harness.card_rows import peer_cell
from harness.problem import STEP, Check, Contender, Function, Problem
from harness.tables import Rows, milliseconds
from peers.processes import Contenders, Worker, tune

BOUND = 0.2  # of the output alone: enough to tell that a peer computes the same function
CHECKED_TOKENS = 16  # the last ones, of the last head
SECONDS_AFTER_TUNING = 35  # to time every case
SECONDS_TO_STOP = 5  # the processes that are still waiting at the end
MODES = ("chunk", "fused_chunk", "fused_recurrent")
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {  # by rule: the functions' name and options
    "bare": ("linear_attn", {"normalize": False}),
    "elu": ("linear_attn", {"normalize": True}),
    "token": ("simple_gla", {}),
    "ssd": ("simple_gla", {"scale": 1.0}),
    "channel": ("gla", {}),
    "delta": ("gated_delta_rule", {"use_qk_l2norm_in_kernel": True}),
    "kda": ("kda", {"use_qk_l2norm_in_kernel": True}),
    "rwkv7": ("rwkv7", {}),
}


class Entry(NamedTuple):
    """A case that linattn has run. It is sent to another process, so it holds no tensor."""

    name: str
    rule: str
    passes: Sequence[str]
    draw: Callable[[], Problem]  # gives the same inputs in every process
    offsets: list[int]  # of packed sequences, or empty
    last_outputs: list[Any]  # of the reference
    our_seconds: dict[str, float]  # by pass
    rank: int  # the lowest is tuned first

    def modes(self) -> Sequence[str]:
        if STEP in self.passes:
            return ["fused_recurrent"]
        has_fused = FAMILIES[self.rule][0] in ("linear_attn", "simple_gla")
        return ["chunk", "fused_chunk"] if has_fused else ["chunk"]


def last_outputs(out: Tensor) -> Tensor:
    return out[-1:, -1:, -CHECKED_TOKENS:]


def packing(offsets: list[int], device: str | torch.device) -> dict[str, Tensor]:
    """The keyword that packs a call, in either library."""
    return {"cu_seqlens": torch.tensor(offsets, device=device)} if offsets else {}


def state_space(attention: Function, *inputs: Tensor) -> Tensor:
    """Mamba-2 from attention with a decay per token, which takes neither dt nor shared heads."""
    C, B, x, dt, A, D, bias = inputs
    step = softplus(dt.float() + bias[:, None])
    sharing = x.size(1) // B.size(1)  # the copies get the memory order of the other tokens
    q, k = (t.transpose(1, 2).repeat_interleave(sharing, 2).transpose(1, 2) for t in (C, B))
    y = attention(q, k, x * step[..., None].to(x.dtype), step * A[:, None])
    return torch.addcmul(y, x, D[:, None, None].to(x.dtype))


def attend(rule: str, mode: str, *inputs: Tensor, **packed: Tensor) -> Tensor:
    import fla.ops

    family, options = FAMILIES[rule][0], FAMILIES[rule][1] | packed
    if mode == "fused_recurrent":
        inputs, (kv, z) = inputs[:-2], inputs[-2:]
        state = (kv, z[:, None]) if rule == "elu" else kv
        options = options | {"initial_state": state, "output_final_state": True}
    q, k, v, *gates = (x.transpose(1, 2) for x in inputs)
    if rule == "elu":
        q, k = elu(q) + 1, elu(k) + 1
    if rule in ("delta", "kda"):
        options = options | {"beta": gates.pop()}
    tokens = (q, gates.pop(0), k, v) if rule == "rwkv7" else (q, k, v)
    return getattr(fla.ops, f"{mode}_{family}")(*tokens, *gates, **options)[0].transpose(1, 2)


def contenders(entry: Entry) -> Contenders:
    """Each pass in each mode. This runs in the case's own process."""
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or a case would take the winners of another shape
    problem = entry.draw()
    device = problem.inputs[0].device
    expected = torch.tensor(entry.last_outputs, device=device)
    check = Check(expected, BOUND, lambda results: [last_outputs(results[0])])

    def function(mode: str) -> Function:
        attention = partial(attend, entry.rule, mode, **packing(entry.offsets, device))
        return partial(state_space, attention) if entry.rule == "ssd" else attention

    return {
        (name, mode): Contender(problem.call(name, function(mode)), check)
        for name in entry.passes
        for mode in entry.modes()
    }


def rows(bench: Bench, entry: Entry, worker: Worker) -> Rows:
    outcomes = worker.outcomes(bench.deadline - SECONDS_TO_STOP)
    tally = f"{worker.tally.tried} of {worker.tally.offered}" if worker.tally else ""
    for name in entry.passes:
        ours = entry.our_seconds.get(name)
        row = {"case": entry.name, "pass": name, "linattn": milliseconds(ours) if ours else "WRONG"}
        row |= dict.fromkeys(MODES, "")
        for mode in entry.modes():
            outcome = outcomes if isinstance(outcomes, str) else outcomes[name, mode]
            row[mode] = peer_cell(bench, mode, outcome, ours, f"{entry.name}, {name}")
        yield row | {"configurations tried": tally}


def compare(bench: Bench, entries: list[Entry]) -> None:
    """Tunes all the cases side by side in the time that is left, and then times each."""
    try:
        peer = f"flash-linear-attention {metadata.version('fla-core')}"
        peer += f" on Triton {metadata.version('triton')}"
    except metadata.PackageNotFoundError as error:
        print(f"\nflash-linear-attention is not timed: {error.name} is not installed.")
        return
    began = time.monotonic()
    allowed = min(bench.options.tuning, bench.deadline - began - SECONDS_AFTER_TUNING)
    if allowed <= 0:
        print(f"\n{peer} is not timed: no time is left to tune it.")
        return
    entries = sorted(entries, key=lambda entry: entry.rank)
    workers = [Worker(partial(contenders, entry), bench.card) for entry in entries]
    tune(workers, bench.card, began + allowed)
    took = time.monotonic() - began
    bench.print_table(
        f"Beside {peer}, tuned for {took:.0f} s of the {allowed:.0f} s allowed",
        (row for pair in zip(entries, workers, strict=True) for row in rows(bench, *pair)),
    )
