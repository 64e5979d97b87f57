"""Windowed attention as one matrix of weights, and what the tests that use it share."""

import math

import torch
from contract import BOUNDS, F64, assert_within, tokens
from torch.nn.functional import elu


def by_definition(
    query,
    key,
    value,
    log_weight,
    *,
    window,
    key_padding_mask,
    feature_map=None,
    softmax_scale=None,
    eps=1e-6,
):
    phi, heads = feature_map or (lambda x: elu(x) + 1), max(query.size(1), value.size(1))
    key, value = (x.masked_fill(key_padding_mask[:, None, :, None], 0) for x in (key, value))
    q, k, v, phi_q, phi_k = (
        x.repeat_interleave(heads // x.size(1), 1)
        for x in (query, key, value, phi(query), phi(key))
    )
    count = (~key_padding_mask).cumsum(1)[:, None]
    near = (q @ k.mT * (softmax_scale or q.size(3) ** -0.5)).exp()
    far = (
        log_weight.repeat_interleave(heads // len(log_weight)).exp()[:, None, None]
        * phi_q
        @ phi_k.mT
    )
    weights = torch.where(count[..., None] - count[:, :, None] < window, near, far).tril()
    weights = weights * ~key_padding_mask[:, None, None]
    return weights @ v / (weights.sum(-1, keepdim=True) + (eps if window == 0 else 1e-150))


def assert_same(actual, expected, inputs, bound=None):
    """Outputs and gradients; `expected` runs in float64."""
    results = []
    for call, dtype in ((actual, None), (expected, F64)):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        out = call(*leaves)
        assert out.dtype == leaves[0].dtype
        upstream = (
            torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(inputs[0].dtype)
        )
        results.append(
            (out, *torch.autograd.grad(out, leaves, upstream.to(out), materialize_grads=True))
        )
    for i, (x, exact) in enumerate(zip(*results, strict=True)):
        assert_within(x, exact, bound or BOUNDS[inputs[0].dtype], f"result {i}")


def masked_inputs(length, device, dtype=F64, heads=None):
    """The samples are unmasked, masked at random, in long runs, and throughout."""
    inputs = tokens((4, 2, length, 8), device, dtype, heads=heads, value_dim=5)
    position = torch.arange(length)
    rows = [position < 0, torch.rand(length) < 0.3, position % 90 < 70, position >= 0]
    mask = torch.stack(rows).to(device)
    inputs[1:] = [x.masked_fill(mask[:, None, :, None], math.nan) for x in inputs[1:]]
    return inputs, mask
