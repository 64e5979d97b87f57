"""What "the same as the reference" means for windowed attention, on every back end."""

from functools import partial

import contract
import torch
from contract import BOUNDS, F32, LAST_TOKENS, assert_within, exact, tokens

import linattn

FLOATING = ("kv", "z", "key", "value")  # of a WindowState

decode = partial(contract.decode, step=linattn.windowed_decode_step)


def used_state(inputs, lengths, **options):
    """The states after so many earlier tokens, one for each of `lengths`."""
    query, key, value = inputs
    shape = (len(lengths), value.size(1), max(lengths, default=0), key.size(3))
    heads = (query.size(1), key.size(1))
    earlier = tokens(shape, key.device, key.dtype, heads=heads, value_dim=value.size(3))
    mask = (torch.arange(shape[2]) >= torch.tensor(lengths, dtype=int)[:, None]).to(key.device)
    sizes = {name: options[name] for name in ("window", "sinks", "feature_map") if name in options}
    with torch.no_grad():
        return linattn.reference.windowed_attention_with_state(
            *earlier, key_padding_mask=mask, **sizes
        )[1]


def evaluate(library, inputs, state, upstream, options):
    """Every result and every gradient by name. `state` is False for the call without one."""
    leaves = dict(zip(("query", "key", "value"), inputs, strict=True))
    leaves |= {f"state.{name}": getattr(state, name) for name in FLOATING if state}
    if isinstance(weight := options.get("linear_log_weight"), torch.Tensor):
        leaves["weight"] = weight
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    if "weight" in leaves:
        options = options | {"linear_log_weight": leaves["weight"]}
    qkv = [leaves[name] for name in ("query", "key", "value")]
    if state is False:
        results = {"out": library.windowed_attention(*qkv, **options)}
    else:
        given = state and state._replace(**{name: leaves[f"state.{name}"] for name in FLOATING})
        out, final = library.windowed_attention_with_state(*qkv, given, **options)
        results = {"out": out} | {f"state.{name}": x for name, x in final._asdict().items()}
    loss = sum((x * upstream(name, x)).sum() for name, x in results.items())
    loss = loss + sum(x.flatten()[:0].sum() for x in leaves.values())  # even with no sequence
    grads = torch.autograd.grad(loss, list(leaves.values()))
    return results | {"d" + name: grad for name, grad in zip(leaves, grads, strict=True)}


def check(inputs, state=False, *, floor=0, **options):
    """Compare a call, gradients included, with the float64 reference, and return what it gave.

    `floor` is as in contract.check: for calls in which a gradient may vanish.
    """
    dtype, drawn = inputs[0].dtype, {}

    def upstream(name, like):
        return drawn.setdefault(name, torch.randn(like.shape).to(dtype)).to(like)

    actual = evaluate(linattn, inputs, state, upstream, options)
    exact_options = {name: exact(x) for name, x in options.items()}
    expected = evaluate(
        linattn.reference, [*map(exact, inputs)], exact(state), upstream, exact_options
    )
    for name, x in actual.items():
        if name in ("state.key", "state.value", "state.length"):
            assert torch.equal(x, expected[name].to(x.dtype)), name
            continue
        if name != "dweight":
            assert x.dtype == (torch.promote_types(dtype, F32) if "state" in name else dtype), name
        bound = max(BOUNDS[dtype], BOUNDS[x.dtype])
        has_last = x.dim() == 4 and "state" not in name and x.size(2) > LAST_TOKENS
        for part in [..., (..., slice(-LAST_TOKENS, None), slice(None))][: 1 + has_last]:
            norm = expected[name].detach()[part].norm()
            if name == "dweight":  # one sum over all tokens, of this usual size
                norm = max(norm, expected["dvalue"].norm() / 4)
            if floor:
                norm = max(floor, norm, expected["dvalue"][part].norm() * name.startswith("d"))
            assert_within(x[part], expected[name][part], bound, name, norm)
    return actual


def check_decode(inputs, state, floor=0, **options):
    """Compare stepwise decoding from `state`, which it updates, with the float64 reference."""
    out, final = linattn.reference.windowed_attention_with_state(
        *map(exact, inputs), exact(state), **{name: exact(x) for name, x in options.items()}
    )
    actual = decode(inputs, state, **options)
    assert_within(actual, out, BOUNDS[actual.dtype], "out", max(floor, out.norm()))
    for name, x, expected in zip(state._fields, state, final, strict=True):
        assert_within(x, expected, BOUNDS[x.dtype] if name in ("kv", "z") else 0, name)
