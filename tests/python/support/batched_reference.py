"""linattn.reference for long calls with gates, in about √T steps instead of T.

With gates the reference loops over single tokens, at the cost of some calls into torch for each.
Here a sequence is cut into segments, which the reference runs side by side as a batch. A segment
maps the state before it to A·S + B, so the initial states follow from each segment's A and B.
"""

import math
from itertools import pairwise

import torch
from torch.nn.functional import pad

import linattn
from linattn import reference

MOST_STEPS = 256  # a longer sequence is cut


def linear_attention(query, key, value, *, is_causal=False, **options):
    if is_causal:
        return linear_attention_with_state(query, key, value, **options)[0]
    return reference.linear_attention(query, key, value, **options)


def linear_attention_with_state(query, key, value, state=None, **options):
    is_gated = "log_decay" in options or "beta" in options
    # Segments triple the arithmetic, which outweighs the steps unless the state is small.
    pays = key.size(3) <= 32
    if not (is_gated and pays and key.size(2) > MOST_STEPS):
        return reference.linear_attention_with_state(query, key, value, state, **options)
    if "cu_seqlens" in options:
        return each_sequence([query, key, value], state, **options)
    return in_segments([query, key, value], state, **options)


def per_token_gates(options):
    return {n: x for n, x in options.items() if n in ("log_decay", "beta") and x.dim() > 1}


def each_sequence(inputs, state, cu_seqlens, **options):
    outs, finals = [], []
    for n, (begin, end) in enumerate(pairwise(cu_seqlens.tolist())):
        own = {name: x[:, :, begin:end] for name, x in per_token_gates(options).items()}
        if "key_padding_mask" in options:
            own["key_padding_mask"] = options["key_padding_mask"][:, begin:end]
        initial = state and [x[n : n + 1] for x in state]
        tokens = (x[:, :, begin:end] for x in inputs)
        out, final = linear_attention_with_state(*tokens, initial, **options | own)
        outs.append(out)
        finals.append(final)
    out = pad(torch.cat(outs, 2), (0, 0, 0, inputs[0].size(2) - end))
    return out, linattn.State(*map(torch.cat, zip(*finals, strict=True)))


def in_segments(inputs, state, key_padding_mask=None, **options):
    batch, _, length, _ = inputs[1].shape
    size = math.isqrt(length)
    count = math.ceil(length / size)

    def cut(x, fill=0):
        """[B, H, T, ...] to [count·B, H, size, ...]."""
        x = pad(x, (0, 0) * (x.dim() - 3) + (0, count * size - length), value=fill)
        return x.unflatten(2, (count, size)).movedim(2, 0).flatten(0, 1)

    if key_padding_mask is None:
        key_padding_mask = inputs[1].new_zeros(batch, length, dtype=torch.bool)
    options |= {name: cut(x) for name, x in per_token_gates(options).items()}
    options["key_padding_mask"] = cut(key_padding_mask[:, None], True)[:, 0]
    query, key, value = map(cut, inputs)

    def final_state(value, initial, **changes):
        call = reference.linear_attention_with_state
        return call(query, key, value, initial, **options | changes)[1]

    # B is what a segment writes to an empty state, and A what zero values leave of the identity.
    written = final_state(value, None)
    key_dim = written.kv.size(2)
    identity = torch.eye(key_dim).to(written.kv).expand(*written.kv.shape[:3], key_dim)
    zeros = value.new_zeros(*value.shape[:3], key_dim)
    kept = final_state(zeros, (identity, None), normalize=False).kv

    states = [state or [torch.zeros_like(x[:batch]) for x in written]]
    for a, kv, z in zip(*(x.split(batch) for x in (kept, *written)), strict=True):
        last_kv, last_z = states[-1]
        states.append([a @ last_kv + kv, (a @ last_z[..., None])[..., 0] + z if z.numel() else z])
    initial = [torch.cat(x) for x in zip(*states[:-1], strict=True)]
    out, _ = reference.linear_attention_with_state(query, key, value, initial, **options)
    out = out.unflatten(0, (count, batch)).movedim(0, 2).flatten(2, 3)
    return out[:, :, :length], linattn.State(*states[-1])
