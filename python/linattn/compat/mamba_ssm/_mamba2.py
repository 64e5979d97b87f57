"""Mamba-2's scan and its block."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from linattn import models
from linattn._core.checks import check_given, check_shape
from linattn._core.documents import Documents, end_to_end
from linattn._core.dtypes import scan_precision
from linattn._core.indices import refused_or_nan
from linattn._ops.norm import gated_rms_norm
from linattn.compat._checks import check_dims, check_indices
from linattn.compat._seq_idx import find_sequences, for_first_sequences
from linattn.compat.causal_conv1d import causal_conv1d_fn
from linattn.compat.mamba_ssm._arithmetic import norm_eps, project


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """:func:`linattn.models.ssd`, with packed sequences marked by ``seq_idx``, ``[B, T]``.

    ``initial_states`` and the final states are those of the rows, ``[B, H, P, S]``. A row starts
    from its state only if its first sequence has the number 0. ``cu_seqlens`` separates nothing: it
    says, for a batch of one, after which tokens ``return_varlen_states`` wants the state.

    Returns:
        y alone, or a tuple of y, the final states if asked for, and the varlen states if asked for.
    """
    check_dims("x", x, "B, T, H, P")
    if cu_seqlens is not None and seq_idx is None:
        raise NotImplementedError(
            "linattn: cu_seqlens is not supported without seq_idx, which alone separates sequences"
        )
    if return_varlen_states and (cu_seqlens is None or x.size(0) != 1):
        raise ValueError("linattn: return_varlen_states needs cu_seqlens and a batch of one")
    wants_states = return_final_states or return_varlen_states
    scan: Any = partial(
        models.ssd,
        D=D,
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        return_final_states=wants_states,
    )
    sequences = find_sequences(seq_idx, x)
    if seq_idx is None or sequences is None:
        result = scan(x, dt, A, B, C, z=z, initial_states=initial_states)
    else:
        for name, tokens in (("B", B), ("C", C)):
            check_dims(name, tokens, "B, T, G, S")
            check_shape((*x.shape[:2], *tokens.shape[2:]), **{name: tokens})
        check_shape(x.shape[:3], dt=dt)
        check_given(x.shape, z=z)
        check_given((x.size(0), *x.shape[2:], B.size(3)), initial_states=initial_states)
        if initial_states is not None:
            continued = initial_states.where(seq_idx[:, :1, None, None] == 0, 0)
            initial_states = for_first_sequences(continued, sequences)
        result = scan(
            end_to_end(x),
            end_to_end(dt),
            A,
            end_to_end(B),
            end_to_end(C),
            z=None if z is None else end_to_end(z),
            initial_states=initial_states,
            cu_seqlens=sequences.offsets,
        )
    if not wants_states:
        return result.contiguous().view(x.shape)
    y, states = result
    results = [y.contiguous().view(x.shape)]
    if return_final_states:
        final = states if sequences is None else states[sequences.numbers[:, -1]]
        results.append(final.contiguous())
    if return_varlen_states and cu_seqlens is not None:
        results.append(_varlen_states(states, sequences, cu_seqlens))
    return tuple(results)


def _varlen_states(states: Tensor, sequences: Documents | None, cu_seqlens: Tensor) -> Tensor:
    """The state of each sequence of ``cu_seqlens``. That of an empty one is zeros."""
    check_dims("cu_seqlens", cu_seqlens, "N + 1")
    check_indices("cu_seqlens", cu_seqlens, cu_seqlens.shape, states.device)
    offsets = cu_seqlens.new_zeros(1) if sequences is None else sequences.offsets
    places = torch.searchsorted(offsets, cu_seqlens.contiguous()).clamp(max=offsets.size(0) - 1)
    spanned = places.diff()
    return refused_or_nan(
        pad(states, (0, 0, 0, 0, 0, 0, 1, 0))[places[1:] * spanned.clamp(0, 1)].contiguous(),
        (offsets[places] != cu_seqlens).any() | ((spanned < 0) | (spanned > 1)).any(),
        "linattn: cu_seqlens and seq_idx must mark the same sequences",
    )


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float | None = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba-2's block after its input projection: convolution, scan, gated norm and projection.

    ``zxbcdt`` is ``[B, T, ...]``: the gate and the input of a gated MLP, if it is wide enough to
    have one, then z, x, B, C and dt. D is ``[H, P]``, or ``[H]`` with ``headdim`` for P. The norm
    is per group, of y alone if ``norm_before_gate``, and otherwise of ``y·silu(z)``.

    ``conv1d_weight``, ``[H·P + 2·G·S, W]``, convolves x, B and C, and
    :func:`mamba_chunk_scan_combined` is the scan.

    Returns:
        ``[B, T, features]`` for an ``outproj_weight`` with so many rows. Without one, the MLP's
        channels and then y's H·P. With ``return_final_states``, also the ``[B, H, P, S]`` state.
    """
    check_dims("zxbcdt", zxbcdt, "B, T, features")
    check_dims("conv1d_weight", conv1d_weight, "C, W")
    check_dims("D", D, "H", "H, P")
    heads, headdim = D.size(0), D.size(1) if D.dim() == 2 else headdim
    if headdim is None:
        raise ValueError("linattn: headdim is needed when D has one dimension")
    if outproj_bias is not None and outproj_weight is None:
        raise ValueError("linattn: outproj_bias needs outproj_weight")
    inner, convolved = heads * headdim, conv1d_weight.size(0)
    check_given((inner,), rmsnorm_weight=rmsnorm_weight)
    size, spare = divmod(convolved - inner, 2 * ngroups)
    mlp, odd = divmod(zxbcdt.size(2) - inner - convolved - heads, 2)
    if size < 1 or mlp < 0 or spare or odd:
        raise ValueError(
            f"linattn: zxbcdt's {zxbcdt.size(2)} features and conv1d_weight's {convolved} channels "
            f"do not fit {heads} heads of {headdim} channels with ngroups={ngroups}"
        )
    mlp_gate, mlp_input, z, xBC, dt = zxbcdt.split([mlp, mlp, inner, convolved, heads], 2)
    mixed = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation)
    assert isinstance(mixed, Tensor)
    x, B, C = mixed.mT.split([inner, ngroups * size, ngroups * size], 2)
    (x, B, C), context = scan_precision(
        x.unflatten(2, (heads, headdim)),
        B.unflatten(2, (ngroups, size)),
        C.unflatten(2, (ngroups, size)),
    )
    with context:
        result = mamba_chunk_scan_combined(
            x,
            dt,
            A,
            B,
            C,
            chunk_size,
            D,
            z.view(x.shape) if rmsnorm_weight is None else None,
            dt_bias,
            initial_states,
            seq_idx,
            None,
            True,
            dt_limit,
            return_final_states,
        )
    y = (result[0] if return_final_states else result).flatten(2)
    if rmsnorm_weight is not None:
        y = gated_rms_norm(
            y,
            z,
            rmsnorm_weight,
            eps=norm_eps(rmsnorm_eps, y),
            group_size=inner // ngroups,
            gate_first=not norm_before_gate,
        )
    y = y.to(zxbcdt.dtype)
    if mlp:
        y = torch.cat([silu(mlp_gate) * mlp_input, y], 2)
    if outproj_weight is not None:
        y = project(y, outproj_weight, outproj_bias)
    return (y, result[1]) if return_final_states else y
