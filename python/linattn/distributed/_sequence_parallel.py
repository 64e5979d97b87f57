"""Makes a layer take its rank's slice of the tokens, and checks that all ranks call it alike."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from linattn._core.checks import describe, has_values
from linattn._core.dtypes import autocast_dtype
from linattn._core.in_place import needs_gradient
from linattn._core.padding import ignored_tokens
from linattn._pickles import pickled
from linattn.distributed import _layers, _ranks
from linattn.distributed._slices import locate
from linattn.nn import GatedDeltaNet, LinearAttention, Mamba2, Mamba3, WindowedAttention

_Layer = TypeVar("_Layer", bound=nn.Module)
_RUNS: dict[type[nn.Module], Callable[..., Tensor]] = {
    LinearAttention: _layers.run_linear,
    WindowedAttention: _layers.run_windowed,
    GatedDeltaNet: _layers.run_block,
    Mamba2: _layers.run_block,
    Mamba3: _layers.run_mamba3,
}
_FIELDS = (
    "the batch size",
    "the dtype",
    "cu_seqlens, which counts the tokens of all ranks,",
    "the layer's class and options",
    "the layer's weights",
    "the weights and the kind of feature_map",
    "which of x and the parameters require a gradient",  # it decides what the backward pass gathers
)
_SAMPLE = 16  # so many of a parameter's values show that the ranks were seeded differently


def sequence_parallel(layer: _Layer, group: "dist.ProcessGroup | None" = None) -> _Layer:
    """Make a causal layer of :mod:`linattn.nn` take this rank's slice of the tokens; return it.

    ``layer(x, key_padding_mask, cu_seqlens)`` then gives this rank's slice of what the layer would
    give on all ranks' tokens, in rank order. x and the mask are slices of any length, 0 included.
    ``cu_seqlens`` counts the tokens of all ranks, and is the same on each. All ranks of ``group``
    must make each call, and all or none its backward pass. A parameter's gradient is this rank's
    share of the sum.

    The layer is changed in place, and only in ``forward``, which then takes no state. Its
    ``state_dict`` and its other methods stay as they are.
    """
    _find_run(layer)
    if not isinstance(vars(layer).get("forward"), SlicedForward | None):
        raise TypeError(
            f"linattn: sequence_parallel cannot know the forward set on this {type(layer).__name__}"
        )
    if isinstance(layer, LinearAttention) and not layer.is_causal:
        raise ValueError("linattn: sequence_parallel needs a layer made with is_causal=True")
    _ranks.check_member(group)
    layer.forward = SlicedForward(layer, group)
    return layer


def _find_run(layer: nn.Module) -> Callable[..., Tensor]:
    name = type(layer).__name__
    for kind, run in _RUNS.items():
        if isinstance(layer, kind):
            if type(layer).forward is not kind.forward:
                raise TypeError(f"linattn: sequence_parallel cannot know the forward of {name}")
            return run
    kinds = ", ".join(kind.__name__ for kind in _RUNS)
    raise TypeError(f"linattn: sequence_parallel takes one of {kinds}, got {name}")


@pickled
class SlicedForward:
    """A layer's ``forward`` under :func:`sequence_parallel`."""

    def __init__(self, layer: Any, group: Any) -> None:
        self.layer = layer
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "SlicedForward":
        return SlicedForward(copy.deepcopy(self.layer, memo), self.group)  # a group has no copies

    def __call__(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: object = None,
    ) -> Tensor:
        # The slices' lengths are read on the host, so a compiler must leave the layer out.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        y: Tensor = run(x, key_padding_mask, cu_seqlens, state)
        return y

    def _run(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, state: object
    ) -> Tensor:
        layer, group = self.layer, self.group
        device = next(layer.parameters()).device
        try:
            _check_call(layer.embed_dim, device, x, mask, cu_seqlens, state)
            call = _describe_call(layer, x, cu_seqlens)
        except Exception:  # the other ranks are waiting to compare
            _ranks.report_refusal(_FIELDS, device, group)
            raise
        _ranks.require_agreement(_FIELDS, call, device, group)
        return _find_run(layer)(layer, x, mask, locate(x, cu_seqlens, group))


def _check_call(
    width: int,
    device: torch.device,
    x: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    state: object,
) -> None:
    """Refuse all that could be wrong on one rank alone. Any later error is raised on every rank."""
    if state is not None:
        raise ValueError("linattn: a layer under sequence_parallel takes no state in forward")
    if not isinstance(x, Tensor) or x.dim() != 3 or x.size(2) != width or x.device != device:
        raise ValueError(
            f"linattn: x must have shape [B, T, {width}] on {device}, got {describe(x)}"
        )
    if not has_values(x):
        raise RuntimeError(
            "linattn: a layer under sequence_parallel reads the other ranks' lengths, so it cannot "
            "be traced, mapped, captured in a CUDA graph or run on the meta device"
        )
    ignored_tokens(x, mask, cu_seqlens)
    if cu_seqlens is not None:
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"linattn: cu_seqlens must be int32 or int64, got {cu_seqlens.dtype}")
        if x.size(0) != 1:
            raise ValueError(f"linattn: cu_seqlens needs a batch of one, got {x.size(0)}")


def _describe_call(layer: nn.Module, x: Tensor, cu_seqlens: Tensor | None) -> list[Any]:
    """A number, a string or a checksum in a tensor, for each of ``_FIELDS``."""
    options = {
        name: value
        for name, value in sorted(vars(layer).items())
        if isinstance(value, int | float | str | tuple) and not name.startswith(("_", "training"))
    }
    whole = _ranks.whole_tensors(layer.parameters(), x.device)
    kinds = [type(layer).__name__, options, [(y.shape, y.dtype) for y in whole]]
    samples = [y.detach().flatten()[:_SAMPLE] for y in whole]
    return [
        x.size(0),
        f"{x.dtype}, computed in {autocast_dtype(x)}",
        _ranks.checksum_of_text(
            cu_seqlens if cu_seqlens is None else cu_seqlens.tolist(), x.device
        ),
        _ranks.checksum_of_text(kinds, x.device),
        _ranks.checksum_of_values(samples) if samples else 0,
        _ranks.describe_map(getattr(layer, "feature_map", "none"), x.device),
        _ranks.checksum_of_text([needs_gradient(y) for y in (x, *layer.parameters())], x.device),
    ]
