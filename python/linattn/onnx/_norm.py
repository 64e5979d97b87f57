"""The gated RMS norm."""

from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, float32, size


def gated_rms_norm(
    x: Value,
    gate: Value | None,
    weight: Value | None,
    eps: float,
    group_size: int | None,
    activation: str,
    gate_first: bool,
) -> tuple[Value]:
    channels = size("x", x, len(x.shape) - 1)
    group_size = group_size or channels
    y, factor = float32(x), None if gate is None else _activated(float32(gate), activation)
    if factor is not None and gate_first:
        y = y * factor
    if weight is not None and group_size == channels:
        y = op.RMSNormalization(y, float32(weight), epsilon=eps)
    else:
        ones = op.Constant(value_floats=[1.0] * group_size)
        groups = op.RMSNormalization(op.Reshape(y, [-1, group_size]), ones, epsilon=eps)
        y = op.Reshape(groups, op.Shape(x), allowzero=1)
        y = y if weight is None else y * float32(weight)
    if factor is not None and not gate_first:
        y = y * factor
    return (op.Cast(y, to=x.dtype),)


def _activated(gate: Value, activation: str) -> Value:
    return gate * op.Sigmoid(gate) if activation == "silu" else op.Sigmoid(gate)
