"""What "the same as the reference" means for the short convolution, on every back end."""

import math

import torch
from contract import BOUNDS, F32, assert_within

import linattn


def operands(shape, taps, device, dtype=F32, *, rows=None, others=None):
    """Random x, weight, bias and state for shape B,T,C. `others` is the dtype of all but x."""
    batch, _, channels = shape
    rows = batch if rows is None else rows
    shapes = [(channels, taps), (channels,), (rows, channels, taps - 1)]
    x = torch.randn(shape).to(device, dtype)
    return [x, *(torch.randn(size).to(dtype).to(device, others or dtype) for size in shapes)]


def inside_nans(x, offset):
    """The same values, in a view with NaN on every side."""
    buffer = x.new_full([size + 4 for size in x.shape], math.nan)
    view = buffer[tuple(slice(offset, offset + size) for size in x.shape)]
    return view.copy_(x)


def evaluate(library, inputs, upstream, options):
    """Every result and gradient by name. Three inputs make the call without a state."""
    given = dict(zip(("x", "weight", "bias", "state"), inputs, strict=False))
    leaves = {name: x.detach().requires_grad_() for name, x in given.items() if x is not None}
    if "state" in given:
        out, state = library.causal_conv1d_with_state(**leaves, **options)
        results = {"out": out, "state": state}
    else:
        results = {"out": library.causal_conv1d(**leaves, **options)}
    loss = sum((x * upstream(name, x)).sum() for name, x in results.items())
    loss = loss + sum(x.flatten()[:0].sum() for x in leaves.values())  # even with no sequence
    grads = torch.autograd.grad(loss, list(leaves.values()))
    return results | {"d" + name: grad for name, grad in zip(leaves, grads, strict=True)}


def check(inputs, floor=0, **options):
    """Compare a call, gradients included, with the float64 reference, and return what it gave."""
    dtype, drawn = inputs[0].dtype, {}

    def upstream(name, like):
        return drawn.setdefault(name, torch.randn(like.shape).to(dtype)).to(like)

    actual = evaluate(linattn, inputs, upstream, options)
    exact = [None if x is None else x.double() for x in inputs]
    expected = evaluate(linattn.reference, exact, upstream, options)
    assert actual["out"].dtype == actual.get("state", inputs[0]).dtype == dtype
    for name, x in actual.items():
        bound = 0 if name == "state" else BOUNDS[x.dtype]
        assert_within(x, expected[name], bound, name, max(floor, expected[name].detach().norm()))
    return actual


def decode(x, weight, bias, state, key_padding_mask=None, **options):
    """Feed the tokens one at a time, and return all outputs."""
    outs = [x[:, :0]]
    for t in range(x.size(1)):
        mask = None if key_padding_mask is None else key_padding_mask[:, t : t + 1]
        token = x[:, t : t + 1]
        outs.append(
            linattn.causal_conv1d_step(token, weight, bias, state, key_padding_mask=mask, **options)
        )
    return torch.cat(outs, 1)
