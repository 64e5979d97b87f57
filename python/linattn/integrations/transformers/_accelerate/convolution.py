"""``causal_conv1d_forward`` of ``transformers``, on linattn's convolution.

The cache keeps a layer's last W inputs, ``[B, C, W]``, of which the oldest is never read again. A
cache that records its past keeps all since it was last cropped.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from linattn._core.documents import end_to_end
from linattn._core.dtypes import without_autocast
from linattn._core.limits import MAX_CONV_SIZE
from linattn._ops.convolution import causal_conv1d, causal_conv1d_step, causal_conv1d_with_state
from linattn._pickles import pickled

from .._calls.caches import RecurrentCache
from .family import Slot
from .layer_call import LayerCall, layer_call, refuse_arguments

_SILU = ("silu", "swish")


@pickled
class Convolution(Slot):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return convolve(*args, **kwargs)


def convolution_of(layer: nn.Module) -> Any:
    return getattr(layer, "conv1d", getattr(layer, "conv_1d", None))


def why_left_alone(conv: nn.Conv1d | None) -> str | None:
    """Why linattn's convolution cannot replace this one, or None if it can."""
    if conv is None:
        return None
    if conv.dilation[0] != 1:
        return "is dilated"
    if conv.kernel_size[0] > MAX_CONV_SIZE:
        return f"is wider than {MAX_CONV_SIZE}"
    return None


def convolutions_left(model: nn.Module, layers: list[Any]) -> list[str]:
    """A phrase for each convolution over the model's tokens that is not replaced."""
    ours = [conv for conv in map(convolution_of, layers) if why_left_alone(conv) is None]
    return [
        f"the convolution {name} {why_left_alone(conv) or 'is outside the recurrent layers'}"
        for name, conv in model.named_modules()
        if isinstance(conv, nn.Conv1d) and conv not in ours
    ]


def convolve(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: RecurrentCache | None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: Any,
) -> Tensor:
    """``[B, C, T]`` to ``[B, C, T]``. Layers pass and expect transposed ``[B, T, C]`` tensors."""
    refuse_arguments(options, ())
    call, x = layer_call(options), hidden_states.mT
    weight, bias = weight_and_bias(conv1d, x)
    fused = "silu" if activation in _SILU else None
    past = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)

    with without_autocast(x):  # x has the dtype that the layer expects back
        if cache is not None and past is not None and call.can_step_convolution(x, past):
            y = _step(x, weight, bias, past, fused, call.padding)
            cache.increase_count(layer_idx, state_idx)
        else:
            y = _sequence(x, weight, bias, past, fused, call)
            if cache is not None:
                _store(x, past, call, cache, layer_idx, state_idx, weight.size(1))
    if activation is not None and fused is None:
        from transformers.activations import ACT2FN

        y = ACT2FN[activation](y)
    return y.mT


def weight_and_bias(conv: nn.Conv1d, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """``[C, W]`` and ``[C]``, in x's dtype, or in float32 if x is in half precision."""
    weight, bias = conv.weight[:, 0], conv.bias
    if weight.dtype != x.dtype and (weight.dtype != torch.float32 or x.dtype == torch.float64):
        return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return weight, bias


def continue_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, call: LayerCall
) -> tuple[Tensor, Tensor]:
    """``causal_conv1d_with_state`` on the call's tokens, for a state that is outside the cache."""
    start = call.start(None if state is None else state.to(x.dtype))
    with without_autocast(x):
        return call.run(partial(causal_conv1d_with_state, weight=weight, bias=bias, state=start), x)


def _step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    past: Tensor,
    activation: str | None,
    padding: Tensor | None,
) -> Tensor:
    # The unread column is kept too, so that the cache equals the untouched layer's.
    past[..., 0] = past[..., 1] if past.size(2) > 1 else x[:, 0]
    return causal_conv1d_step(
        x, weight, bias, past[..., 1:], activation=activation, key_padding_mask=padding
    )


def _sequence(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    past: Tensor | None,
    activation: str | None,
    call: LayerCall,
) -> Tensor:
    if call.documents is not None:
        packed = call.documents.keywords(call.padding)
        y = causal_conv1d(end_to_end(x), weight, bias, activation=activation, **packed)
        return y.view(x.shape)
    options: dict[str, Any] = {"activation": activation, "key_padding_mask": call.padding}
    if past is None:
        return causal_conv1d(x, weight, bias, **options)
    # A copy of W - 1 columns, since the cache overwrites its own before the backward pass.
    state = pad(past, (weight.size(1) - 1 - past.size(2), 0)).to(x.dtype)
    return causal_conv1d_with_state(x, weight, bias, state, **options)[0]


def _store(
    x: Tensor,
    past: Tensor | None,
    call: LayerCall,
    cache: RecurrentCache,
    layer_idx: int,
    state_idx: int,
    width: int,
) -> None:
    """Append x to the cache, but for padding and for the documents before each row's last."""
    unwanted = call.padding
    if call.documents is not None:
        earlier = call.documents.numbers != call.documents.numbers[:, -1:]
        unwanted = earlier if unwanted is None else earlier | unwanted
    if unwanted is None:
        cache.update_conv_state(x.mT, layer_idx, state_idx=state_idx, conv_kernel_size=width)
        return
    records, inputs = cache.is_recording_past(layer_idx), x
    if past is not None:
        inputs, unwanted = torch.cat([past.mT, x], 1), pad(unwanted, (past.size(2), 0))
    kept = _last_wanted(inputs, unwanted, inputs.size(1) if records else width)
    # This counts the tokens. A cache that records adopts the tensor, which must not be x itself.
    new = x.mT.clone() if records else x.mT
    cache.update_conv_state(new, layer_idx, state_idx=state_idx, conv_kernel_size=width)
    stored = cache.get_conv_state(layer_idx, state_idx=state_idx)
    assert stored is not None
    stored.copy_(kept.mT)


def _last_wanted(x: Tensor, unwanted: Tensor, count: int) -> Tensor:
    """``[B, count, C]``: the last wanted tokens of each row, after zeros if there are fewer."""
    columns = unwanted.byte().argsort(dim=1, descending=True, stable=True)[:, -count:]
    rows = torch.arange(x.size(0), device=x.device)[:, None]
    last = x[rows, columns].masked_fill(unwanted[rows, columns, None], 0)
    return pad(last, (0, 0, count - last.size(1), 0))
