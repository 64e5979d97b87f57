"""Linear attention. The standard operator has no φ and no normaliser, so φ comes before it, and z
is the column of its state that a value of 1 writes."""

from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, float32, recur, refuse, reshaped, shared, size, zeroed

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_L2NORM_EPS = 1e-6


def attention(
    query: Value,
    key: Value,
    value: Value,
    kv: Value | None,
    z: Value | None,
    is_causal: bool,
    feature_map: str,
    normalize: bool,
    eps: float,
    scale: float | None,
    key_padding_mask: Value | None,
    log_decay: Value | None,
    beta: Value | None,
) -> tuple[Value, Value, Value]:
    heads, key_dim = size("value", value, 1), size("key", key, 3)
    out_heads, value_dim = max(heads, size("query", query, 1)), size("value", value, 3)
    if scale is None:
        scale = 1.0 if normalize else key_dim**-0.5

    q, k, v = (op.Transpose(float32(x), perm=_SWAP_HEADS_AND_TOKENS) for x in (query, key, value))
    q = shared(_features(q, feature_map) * scale, size("query", query, 1), out_heads)
    k = shared(zeroed(_features(k, feature_map), key_padding_mask, 4), size("key", key, 1), heads)
    v = zeroed(v, key_padding_mask, 4)
    state, columns = kv, value_dim
    if normalize:
        v, columns = op.Pad(v, [0, 1], 1.0, [3]), value_dim + 1
        state = None if kv is None else op.Concat(kv, op.Unsqueeze(z, [3]), axis=3)

    if is_causal:
        widths = (out_heads * key_dim, heads * key_dim, heads * columns)
        tokens = [reshaped(x, width) for x, width in zip((q, k, v), widths, strict=True)]
        gates = (zeroed(_gates(x, key, heads), key_padding_mask, 3) for x in (log_decay, beta))
        out, state = recur(tokens, state, *gates, query_heads=out_heads, heads=heads)
        out = reshaped(out, out_heads, columns)
    else:  # no recurrence, only two products
        state = op.Einsum(k, v, equation="bthk,bthv->bhkv")
        of_query = [h * heads // out_heads for h in range(out_heads)]
        out = op.Einsum(q, op.Gather(state, of_query, axis=1), equation="bthk,bhkv->bthv")

    if normalize:
        numerator, denominator = _split_last_column(out)
        denominator = op.Unsqueeze(denominator, [3]) + eps
        out = op.Where(op.Equal(denominator, 0.0), 0.0, numerator / denominator)
        state, z = _split_last_column(state)
    else:
        z = op.ConstantOfShape(op.Pad(op.Shape(state, end=2), [0, 1]))  # [B, H, 0]
    return op.Cast(op.Transpose(out, perm=_SWAP_HEADS_AND_TOKENS), to=query.dtype), state, z


def gated_attention(
    q: Value,
    k: Value,
    v: Value,
    state: Value | None,
    g: Value | None,
    beta: Value | None,
    scale: float | None,
    key_padding_mask: Value | None,
    use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool,
    A_log: Value | None,
    dt_bias: Value | None,
    lower_bound: float | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> tuple[Value, Value]:
    heads, key_dim, value_dim = size("v", v, 2), size("k", k, 3), size("v", v, 3)
    out_heads = max(heads, size("q", q, 2))
    phi = "l2norm" if use_qk_l2norm_in_kernel else "identity"
    query, key = (_features(zeroed(float32(x), key_padding_mask, 4), phi) for x in (q, k))
    query = query * (key_dim**-0.5 if scale is None else scale)
    tokens = [
        reshaped(shared(query, size("q", q, 2), out_heads), out_heads * key_dim),
        reshaped(shared(key, size("k", k, 2), heads), heads * key_dim),
        reshaped(zeroed(float32(v), key_padding_mask, 4), heads * value_dim),
    ]
    log_decay, beta = float32(g), float32(beta)
    if g is not None and len(g.shape) == 1:
        log_decay = op.Expand(log_decay, op.Pad(op.Shape(v, end=2), [0, 1], 1))
    elif g is not None:
        width = key_dim if len(g.shape) == 4 else 1
        log_decay = reshaped(log_decay, heads * width)
        if use_gate_in_kernel:
            log_decay = _raw_decay(log_decay, A_log, dt_bias, lower_bound, heads, width)
    if use_beta_sigmoid_in_kernel:
        beta = op.Sigmoid(beta) * 2.0 if allow_neg_eigval else op.Sigmoid(beta)
    gates = (zeroed(x, key_padding_mask, 3) for x in (log_decay, beta))
    out, state = recur(tokens, state, *gates, query_heads=out_heads, heads=heads)
    return op.Cast(reshaped(out, out_heads, value_dim), to=v.dtype), state


def weighted_attention(
    q: Value,
    k: Value,
    v: Value,
    g: Value,
    weight: Value,
    state: Value | None,
    scale: float | None,
    key_padding_mask: Value | None,
    divisor: Value | None,
    own_weight: Value | None,
    rank: int,
) -> tuple[Value, Value]:
    """The weights go into v, and the own weights correct each token's pair with itself."""
    if rank != 1:
        refuse("Mamba-3's MIMO form", "its LinearAttention reads no later position")
    values, weights = float32(v), op.Unsqueeze(float32(weight), [3])
    unused = (False, False, None, None, None, False, False)
    weighted = values * weights
    weighted.shape, weighted.dtype = v.shape, values.dtype
    out, state = gated_attention(q, k, weighted, state, g, None, scale, key_padding_mask, *unused)
    if own_weight is not None:
        heads = max(size("v", v, 2), size("q", q, 2))
        query, key = (
            shared(float32(x), size(name, x, 2), heads) for name, x in (("q", q), ("k", k))
        )
        factor = size("k", k, 3) ** -0.5 if scale is None else scale
        lacking = values * (op.Unsqueeze(float32(own_weight), [3]) - weights) * factor
        own = op.ReduceSum(query * key, [3]) * shared(lacking, size("v", v, 2), heads)
        out = out + zeroed(own, key_padding_mask, 4)
    if divisor is not None:
        out = zeroed(out / op.Unsqueeze(float32(divisor), [3]), key_padding_mask, 4)
    return op.Cast(out, to=v.dtype), state


def _raw_decay(
    a: Value,
    A_log: Value | None,
    dt_bias: Value | None,
    lower_bound: float | None,
    heads: int,
    width: int,
) -> Value:
    """The log decay for ``a`` of ``[B, T, heads·width]``."""
    x = a if dt_bias is None else a + float32(dt_bias)
    rate = 1.0
    if A_log is not None:
        rate = op.Gather(op.Exp(float32(A_log)), [c // width for c in range(heads * width)])
    if lower_bound is None:
        return op.Neg(op.Softplus(x) * rate)
    return op.Sigmoid(x * rate) * float(lower_bound)


def _features(x: Value, feature_map: str) -> Value:
    if feature_map == "elu":  # Elu(x) + 1 would cancel to 0 for very negative x
        return op.Where(x > 0.0, x + 1.0, op.Exp(x))
    if feature_map == "relu":
        return op.Relu(x)
    if feature_map == "l2norm":
        return x / op.Sqrt(op.ReduceSumSquare(x, [3]) + _L2NORM_EPS)
    return x


def _gates(gates: Value | None, key: Value, heads: int) -> Value | None:
    """From ``[H]``, ``[B, H, T]`` or ``[B, H, T, K]`` to ``[B, T, H]`` or ``[B, T, H·K]``."""
    if gates is None:
        return None
    if len(gates.shape) == 1:
        return op.Expand(float32(gates), op.Pad(op.Gather(op.Shape(key), [0, 2]), [0, 1], 1))
    if len(gates.shape) == 3:
        return op.Transpose(float32(gates), perm=[0, 2, 1])
    tokens_first = op.Transpose(float32(gates), perm=_SWAP_HEADS_AND_TOKENS)
    return reshaped(tokens_first, heads * size("key", key, 3))


def _split_last_column(x: Value) -> tuple[Value, Value]:
    return op.Slice(x, [0], [-1], [3]), op.Gather(x, -1, axis=3)
