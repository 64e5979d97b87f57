"""The short convolution. The standard operator has the channels first, and no mask."""

from onnxscript import ir
from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, float32, is_for_onnxruntime, size, zeroed

_END = 2**63 - 1  # for a Slice


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    state: Value | None,
    activation: str | None,
    key_padding_mask: Value | None,
) -> tuple[Value, Value]:
    size("x", x, 2)  # the number of groups
    history = size("weight", weight, 1) - 1
    if key_padding_mask is None and is_for_onnxruntime():
        return _as_image(x, weight, bias, state, activation, history)
    tokens, state = _swap(zeroed(float32(x), key_padding_mask, 3)), float32(state)
    if key_padding_mask is not None:
        state, tokens, places = _close_gaps(state, tokens, key_padding_mask, history)
    out, state = op.CausalConvWithState(
        tokens,
        op.Unsqueeze(float32(weight), [1]),
        float32(bias),
        state,
        activation=activation or "none",
    )
    if key_padding_mask is not None:
        out = op.GatherElements(out, _for_each_channel(places, out), axis=2)
    return op.Cast(zeroed(_swap(out), key_padding_mask, 3), to=x.dtype), op.Cast(state, to=x.dtype)


def _as_image(
    x: Value,
    weight: Value,
    bias: Value | None,
    state: Value | None,
    activation: str | None,
    history: int,
) -> tuple[Value, Value]:
    """A 2-D ``Conv`` on an image of one row. ONNX Runtime runs that on blocks of channels, and
    merges the transposes into its change of layout."""
    if state is None:
        inputs = op.Pad(float32(x), [history, 0], 0.0, [1])
    else:
        inputs = op.Concat(_swap(float32(state)), float32(x), axis=1)
    image = op.Transpose(op.Unsqueeze(inputs, [1]), perm=[0, 3, 1, 2])
    image = op.Conv(image, op.Unsqueeze(float32(weight), [1, 2]), float32(bias), group=x.shape[2])
    out = op.Squeeze(op.Transpose(image, perm=[0, 2, 3, 1]), [1])
    if activation is not None:
        out = out * op.Sigmoid(out)
    state = _swap(op.Slice(inputs, op.Shape(x, start=1, end=2), [_END], [1]))
    return op.Cast(out, to=x.dtype), op.Cast(state, to=x.dtype)


def _close_gaps(
    state: Value | None, tokens: Value, mask: Value, history: int
) -> tuple[Value, Value, Value]:
    """Move the ignored tokens in front of the state, so that no tap of another token meets them.

    Returns the new state and tokens, and where among those each kept token now is, ``[B, T]``.
    """
    inputs = (
        op.Pad(tokens, [history, 0], 0.0, [2])
        if state is None
        else op.Concat(state, tokens, axis=2)
    )
    is_ignored = op.Pad(op.Cast(mask, to=ir.DataType.INT64), [history, 0], None, [1])
    # An ignored token goes to its number among the ignored. Any other moves back past those that
    # follow it.
    ignored_before = op.CumSum(is_ignored, 1, exclusive=1)
    ignored_after = op.CumSum(is_ignored, 1, reverse=1)
    positions = op.Range(0, op.Squeeze(op.Shape(inputs, start=2)), 1)
    places = op.Where(op.Equal(is_ignored, 1), ignored_before, op.Add(positions, ignored_after))
    inputs = op.ScatterElements(inputs, _for_each_channel(places, inputs), inputs, axis=2)
    return (
        op.Slice(inputs, [0], [history], [2]),
        op.Slice(inputs, [history], [_END], [2]),
        op.Max(op.Sub(op.Slice(places, [history], [_END], [1]), history), 0),
    )


def _for_each_channel(places: Value, like: Value) -> Value:
    return op.Expand(op.Unsqueeze(places, [1]), op.Shape(like))


def _swap(x: Value) -> Value:
    """Between ``[B, T, C]`` and ``[B, C, T]``."""
    return op.Transpose(x, perm=[0, 2, 1])
