"""Mamba-1's scan and its block, channels first."""

import math

from torch import Tensor

from linattn import models
from linattn._core.checks import check_given, check_shape
from linattn._core.heads import repeat_each
from linattn._ops.norm import gated_rms_norm
from linattn.compat._checks import check_dims
from linattn.compat._convolution import convolve
from linattn.compat.mamba_ssm._arithmetic import NO_LIMIT, norm_eps, project


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """:func:`linattn.models.selective_scan` on ``[B, C, T]`` tensors u, delta and z.

    A is real, ``[C, S]``. B and C are ``[B, S, T]``, ``[B, G, S, T]``, or constant, ``[C, S]``.
    D and ``delta_bias`` are ``[C]``.

    Returns:
        y, a transposed view of ``[B, T, C]`` memory, or y and the ``[B, C, S]`` state.
    """
    check_dims("u", u, "B, C, T")
    check_shape(u.shape, delta=delta)
    check_given(u.shape, z=z)
    _check_decay(A)
    B, C = _tokens_first("B", B, u), _tokens_first("C", C, u)
    if B.size(2) != C.size(2):
        groups = math.lcm(B.size(2), C.size(2))
        B, C = (repeat_each(x, groups // x.size(2), 2) for x in (B, C))
    result = models.selective_scan(
        u.mT,
        delta.mT,
        A,
        B,
        C,
        D=D,
        z=None if z is None else z.mT,
        dt_bias=delta_bias,
        dt_softplus=delta_softplus,
        dt_limit=NO_LIMIT,
        return_final_states=return_last_state,
    )
    return result.mT if isinstance(result, Tensor) else (result[0].mT, result[1])


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """Mamba-1's block after its input projection: ``[B, 2·C, T]`` to ``[B, T, features]``.

    x, the first half of xz, is convolved and then projected to delta's low rank, B and C, unless
    those two are given. :func:`selective_scan_fn` runs on them, with z, the second half of xz, and
    its y is projected out. Each ``*_rms_weight`` puts an RMS norm on its tensor before the scan.

    Args:
        conv1d_weight: ``[C, 1, W]``.
        x_proj_weight: ``[rank + 2·S, C]``.
        delta_proj_weight: ``[C, rank]``.
        out_proj_weight: ``[features, C]``.
    """
    check_dims("xz", xz, "B, 2·C, T")
    check_dims("conv1d_weight", conv1d_weight, "C, 1, W")
    check_dims("delta_proj_weight", delta_proj_weight, "C, rank")
    _check_decay(A)
    x, z = xz.chunk(2, 1)
    x = convolve(x.mT, conv1d_weight.squeeze(1), conv1d_bias, "silu")
    projected, rank, size = project(x, x_proj_weight), delta_proj_weight.size(1), A.size(1)

    def channels_first(y: Tensor, bias: Tensor | None, norm: Tensor | None) -> Tensor:
        y = y if bias is None else y + bias.to(y.dtype)
        if norm is not None:
            y = gated_rms_norm(y, None, norm, eps=norm_eps(b_c_dt_rms_eps, y))
        return y.mT

    delta = channels_first(project(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    if B is None:
        B = channels_first(projected[..., rank : rank + size], B_proj_bias, b_rms_weight)
    elif b_rms_weight is not None:
        raise NotImplementedError("linattn: b_rms_weight is not supported with a given B")
    if C is None:
        C = channels_first(projected[..., -size:], C_proj_bias, c_rms_weight)
    elif c_rms_weight is not None:
        raise NotImplementedError("linattn: c_rms_weight is not supported with a given C")
    y = selective_scan_fn(x.mT, delta, A, B, C, D, z, delta_bias, delta_softplus)
    assert isinstance(y, Tensor)
    return project(y.mT, out_proj_weight, out_proj_bias)


def _check_decay(A: Tensor) -> None:
    check_dims("A", A, "C, S")
    if A.is_complex():
        raise NotImplementedError("linattn: a complex A is not supported")


def _tokens_first(name: str, x: Tensor, u: Tensor) -> Tensor:
    """B or C as ``[B, T, G, S]``. A constant one has a group for each channel."""
    check_dims(name, x, "C, S", "B, S, T", "B, G, S, T")
    if x.dim() == 2:
        return x.expand(u.size(0), u.size(2), *x.shape)
    return (x[:, None] if x.dim() == 3 else x).permute(0, 3, 1, 2)
