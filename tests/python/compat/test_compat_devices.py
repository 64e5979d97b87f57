"""Each function of linattn.compat on a device, against itself on the CPU in float64.

The other files compare the CPU's results with the original packages' references.
"""

import pytest
import torch
from contract import BF16, BOUNDS, F32, assert_within, single_and_half
from fla_cases import CASES, draw
from torch import randn
from torch.nn.functional import logsigmoid
from torch.utils._pytree import tree_leaves

from linattn.compat import causal_conv1d, fla, mamba_ssm

T, H, D, C, S, W = 70, 4, 8, 32, 8, 4
OFFSETS = torch.tensor([0, 5, 6, 66], dtype=torch.int32)
SEQ_IDX = (torch.arange(T)[None] >= 5).int()
SLOTS = torch.tensor([2, -1], dtype=torch.int32)
# A function rounds to half precision between its operators, and its parameters' gradients are sums
# over all tokens.
ALLOWED = {F32: 10 * BOUNDS[F32], BF16: 3 * BOUNDS[BF16]}


def recurrence(case):
    tokens = {name: draw(kind, 1, T, case.heads) for name, kind in case.tokens.items()}
    constants = {name: -torch.rand(shape) for name, shape in case.constants.items()}
    return tokens, constants | case.options | {"output_final_state": True, "cu_seqlens": OFFSETS}


def qkv(writes=1):
    return {"q": randn(1, T, H, D), **{name: randn(1, writes * T, H, D) for name in "kv"}}


def taps(channels=C):
    return {"weight": randn(channels, W) / 2, "bias": randn(channels), "activation": "silu"}


def mamba_step():
    tokens = {"x": randn(2, C), "dt": randn(2, C), "B": randn(2, S), "C": randn(2, S)}
    return tokens, {"state": randn(3, C, S), "A": -torch.rand(C, S), "dt_softplus": True}


def mamba2_step():
    tokens = {"x": randn(2, H, D), "B": randn(2, 1, S), "C": randn(2, 1, S)}
    rates = {"dt": torch.rand(2, H, 1).expand(2, H, D), "A": -torch.rand(H, 1, 1).expand(H, D, S)}
    return tokens, rates | {"state": randn(3, H, D, S)}


def mamba_block():
    weights = {"conv1d_weight": randn(C, 1, W) / 2, "conv1d_bias": randn(C)}
    weights |= {"x_proj_weight": randn(2 + 2 * S, C) / 6, "delta_proj_weight": randn(C, 2)}
    weights |= {"out_proj_weight": randn(D, C) / 6, "out_proj_bias": randn(D)}
    return {"xz": randn(1, 2 * C, T)} | weights, {"A": -torch.rand(C, S), "D": randn(C)}


def mamba2_block():
    tokens = {"zxbcdt": randn(1, T, 2 * C + 2 * S + H), "outproj_weight": randn(D, C) / 6}
    others = {"conv1d_weight": randn(C + 2 * S, W) / 2, "conv1d_bias": randn(C + 2 * S)}
    others |= {"dt_bias": randn(H), "A": -torch.rand(H), "D": randn(H), "rmsnorm_weight": randn(C)}
    return tokens, others | {"chunk_size": 16, "headdim": D, "seq_idx": SEQ_IDX}


def mamba_scan():
    tokens = {name: randn(1, C, T) for name in ("u", "delta", "z")}
    tokens |= {"B": randn(1, S, T), "C": randn(1, S, T)}
    return tokens, {"A": -torch.rand(C, S), "delta_softplus": True, "return_last_state": True}


def mamba2_scan():
    tokens = {"x": randn(1, T, H, D), "dt": randn(1, T, H)}
    tokens |= {"B": randn(1, T, 1, S), "C": randn(1, T, 1, S)}
    others = {"A": -torch.rand(H), "initial_states": randn(1, H, D, S), "chunk_size": 16}
    others |= {"seq_idx": SEQ_IDX, "cu_seqlens": torch.tensor([0, 5, T]), "dt_softplus": True}
    return tokens, others | {"return_final_states": True, "return_varlen_states": True}


def delta_product():
    tokens = qkv(writes=2) | {"g": logsigmoid(randn(1, T, H)), "beta": torch.rand(1, 2 * T, H)}
    return tokens, {"num_householder": 2, "use_qk_l2norm_in_kernel": True, "cu_seqlens": OFFSETS}


def rwkv4():
    others = {"w": randn(C), "u": randn(C), "state": torch.rand(1, 3, 1, C)}
    return {"k": randn(1, T, C), "v": randn(1, T, C)}, others


# For each call, the function, and what draws its arguments in the tested dtype and its others.
CALLS = {
    name: (getattr(fla, case.functions[0]), lambda case=case: recurrence(case))
    for name, case in CASES.items()
} | {
    "based": (fla.parallel_based, lambda: (qkv(), {})),
    "rebased": (fla.parallel_rebased, lambda: (qkv(), {})),
    "delta product": (fla.chunk_gated_delta_product, delta_product),
    "rwkv4": (fla.fused_recurrent_rwkv4, rwkv4),
    "hgrn": (fla.chunk_hgrn, lambda: ({"x": randn(1, T, C), "g": -torch.rand(1, T, C)}, {})),
    "fla's convolution": (
        fla.causal_conv1d,
        lambda: (
            {"x": randn(1, T, C)},
            taps() | {"output_final_state": True, "cu_seqlens": OFFSETS},
        ),
    ),
    "convolution": (
        causal_conv1d.causal_conv1d_fn,
        lambda: ({"x": randn(1, C, T)}, taps() | {"seq_idx": SEQ_IDX}),
    ),
    "varlen states": (
        causal_conv1d.causal_conv1d_varlen_states,
        lambda: ({"x": randn(T, C)}, {"cu_seqlens": OFFSETS, "state_len": W}),
    ),
    "mamba scan": (mamba_ssm.selective_scan_fn, mamba_scan),
    "mamba block": (mamba_ssm.mamba_inner_fn, mamba_block),
    "mamba2 scan": (mamba_ssm.mamba_chunk_scan_combined, mamba2_scan),
    "mamba2 block": (mamba_ssm.mamba_split_conv1d_scan_combined, mamba2_block),
}


def conv_update(length, kept, **options):
    tokens = {"x": randn(2, C, length), "conv_state": randn(3, C, kept)}
    return tokens, taps() | options | {"conv_state_indices": SLOTS}


def with_slots(arguments):
    return arguments[0], arguments[1] | {"state_batch_indices": SLOTS}


UPDATES = {
    "fla's convolution": (
        fla.causal_conv1d_update,
        lambda: ({"x": randn(2, C), "cache": randn(2, C, W)}, taps()),
    ),
    "convolution": (causal_conv1d.causal_conv1d_update, lambda: conv_update(1, W - 1)),
    "convolution on a ring": (
        causal_conv1d.causal_conv1d_update,
        lambda: conv_update(3, 6, cache_seqlens=torch.tensor([4, 0])),
    ),
    "mamba": (mamba_ssm.selective_state_update, lambda: with_slots(mamba_step())),
    "mamba2": (mamba_ssm.selective_state_update, lambda: with_slots(mamba2_step())),
}


def copied(x, device, dtype=None):
    """A tensor's copy, which is expanded wherever the tensor is."""
    if not torch.is_tensor(x):
        return x
    distinct = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    distinct = distinct.to(device, dtype if x.is_floating_point() else None, copy=True)
    return distinct if distinct.shape == x.shape else distinct.expand(x.shape)


def both_arguments(drawn, device, dtype):
    """The arguments on the device, and the same numbers on the CPU in float64."""
    tokens, others = drawn
    given = {name: x.to(dtype) for name, x in tokens.items()} | others
    return (
        {name: copied(x, *place) for name, x in given.items()}
        for place in ((device,), ("cpu", torch.float64))
    )


def floating(things):
    return [x for x in tree_leaves(things) if torch.is_tensor(x) and x.is_floating_point()]


def call(function, arguments):
    with torch.device("meta"):  # so that a tensor made without a device fails on the CPU too
        return floating(function(**arguments))


def assert_agree(actual, expected, device, dtype):
    for index, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert x.device.type == device
        assert_within(x, y, ALLOWED[dtype], f"result {index} of {len(actual)}")


def results_and_gradients(function, arguments):
    leaves = [x.requires_grad_() for x in floating(arguments)]
    results = call(function, arguments)
    generator = torch.Generator().manual_seed(0)
    upstream = [randn(x.shape, generator=generator).to(BF16).to(x) for x in results]
    return [*results, *torch.autograd.grad(results, leaves, upstream)]


@single_and_half
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(device, name, dtype):
    function, arguments = CALLS[name]
    actual, expected = (
        results_and_gradients(function, x) for x in both_arguments(arguments(), device, dtype)
    )
    assert_agree(actual, expected, device, dtype)


@single_and_half
@pytest.mark.parametrize("name", UPDATES)
def test_updates_in_place(device, name, dtype):
    function, arguments = UPDATES[name]
    actual, expected = (
        call(function, x) + floating(x) for x in both_arguments(arguments(), device, dtype)
    )
    assert_agree(actual, expected, device, dtype)


@pytest.mark.parametrize(("function", "arguments"), [*CALLS.values(), *UPDATES.values()])
def test_a_list_of_indices_is_refused_by_name(function, arguments):
    tokens, others = arguments()
    function(**tokens | others)
    for name, x in others.items():
        if torch.is_tensor(x) and not x.is_floating_point():
            with pytest.raises((TypeError, ValueError), match=f"linattn: {name} must be a tensor"):
                function(**tokens | others | {name: x.tolist()})
