"""RWKV-6. The standard operator reads the state after a token's write, so its queries are one token
early. The first token reads the initial state itself."""

from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, float32, recur, reshaped, shared, size, zeroed

_END = 2**62  # of a slice


def rwkv6(
    r: Value,
    k: Value,
    v: Value,
    w: Value,
    u: Value,
    state: Value | None,
    scale: float | None,
    key_padding_mask: Value | None,
) -> tuple[Value, Value]:
    heads, value_dim, key_dim = size("v", v, 2), size("v", v, 3), size("r", r, 3)
    out_heads = max(heads, size("r", r, 2))
    query, key, value, log_decay = (zeroed(float32(x), key_padding_mask, 4) for x in (r, k, v, w))
    query = shared(query, size("r", r, 2), out_heads) * (key_dim**-0.5 if scale is None else scale)
    key = shared(key, size("k", k, 2), heads)

    early = op.Slice(op.Pad(query, [0, 1], 0.0, [1]), [1], [_END], [1])
    tokens = [
        reshaped(early, out_heads * key_dim),
        reshaped(key, heads * key_dim),
        reshaped(value, heads * value_dim),
    ]
    log_decay = reshaped(log_decay, heads * key_dim)
    out, final = recur(tokens, state, log_decay, None, query_heads=out_heads, heads=heads)
    out = reshaped(out, out_heads, value_dim)
    if state is None:
        out = op.Pad(out, [1, 0], 0.0, [1])
    else:
        first = op.MatMul(
            op.Unsqueeze(op.Slice(query, [0], [1], [1]), [3]), op.Unsqueeze(state, [1])
        )
        out = op.Concat(op.Squeeze(first, [3]), out, axis=1)
    out = op.Slice(out, [0], [-1], [1]) + op.ReduceSum(query * float32(u) * key, [3]) * value
    return op.Cast(zeroed(out, key_padding_mask, 4), to=r.dtype), final
