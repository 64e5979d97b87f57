"""Feature maps that come closer to softmax than elu + 1. Pass one as ``feature_map=``.

Each maps ``[B, heads, T, head_dim]`` to ``[B, heads, T, num_features]``, a token at a time. It
computes in float32 at least, and returns the input's dtype.

``RandomFeatures`` and ``Learned`` give positive features of any size. Attention therefore asks them
for float32 features in a float16 call, and leaves the default ``eps`` out of its denominator.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._core.dtensors import replicated_like
from linattn._core.dtypes import widen
from linattn._core.fsdp import fill_
from linattn._core.heads import repeat_each
from linattn._core.in_place import may_reuse_temporaries
from linattn._core.kinds import check_tensors
from linattn._core.limits import MAX_FEATURES
from linattn._ops.features import Exponential

__all__ = ["Learned", "RandomFeatures", "Taylor"]


class RandomFeatures(Exponential):
    """Positive orthogonal random features (Performer's FAVOR+).

    ``φ(x) = exp(Wy - |y|² / 2) / sqrt(num_features)`` with ``y = x / head_dim ** 0.25``. The rows
    of W, ``[num_features, head_dim]``, are Gaussian directions, orthogonal in blocks.

    φ(q)·φ(k) is an unbiased estimate of ``exp(q·k / sqrt(head_dim))``. Its variance grows
    exponentially with the norms of q and k. The directions change only in :meth:`redraw`.
    """

    projection: Tensor

    def __init__(
        self,
        head_dim: int,
        num_features: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(most=MAX_FEATURES, head_dim=head_dim, num_features=num_features)
        self.head_dim = head_dim
        self.num_features = num_features
        projection = torch.empty(num_features, head_dim, device=device, dtype=dtype)
        self.register_buffer("projection", projection)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """:meth:`redraw`, under the name by which torch's tools initialise a module."""
        self.redraw()

    def redraw(self) -> None:
        """Draw new directions. A state made with the old ones no longer fits."""
        blocks = math.ceil(self.num_features / self.head_dim)
        gaussian = torch.randn(blocks, self.head_dim, self.head_dim, dtype=torch.float64)
        q, r = torch.linalg.qr(gaussian)
        directions = (q * r.diagonal(0, 1, 2).sign()[:, None]).flatten(0, 1)[: self.num_features]
        lengths = torch.randn_like(directions).norm(dim=1, keepdim=True)
        self.projection.copy_(directions * lengths)

    def forward(self, x: Tensor) -> Tensor:
        y = _widen(x, self.head_dim) * self.head_dim**-0.25
        offset = (y.square().sum(-1, keepdim=True) + math.log(self.num_features)) / 2
        logs = _project_logs(y, self.projection.mT).sub_(offset)
        low, high = _log_range(x)
        return _clamp_temporary(logs, low, high).exp_().to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, {self.num_features}"


class Taylor(nn.Module):
    """A trainable projection to d channels, then exp to second order (Based).

    φ(q)·φ(k) is ``1 + s + s² / 2``, with ``s = q·k / sqrt(d)`` after the projection. That takes
    ``(d + 1)(d + 2) / 2`` features, so d is at most 43. ``feature_dim=None`` skips the projection.
    """

    def __init__(
        self,
        head_dim: int,
        feature_dim: int | None = 16,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name, dim = ("head_dim", head_dim) if feature_dim is None else ("feature_dim", feature_dim)
        check_counts(1, MAX_FEATURES, **{"head_dim": head_dim, name: dim})
        self.head_dim = head_dim
        self.num_features = (dim + 1) * (dim + 2) // 2
        if self.num_features > MAX_FEATURES:
            raise ValueError(
                f"linattn: {name} must be at most 43, got {dim}, which would need "
                f"{self.num_features} features; choose a smaller feature_dim"
            )
        projection = torch.empty(dim, head_dim, device=device, dtype=dtype)
        self.projection = None if feature_dim is None else nn.Parameter(projection)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw a new orthogonal projection."""
        if (projection := self.projection) is not None:
            drawn = nn.init.orthogonal_(torch.empty(projection.shape, dtype=torch.float32))
            fill_(projection, drawn)

    def forward(self, x: Tensor) -> Tensor:
        y = _widen(x, self.head_dim)
        if self.projection is not None:
            y = _project(y, self.projection.mT)
        dim = y.size(-1)
        y = y * dim**-0.25
        if x.dtype == torch.float16:
            y = y.clamp(-255.0, 255.0)  # so that the squares fit
        # y[i]·y[(i + s) % d] for the shifts s = 1, 2, ..., cut off when each pair has come once.
        shifted = torch.cat([y, y], -1).unfold(-1, dim, 1)[..., 1 : dim // 2 + 1, :]
        terms = [torch.ones_like(y[..., :1]), y, y.square() * 0.5**0.5]
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            in_place = _saves_memory_in_place(y)  # which TorchScript cannot compile
            if in_place:
                return _write_with_pairs(torch.cat(terms, -1), shifted, y).to(x.dtype)
        terms.append((shifted * y.unsqueeze(-2)).flatten(-2)[..., : dim * (dim - 1) // 2])
        return torch.cat(terms, -1).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, num_features={self.num_features}"


class Learned(Exponential):
    """A trainable map per head, to be fitted to a softmax teacher (Hedgehog).

    With ``y = xW + b``, the features are ``softmax(y)`` and ``softmax(-y)``, half of them each.
    A head's W is ``[head_dim, num_features / 2]``.

    With shared heads, give ``num_heads`` the number of key heads: query heads then use the map of
    their key. A tensor with fewer heads than ``num_heads`` uses the mean of each group's maps.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        num_features: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(
            most=MAX_FEATURES, num_heads=num_heads, head_dim=head_dim, num_features=num_features
        )
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.num_features = num_features
        half = (num_features + 1) // 2
        like: Any = {"device": device, "dtype": dtype}
        self.weight = nn.Parameter(torch.empty(num_heads, head_dim, half, **like))
        self.bias = nn.Parameter(torch.empty(num_heads, 1, half, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new W, and set b to 0."""
        nn.init.normal_(self.weight, std=self.head_dim**-0.5)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        wide = _widen(x, self.head_dim)
        if x.dim() != 4:
            raise ValueError(f"linattn: x must have shape [B, heads, T, D], got {list(x.shape)}")
        y = _project_logs(wide, self._for_heads(self.weight, x.size(1)))
        signs = torch.arange(1, -2, -2, dtype=y.dtype, device=y.device).unsqueeze(1)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            signs = replicated_like(signs, y)
        bias = self._for_heads(self.bias, x.size(1)).unsqueeze(-2) * signs
        features = torch.addcmul(bias, y.unsqueeze(-2), signs).softmax(-1).flatten(-2)
        features = features[..., : self.num_features].contiguous()
        return _clamp_temporary(features, math.exp(_log_range(x)[0]), None).to(x.dtype)

    def _for_heads(self, maps: Tensor, heads: int) -> Tensor:
        if heads % self.num_heads == 0:
            return repeat_each(maps, heads // self.num_heads, 0)
        if self.num_heads % heads != 0:
            raise ValueError(
                f"linattn: x's heads must divide {self.num_heads} or be a multiple, got {heads}"
            )
        return maps.unflatten(0, (heads, -1)).mean(1)

    def extra_repr(self) -> str:
        return f"{self.num_heads}, {self.head_dim}, {self.num_features}"


def _widen(x: Tensor, head_dim: int) -> Tensor:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        check_tensors(x=x)
    if x.size(-1) != head_dim:
        raise ValueError(f"linattn: x's last size must be head_dim, {head_dim}, got {x.size(-1)}")
    return widen(x)


def _project(x: Tensor, weight: Tensor) -> Tensor:
    return (x @ weight.to(x.dtype)).to(x.dtype)  # autocast lowers the product alone


def _project_logs(x: Tensor, weight: Tensor) -> Tensor:
    """:func:`_project` for what is exponentiated, which attention runs with autocast off. Scripts
    and traces cannot turn that off, so they multiply in place, which autocast does not lower."""
    if (torch.jit.is_scripting() or torch.jit.is_tracing()) and x.dim() == 4:  # type: ignore[attr-defined]
        batch, heads, length, size = x.size(0), x.size(1), x.size(2), weight.size(-1)
        weights = weight.to(x.dtype).expand(batch, heads, -1, -1).flatten(0, 1)
        logs = x.new_zeros([batch * heads, length, size]).baddbmm_(x.flatten(0, 1), weights)
        return logs.view(batch, heads, length, size)
    return _project(x, weight)


def _log_range(like: Tensor) -> tuple[float, float]:
    """The logs of features within which neither their products nor their gradients overflow.

    The range is fixed: one that followed the data would let tokens affect each other.
    """
    return (-9.0, 11.0) if like.dtype == torch.float16 else (-80.0, 30.0)


def _saves_memory_in_place(x: Tensor) -> bool:
    """Whether x is so large that fresh memory costs more than arithmetic, and none is needed."""
    is_eager = may_reuse_temporaries() and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    return is_eager and x.numel() > 2**14


def _clamp_temporary(x: Tensor, low: float, high: float | None) -> Tensor:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return x.clamp(low, high)
    return x.clamp_(low, high) if _saves_memory_in_place(x) else x.clamp(low, high)


def _write_with_pairs(terms: Tensor, shifted: Tensor, y: Tensor) -> Tensor:
    """Taylor's ``terms`` and then its pairs, which are multiplied straight into their place."""
    dim = y.size(-1)
    whole, rest = divmod(dim * (dim - 1) // 2, dim)  # shifts, and pairs of the last one
    sizes = [terms.size(-1), whole * dim, rest]
    features = y.new_empty(*y.shape[:-1], sum(sizes))
    first, pairs, last = features.split(sizes, -1)
    first.copy_(terms)
    torch.mul(shifted[..., :whole, :], y.unsqueeze(-2), out=pairs.unflatten(-1, (whole, dim)))
    torch.mul(y[..., :rest], y[..., dim - rest :], out=last)
    return features
