"""The diagonal scans, as linear attention in which each channel is a head with values of size 1."""

from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, float32, recur, reshaped, shared, size, zeroed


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
    step = float32(dt) if dt_bias is None else float32(dt) + float32(dt_bias)
    step = op.Clip(op.Softplus(step) if dt_softplus else step, dt_min, dt_max)
    query, key = (reshaped(shared(float32(y), groups, channels), width) for y in (C, B))
    log_decay = reshaped(op.Unsqueeze(step, [3]) * float32(A), width)
    key, value, log_decay = (
        zeroed(y, key_padding_mask, 3) for y in (key, step * inputs, log_decay)
    )

    state = None if state is None else op.Unsqueeze(float32(state), [3])
    out, state = recur(
        (query, key, value), state, log_decay, None, query_heads=channels, heads=channels
    )
    if D is not None:
        out = out + float32(D) * inputs
    if z is not None:
        gate = float32(z)
        out = out * gate * op.Sigmoid(gate)
    return op.Cast(zeroed(out, key_padding_mask, 3), to=x.dtype), op.Squeeze(state, [3])
