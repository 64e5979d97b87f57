"""The diagonal scans, as linear attention in which each channel is a head with values of size 1,
and Mamba-2, which has the selective scan's step size, skip and gate."""

from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, float32, recur, reshaped, shared, size, zeroed

_TRANSPOSE_STATE = [0, 1, 3, 2]


def gated_scan(
    x: Value, g: Value, state: Value | None, key_padding_mask: Value | None
) -> tuple[Value, Value]:
    """Queries and keys are the number 1."""
    channels = size("x", x, 2)
    value, log_decay = (zeroed(float32(y), key_padding_mask, 3) for y in (x, g))
    ones = op.Expand(1.0, op.Shape(x))
    state = None if state is None else op.Unsqueeze(float32(state), [2, 3])
    out, state = recur(
        (ones, ones, value), state, log_decay, None, query_heads=channels, heads=channels
    )
    return op.Cast(zeroed(out, key_padding_mask, 3), to=x.dtype), op.Squeeze(state, [2, 3])


def selective_scan(
    x: Value,
    dt: Value,
    A: Value,
    B: Value,
    C: Value,
    state: Value | None,
    D: Value | None,
    z: Value | None,
    dt_bias: Value | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
    key_padding_mask: Value | None,
) -> tuple[Value, Value]:
    """The query is C, the key B, the value Δ·x and the log decay Δ·A."""
    channels, groups = size("x", x, 2), size("B", B, 2)
    width, inputs = channels * size("A", A, 1), float32(x)
    step = _step_sizes(dt, dt_bias, dt_softplus, dt_min, dt_max)
    query, key = (reshaped(shared(float32(y), groups, channels), width) for y in (C, B))
    log_decay = reshaped(op.Unsqueeze(step, [3]) * float32(A), width)
    key, value, log_decay = (
        zeroed(y, key_padding_mask, 3) for y in (key, step * inputs, log_decay)
    )

    state = None if state is None else op.Unsqueeze(float32(state), [3])
    out, state = recur(
        (query, key, value), state, log_decay, None, query_heads=channels, heads=channels
    )
    out = _skip_and_gate(out, inputs, D, z)
    return op.Cast(zeroed(out, key_padding_mask, 3), to=x.dtype), op.Squeeze(state, [3])


def ssd(
    x: Value,
    dt: Value,
    A: Value,
    B: Value,
    C: Value,
    state: Value | None,
    D: Value | None,
    z: Value | None,
    dt_bias: Value | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
    key_padding_mask: Value | None,
    A_is_log: bool,
) -> tuple[Value, Value]:
    """The same, for heads of any size and a decay for each. The state is the transpose of h."""
    heads, value_dim, key_dim = size("x", x, 2), size("x", x, 3), size("B", B, 3)
    inputs, step = float32(x), _step_sizes(dt, dt_bias, dt_softplus, dt_min, dt_max)
    query, key = (
        reshaped(shared(float32(y), size(name, y, 2), heads), heads * key_dim)
        for name, y in (("C", C), ("B", B))
    )
    value = reshaped(op.Unsqueeze(step, [3]) * inputs, heads * value_dim)
    rate = op.Neg(op.Exp(float32(A))) if A_is_log else float32(A)
    key, value, log_decay = (zeroed(y, key_padding_mask, 3) for y in (key, value, step * rate))

    state = None if state is None else op.Transpose(state, perm=_TRANSPOSE_STATE)
    out, state = recur((query, key, value), state, log_decay, None, query_heads=heads, heads=heads)
    if D is not None and len(D.shape) == 1:
        D = op.Unsqueeze(D, [1])
    out = _skip_and_gate(reshaped(out, heads, value_dim), inputs, D, z)
    state = op.Transpose(state, perm=_TRANSPOSE_STATE)
    return op.Cast(zeroed(out, key_padding_mask, 4), to=x.dtype), state


def _step_sizes(
    dt: Value, bias: Value | None, softplus: bool, low: float, high: float | None
) -> Value:
    step = float32(dt) if bias is None else float32(dt) + float32(bias)
    return op.Clip(op.Softplus(step) if softplus else step, low, high)


def _skip_and_gate(out: Value, x: Value, D: Value | None, z: Value | None) -> Value:
    if D is not None:
        out = out + float32(D) * x
    if z is not None:
        gate = float32(z)
        out = out * gate * op.Sigmoid(gate)
    return out
