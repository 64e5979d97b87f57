"""The contenders of the GPU benchmark, and how one is checked and timed."""

from functools import partial
from itertools import product

import plain
import torch
from gpu_cases import RULES, Attend, Case, Inputs, as_call, draw, error_of
from gpu_timing import median_seconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import elu, scaled_dot_product_attention

PEER_BOUND = 0.2  # of the output alone: enough to tell that a peer computes the same function
TORCH = ["PyTorch", "FlashAttention"]
FLA = ["chunk", "fused_chunk", "fused_recurrent"]

# For each pass and contender, its seconds or the reason why it has none.
Outcomes = dict[tuple[str, str], float | str]


def flash_attention(x: Inputs) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(x["query"], x["key"], x["value"], is_causal=True)


def in_torch(case: Case) -> dict[str, Attend]:
    """Plain PyTorch's form of the case, and softmax attention at its size."""
    if case.rule != "elu" or case.is_step:
        return {}
    peers: dict[str, Attend] = {"PyTorch": lambda x: plain.all_chunks(**x, chunk=128)}
    if case.dtype != torch.float32:
        peers["FlashAttention"] = flash_attention
    return peers


def in_fla(case: Case) -> dict[str, Attend]:
    """Each of flash-linear-attention's modes that serves the case."""
    if case.is_step:
        modes = ["fused_recurrent"]
    else:
        modes = ["chunk", "fused_chunk"] if case.rule in ("bare", "elu", "token") else ["chunk"]
    return {mode: partial(fla_attend, mode, case) for mode in modes}


def fla_attend(mode: str, case: Case, x: Inputs) -> Tensor:
    import fla.ops

    rule = RULES[case.rule]
    order = ("query", "key", "value", "log_decay", "beta", "a", "b")
    q, k, *others = (x[name].transpose(1, 2) for name in order if name in x)
    family, options = {
        "bare": ("linear_attn", {"normalize": False}),
        "elu": ("linear_attn", {"normalize": True}),
        "token": ("simple_gla", {}),
        "channel": ("gla", {}),
        "delta": ("gated_delta_rule", {"use_qk_l2norm_in_kernel": True}),
        "kda": ("kda", {"use_qk_l2norm_in_kernel": True}),
        "rwkv7": ("rwkv7", {}),
    }[case.rule]
    function = getattr(fla.ops, f"{mode}_{family}")
    if rule.feature_map == "elu":
        q, k = elu(q) + 1, elu(k) + 1
    if case.is_step:
        state = (x["kv"], x["z"][:, None]) if rule.normalize else x["kv"]
        function = partial(function, initial_state=state, output_final_state=True)
    if rule.delta:
        function = partial(function, beta=others.pop())
    if rule.low_rank:  # whose order is r, w, k, v, a, b
        w = others.pop(1)
        return function(q, w, k, *others)[0].transpose(1, 2)
    return function(q, k, *others, **options)[0].transpose(1, 2)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def faults(case: Case, peers: dict[str, Attend], expected: Tensor, device: str) -> Outcomes:
    """Run every pass once. Return those that a peer refuses or gets wrong."""
    inputs, upstream = draw(case, device)
    found: Outcomes = {}
    for name, peer in product(case.passes, peers):
        call = as_call(peers[peer], name, inputs, upstream)
        try:
            error = error_of(call()[0], expected.to(device))
        except Exception as refusal:
            found[name, peer] = f"raised {describe(refusal)}"
            continue
        if peer != "FlashAttention" and not error <= PEER_BOUND:  # softmax is another function
            found[name, peer] = f"is wrong: its output is {error:.0%} off"
    return found


def outcomes(case: Case, peers: dict[str, Attend], faulty: Outcomes, device: str) -> Outcomes:
    """``faulty``, and the times of the other passes."""
    inputs, upstream = draw(case, device)
    found = dict(faulty)
    for name, peer in product(case.passes, peers):
        if (name, peer) not in faulty:
            call = as_call(peers[peer], name, inputs, upstream)
            try:
                found[name, peer] = median_seconds(call, device, as_graph=case.is_step)
            except Exception as refusal:
                found[name, peer] = f"raised {describe(refusal)}"
    return found
