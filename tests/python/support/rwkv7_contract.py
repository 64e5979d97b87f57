"""What "the same as the reference" means for RWKV-7, on every back end."""

import torch
from contract import BOUNDS, F32, FLOAT32_DECAY_GRAD, LAST_TOKENS, assert_within
from torch.nn.functional import normalize

import linattn
from linattn.models import rwkv7

TOKENS = ("r", "k", "v", "w", "a", "b")


def operands(shape, device, dtype=F32, *, value_dim=None, rows=None, strength=0.6):
    """As the model makes them, for shape B,T,H,K."""
    batch, length, heads, key_dim = shape
    value_dim = value_dim or key_dim
    unit = normalize(torch.randn(shape), dim=-1)
    drawn = {"r": torch.randn(shape), "k": torch.randn(shape)}
    drawn |= {"v": torch.randn(batch, length, heads, value_dim), "w": -strength * torch.rand(shape)}
    drawn |= {"a": -unit, "b": unit * torch.rand(shape)}
    drawn["initial_state"] = torch.randn(batch if rows is None else rows, heads, key_dim, value_dim)
    wide = torch.promote_types(dtype, F32)
    return {
        n: x.to(device, wide if n in ("w", "initial_state") else dtype) for n, x in drawn.items()
    }


def evaluate(call, inputs, upstream, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out, state = call(**leaves, output_final_state=True, **options)
    loss = (out * upstream[0].to(out)).sum() + (state * upstream[1].to(state)).sum()
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {"out": out, "state": state} | {"d" + n: x for n, x in zip(leaves, grads, strict=True)}


def check(inputs, floor=0, **options):
    """Compare every result and gradient with the float64 reference, and return them."""
    dtype = inputs["r"].dtype
    upstream = [torch.randn(inputs[name].shape).to(dtype) for name in ("v", "initial_state")]
    actual = evaluate(rwkv7, inputs, upstream, **options)
    exact = {name: x.double() for name, x in inputs.items()}
    expected = evaluate(linattn.reference.rwkv7, exact, upstream, **options)
    for name, x in actual.items():
        bound = FLOAT32_DECAY_GRAD[4] if (name, dtype) == ("dw", F32) else BOUNDS[dtype]
        parts = [...] if "state" in name else [..., (slice(None), slice(-LAST_TOKENS, None))]
        for part in parts:
            wanted = expected[name].detach()[part]
            assert_within(x[part], wanted, bound, name, max(floor, wanted.norm()))
    return actual
