from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._ops.linear import project
from linattn._ops.states import LayerState
from linattn.models import ssd, ssd_step
from linattn.models._attend import Result
from linattn.nn._block import Block, Gating
from linattn.nn._convolution import ShortConvolution
from linattn.nn._mamba2_options import NO_DT_LIMIT, count_heads, stored_limits, stored_scales
from linattn.nn._mamba2_step import skip_weight, step_in_one_call
from linattn.nn._norm import GatedRMSNorm
from linattn.nn._options import changed_options, stored_float
from linattn.nn._parameters import draw_log_rates_, draw_step_bias_, wide_parameter


class Mamba2(Block):
    """A Mamba-2 block, from ``[B, T, E]`` to ``[B, T, E]``.

    One projection gives the gate z, the step dt, and x, B and C, which pass a short convolution
    with SiLU. :func:`linattn.models.ssd` runs with ``A = -exp(A_log)``. Its output is multiplied by
    ``silu(z)``, RMS-normalised within each group, and projected back.

    Args:
        embed_dim: E.
        head_dim: the size of a head. There are ``expand * embed_dim // head_dim`` of them.
        state_size: the size of B and C.
        expand: the block's inner width, as a multiple of E.
        num_groups: how many B and C there are, a divisor of the number of heads.
        conv_size: the convolution's taps.
        norm_eps: added to the mean square in the norm.
        num_heads: in place of ``expand``, makes the inner width ``num_heads * head_dim``.
        bias: whether ``in_proj`` has a bias.
        out_bias: whether ``out_proj`` has one; by default as ``bias``.
        conv_bias: whether the convolution has one.
        dt_limit: the range that the step is clamped to, after its softplus.
        D_per_channel: give D a value for each channel, and not for each head.
        use_norm: False leaves only the gate.
        gate_first: False normalises before the gate.
        norm_groups: how many groups the norm has; by default ``num_groups``.
        input_scale: a constant factor of ``in_proj``'s input, as in Falcon-H1.
        projection_scales: five constant factors of its output: for z, x, B, C and dt.
    """

    # Older pickles lack these options, and so find their defaults here.
    dt_limit: tuple[float, float] = NO_DT_LIMIT
    D_per_channel: bool = False
    gate_first: bool = True
    norm_groups: int | None = None
    input_scale: float = 1.0
    projection_scales: tuple[float, ...] | None = None

    def __init__(
        self,
        embed_dim: int,
        *,
        head_dim: int = 64,
        state_size: int = 128,
        expand: int = 2,
        num_groups: int = 1,
        conv_size: int = 4,
        norm_eps: float = 1e-5,
        num_heads: int | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        conv_bias: bool = True,
        dt_limit: tuple[float, float] = NO_DT_LIMIT,
        D_per_channel: bool = False,
        use_norm: bool = True,
        gate_first: bool = True,
        norm_groups: int | None = None,
        input_scale: float = 1.0,
        projection_scales: Sequence[float] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        heads = count_heads(embed_dim, expand, head_dim, state_size, num_groups, num_heads)
        inner = heads * head_dim
        if norm_groups is not None:
            check_counts(norm_groups=norm_groups)
            if inner % norm_groups != 0:
                raise ValueError(
                    f"linattn: norm_groups must divide the inner width, {inner}, got {norm_groups}"
                )
        self.embed_dim = embed_dim
        self.num_heads = heads
        self.head_dim = head_dim
        self.state_size = state_size
        self.num_groups = num_groups
        self.conv_size = conv_size
        self.dt_limit = stored_limits(dt_limit)
        self.D_per_channel = bool(D_per_channel)
        self.gate_first = bool(gate_first)
        self.norm_groups = norm_groups
        self.input_scale = stored_float("input_scale", input_scale)
        self.projection_scales = stored_scales(projection_scales)

        like: Any = {"device": device, "dtype": dtype}
        channels = self._count_channels()
        self.in_proj = nn.Linear(embed_dim, inner + channels + heads, bias=bias, **like)
        self.conv1d = ShortConvolution(channels, conv_size, bias=conv_bias, **like)
        self.A_log = wide_parameter(heads, **like)
        self.dt_bias = wide_parameter(heads, **like)
        self.D = wide_parameter(inner if D_per_channel else heads, **like)
        eps = stored_float("norm_eps", norm_eps)
        gating = self._gating()._asdict()
        self.norm = GatedRMSNorm(inner, eps=eps, **gating, **like) if use_norm else nn.Identity()
        self.out_proj = nn.Linear(inner, embed_dim, bias if out_bias is None else out_bias, **like)
        self.reset_parameters()

    def reset_gates(self) -> None:
        """Initialise ``A_log``, ``dt_bias`` and ``D`` anew, and leave the submodules alone."""
        draw_log_rates_(self.A_log, smallest=1)
        draw_step_bias_(self.dt_bias)
        nn.init.ones_(self.D)

    def extra_repr(self) -> str:
        return (
            f"{self.embed_dim}, head_dim={self.head_dim}, state_size={self.state_size}, "
            f"num_groups={self.num_groups}"
        ) + changed_options(self, "dt_limit", "D_per_channel", "input_scale", "projection_scales")

    def _count_channels(self) -> int:
        return self.num_heads * self.head_dim + 2 * self.num_groups * self.state_size

    def _gating(self) -> Gating:
        groups = self.norm_groups or self.num_groups
        size = None if groups == 1 else self.num_heads * self.head_dim // groups
        return Gating("silu", self.gate_first, size)

    def _kv_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.state_size, self.head_dim

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        return self._split(self._project_whole(x))

    def _project_whole(self, x: Tensor) -> Tensor:
        """``in_proj``, with the constant factors before and after it."""
        projected = project(self.in_proj, x if self.input_scale == 1 else x * self.input_scale)
        if self.projection_scales is None:
            return projected
        inner, size = self.num_heads * self.head_dim, self.num_groups * self.state_size
        parts = projected.split_with_sizes((inner, inner, size, size, self.num_heads), 2)
        return torch.cat([y * c for y, c in zip(parts, self.projection_scales, strict=True)], 2)

    def _split(self, projected: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        sizes = (self.num_heads * self.head_dim, self._count_channels(), self.num_heads)
        z, mixed, dt = projected.split_with_sizes(sizes, 2)
        return mixed, z, (dt, self.A_log)

    def _mix_step(self, x: Tensor, state: LayerState, **options: Any) -> Tensor:
        projected = self._project_whole(x)
        if (out := step_in_one_call(self, projected, *state, **options)) is not None:
            return out
        return self._mix_projected(*self._split(projected), *state, **options)

    def _operands(
        self, mixed: Tensor, gates: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """x, dt, A_log, B and C."""
        batch, length, channels = mixed.shape
        size = self.num_groups * self.state_size
        x, B, C = mixed.split_with_sizes((channels - 2 * size, size, size), 2)
        dt, A = gates
        groups = (batch, length, self.num_groups, self.state_size)
        x = x.view(batch, length, self.num_heads, self.head_dim)
        return x, dt, A, B.view(*groups), C.view(*groups)

    def _scan_options(self) -> dict[str, Any]:
        return {
            "D": skip_weight(self),
            "dt_bias": self.dt_bias,
            "dt_softplus": True,
            "dt_limit": self.dt_limit,
            "A_is_log": True,
        }

    def _recur(
        self,
        mixed: Tensor,
        gates: tuple[Tensor, ...],
        kv: Tensor | None,
        returns_state: bool,
        **options: Any,
    ) -> Result:
        result = ssd(
            *self._operands(mixed, gates),
            initial_states=None if kv is None else kv.mT,
            return_final_states=returns_state,
            **self._scan_options() | options,
        )
        if isinstance(result, Tensor):
            return result.flatten(2), None
        return result[0].flatten(2), result[1].mT

    def _recur_step(
        self, mixed: Tensor, gates: tuple[Tensor, ...], kv: Tensor, **options: Any
    ) -> Tensor:
        operands = self._operands(mixed, gates)
        return ssd_step(*operands, kv.mT, **self._scan_options() | options).flatten(2)
