"""What "the same as the reference" means for the diagonal scans, on every back end.

A call's tensors are a dict of its arguments. With "state", which may be None, it returns a state.
"""

import pytest
import torch
from contract import BOUNDS, F32, F64, FLOAT32_DECAY_GRAD, LAST_TOKENS, assert_within

import linattn

SCANS = ["selective_scan", "gated_scan", "rwkv4"]
TOKENS = ("x", "g", "dt", "z", "B", "C", "k", "v")
every_scan = pytest.mark.parametrize("name", SCANS)
# The CPU splits a sequence only if it has more threads than bands of channels, and enough work.
SPLIT = (1, 8200, 3)


def assert_agree(actual, expected):
    """For the same tokens in other chunks."""
    assert actual.dtype == expected.dtype
    assert_within(actual, expected, BOUNDS[actual.dtype] / 5)


def operands(name, shape, device, dtype=F32, *, rows=None, planes=4, groups=1):
    """Every tensor that the scan takes, for shape B,T,C. Only the tokens are in `dtype`."""
    batch, length, channels = shape
    rows = batch if rows is None else rows
    x, gate = torch.randn(shape), torch.randn(shape)
    rate, bias, state = -torch.rand(channels), torch.randn(channels), torch.randn(rows, channels)
    if name == "gated_scan":
        drawn = {"x": x, "g": -0.1 * gate.abs(), "state": state}
    elif name == "rwkv4":
        state = torch.stack([state, 1 + torch.rand_like(state), torch.randn_like(state)], 1)
        drawn = {"k": gate, "v": x, "w": 0.3 * rate, "u": bias, "state": state}
    else:
        B, C = torch.randn(2, batch, length, groups, planes)
        drawn = {"x": x, "dt": gate, "A": -torch.rand(channels, planes), "B": B, "C": C}
        drawn |= {"D": torch.randn(channels), "z": torch.randn(shape), "dt_bias": bias - 1}
        drawn |= {"state": torch.randn(rows, channels, planes)}
    wide = torch.promote_types(dtype, F32)
    return {key: x.to(device, dtype if key in TOKENS else wide) for key, x in drawn.items()}


def values_of(inputs):
    return inputs["x"] if "x" in inputs else inputs["v"]


def without(inputs, *keys):
    return {key: x for key, x in inputs.items() if key not in keys}


def on_tokens(change, inputs):
    return {key: change(x) if key in TOKENS else x for key, x in inputs.items()}


def call(name, inputs, library=linattn.models, **options):
    """The output, and the final state or None."""
    function, given = getattr(library, name), without(inputs, "state") | options
    state, returns = inputs.get("state"), "state" in inputs
    if name != "selective_scan":
        return function(**given, initial_state=state, output_final_state=returns)
    given = {"dt_softplus": True} | given
    result = function(**given, initial_states=state, return_final_states=returns)
    return result if returns else (result, None)


def step(name, inputs, **options):
    defaults = {"dt_softplus": True} if name == "selective_scan" else {}
    return getattr(linattn.models, f"{name}_step")(**defaults | inputs | options)


def decode(name, inputs, key_padding_mask=None, **options):
    """Feed the tokens one at a time, and return all outputs."""
    outs = []
    for t in range(values_of(inputs).size(1)):
        mask = None if key_padding_mask is None else key_padding_mask[:, t : t + 1]
        token = on_tokens(lambda x, t=t: x[:, t : t + 1], inputs)
        outs.append(step(name, token, key_padding_mask=mask, **options))
    return torch.cat(outs, 1)


def rescaled(state, exponent):
    """RWKV-4's numerator and denominator for another exponent. They make up for its rounding."""
    return state[:, :2] * (state[:, 2:].double() - exponent.nan_to_num(neginf=0)).exp()


def check(name, inputs, floor=0, ones=False, **options):
    """Compare a call, gradients included, with the float64 reference, and return what it gave.

    `ones` makes the upstream gradient all ones. `floor` is the least norm to measure against, for
    results that may vanish.
    """
    dtype, drawn = values_of(inputs).dtype, {}

    def upstream(key, like):
        fresh = (torch.ones if ones else torch.randn)(like.shape).to(dtype)
        return drawn.setdefault(key, fresh).to(like)

    def evaluate(library, cast):
        leaves = {
            key: cast(x.detach()).requires_grad_() for key, x in inputs.items() if x is not None
        }
        out, state = call(name, inputs | leaves, library, **options)
        results = {"out": out} if state is None else {"out": out, "state": state}
        if name == "rwkv4" and state is not None:
            exponent = drawn.setdefault("exponent", state[:, 2:].detach())
            exact = dtype == F64 and exponent.isfinite().all()
            results["state"] = state if exact else rescaled(state, exponent)
        loss = sum((x * upstream(key, x)).sum() for key, x in results.items())
        loss = loss + sum(x.flatten()[:0].sum() for x in leaves.values())  # even with no token
        grads = torch.autograd.grad(loss, list(leaves.values()))
        return results | {"d" + key: x for key, x in zip(leaves, grads, strict=True)}, state

    expected, _ = evaluate(linattn.reference, torch.Tensor.double)
    actual, state = evaluate(linattn.models, lambda x: x)
    assert actual["out"].dtype == dtype
    for key, x in actual.items():
        bound = max(BOUNDS[x.dtype], BOUNDS[dtype])
        if key == "state":  # which is never rounded to the tokens' dtype
            bound = BOUNDS[state.dtype]
        elif key in ("dw", "dA"):
            bound = max(bound, FLOAT32_DECAY_GRAD[1] * (dtype == F32))
        parts = [..., (slice(None), slice(-LAST_TOKENS, None))]
        for part in parts if key == "out" or key[1:] in TOKENS else parts[:1]:
            exact = expected[key].detach()[part]
            assert_within(x[part], exact, bound, key, max(floor, exact.norm()))
    return actual if state is None else actual | {"state": state}
