"""``causal_conv1d_forward`` of ``transformers``, on linattn's convolution.

The cache keeps a layer's last W inputs, ``[B, C, W]``, of which the oldest is never read again. A
cache that records its past keeps all since it was last cropped.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from linattn._core.documents import end_to_end
from linattn._core.dtypes import without_autocast
from linattn._core.torch_private import member
from linattn._ops.convolution import causal_conv1d, causal_conv1d_with_state, step_on_last_inputs
from linattn._pickles import pickled

from .._calls.caches import RecurrentCache, count_tokens
from .family import Slot
from .layer_call import LayerCall, layer_call, refuse_arguments
from .submodules import on_each_document, plain

_SILU = ("silu", "swish")


@pickled
class Convolution(Slot):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return convolve(*args, **kwargs)


def convolution_of(layer: nn.Module) -> Any:
    return getattr(layer, "conv1d", getattr(layer, "conv_1d", None))


def why_left_alone(conv: nn.Module | None) -> str | None:
    """Why linattn's convolution cannot replace this one, or None if it can."""
    if conv is None:
        return None
    if any(x.dilation[0] != 1 for x in _convolutions_in(conv)):
        return "is dilated"
    return None


def _convolutions_in(conv: nn.Module) -> list[nn.Conv1d]:
    """The module itself, or those inside a wrapper."""
    found = [x for x in conv.modules() if isinstance(x, nn.Conv1d)]
    if not found:
        raise ValueError(
            "linattn: a layer's convolution must be or wrap an nn.Conv1d, "
            f"got {type(conv).__name__}"
        )
    return found


def _width(conv: nn.Module) -> int:
    return max(x.kernel_size[0] for x in _convolutions_in(conv))


def convolutions_left(model: nn.Module, layers: list[Any]) -> list[str]:
    """A phrase for each convolution over the model's tokens that is not replaced."""
    replaced = [x for x in map(convolution_of, layers) if x is not None and not why_left_alone(x)]
    ours = [conv for x in replaced for conv in _convolutions_in(x)]
    return [
        f"the convolution {name} {why_left_alone(conv) or 'is outside the recurrent layers'}"
        for name, conv in model.named_modules()
        if isinstance(conv, nn.Conv1d) and conv not in ours
    ]


def convolve(
    conv1d: nn.Module,
    hidden_states: Tensor,
    cache: RecurrentCache | None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: Any,
) -> Tensor:
    """``[B, C, T]`` to ``[B, C, T]``. Layers pass and expect transposed ``[B, T, C]`` tensors."""
    refuse_arguments(options, ())
    x, call = hidden_states.mT, layer_call(options)
    return convolve_tokens(conv1d, x, cache, layer_idx, activation, call, state_idx).mT


def convolve_tokens(
    conv1d: nn.Module,
    x: Tensor,
    cache: RecurrentCache | None,
    layer_idx: int,
    activation: str | None,
    call: LayerCall,
    state_idx: int = 0,
) -> Tensor:
    """``[B, T, C]`` to ``[B, T, C]``."""
    past = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
    conv = plain(conv1d, nn.Conv1d)
    fits = conv is not None and _fits_the_kernel(conv)
    width = conv.kernel_size[0] if fits else _width(conv1d)
    fused = "silu" if fits and activation in _SILU else None

    if fits and cache is not None and past is not None and call.can_step_convolution(x, past):
        y = _step(x, conv, past, fused, call.padding)
        count_tokens(cache, layer_idx, state_idx, x.size(1))
    else:
        # A copy of W - 1 columns, since the cache overwrites its own before the backward pass.
        start = None if past is None else pad(past, (width - 1 - past.size(2), 0)).to(x.dtype)
        if fits:
            y = _sequence(x, conv, start, fused, call)
        else:
            y = _by_calling(x, conv1d, start, width, call)
        if cache is not None:
            with without_autocast(x):
                _store(x, past, call, cache, layer_idx, state_idx, width)
    if activation is not None and fused is None:
        from transformers.activations import ACT2FN

        with without_autocast(y):
            y = ACT2FN[activation](y)
    return y


def _fits_the_kernel(conv: nn.Conv1d) -> bool:
    """Whether it is causal and depthwise, as the layer made it."""
    width = conv.kernel_size[0]
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels
    is_causal = conv.padding == (width - 1,) and conv.dilation == conv.stride == (1,)
    return is_depthwise and is_causal


def _weight_and_bias(conv: nn.Conv1d, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """``[C, W]`` and ``[C]``, in x's dtype, or in float32 if x is in half precision."""
    weight, bias = member(conv, "weight").squeeze(1), member(conv, "bias")
    if weight.dtype != x.dtype and (weight.dtype != torch.float32 or x.dtype == torch.float64):
        return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return weight, bias


def _step(
    x: Tensor, conv: nn.Conv1d, past: Tensor, activation: str | None, padding: Tensor | None
) -> Tensor:
    weight, bias = _weight_and_bias(conv, x)
    with without_autocast(x):  # x has the dtype that the layer expects back
        return step_on_last_inputs(x, weight, bias, past, activation, padding)


def _sequence(
    x: Tensor, conv: nn.Conv1d, start: Tensor | None, activation: str | None, call: LayerCall
) -> Tensor:
    weight, bias = _weight_and_bias(conv, x)
    with without_autocast(x):
        if call.documents is not None:
            packed = call.documents.keywords(call.padding)
            y = causal_conv1d(end_to_end(x), weight, bias, activation=activation, **packed)
            return y.view(x.shape)
        options: dict[str, Any] = {"activation": activation, "key_padding_mask": call.padding}
        if start is None:
            return causal_conv1d(x, weight, bias, **options)
        return causal_conv1d_with_state(x, weight, bias, start, **options)[0]


def _by_calling(
    x: Tensor, conv: nn.Module, start: Tensor | None, width: int, call: LayerCall
) -> Tensor:
    """The convolution by a call of its module, which pads both ends with W - 1 zeros."""

    def causal(tokens: Tensor) -> Tensor:
        y, length = conv(tokens.mT), tokens.size(1)
        if y.size(2) != length + width - 1:
            raise ValueError(
                f"linattn: a layer's convolution must have padding={width - 1} and no stride or "
                f"dilation, but {type(conv).__name__} made {y.size(2)} tokens of {length}"
            )
        return y[..., :length].mT.to(x.dtype)

    return on_each_document(causal, x, None if start is None else start.mT, width - 1, call)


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
