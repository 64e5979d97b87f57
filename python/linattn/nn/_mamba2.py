from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._core.limits import MAX_FEATURES
from linattn._ops.linear import project
from linattn._ops.states import LayerState
from linattn.models import ssd, ssd_step
from linattn.models._attend import Result
from linattn.nn._block import Block, Gating
from linattn.nn._convolution import ShortConvolution
from linattn.nn._mamba2_step import step_in_one_call
from linattn.nn._norm import GatedRMSNorm
from linattn.nn._options import stored_float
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
    """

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        heads = count_heads(embed_dim, expand, head_dim, state_size, num_groups)
        inner = heads * head_dim
        self.embed_dim = embed_dim
        self.num_heads = heads
        self.head_dim = head_dim
        self.state_size = state_size
        self.num_groups = num_groups
        self.conv_size = conv_size

        like: Any = {"device": device, "dtype": dtype}
        channels = self._count_channels()
        self.in_proj = nn.Linear(embed_dim, inner + channels + heads, bias=False, **like)
        self.conv1d = ShortConvolution(channels, conv_size, bias=True, **like)
        self.A_log = wide_parameter(heads, **like)
        self.dt_bias = wide_parameter(heads, **like)
        self.D = wide_parameter(heads, **like)
        eps = stored_float("norm_eps", norm_eps)
        self.norm = GatedRMSNorm(inner, eps=eps, **self._gating()._asdict(), **like)
        self.out_proj = nn.Linear(inner, embed_dim, bias=False, **like)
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
        )

    def _count_channels(self) -> int:
        return self.num_heads * self.head_dim + 2 * self.num_groups * self.state_size

    def _gating(self) -> Gating:
        size = None if self.num_groups == 1 else self.num_heads * self.head_dim // self.num_groups
        return Gating("silu", gate_first=True, group_size=size)

    def _kv_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.state_size, self.head_dim

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        return self._split(project(self.in_proj, x))

    def _split(self, projected: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        sizes = (self.num_heads * self.head_dim, self._count_channels(), self.num_heads)
        z, mixed, dt = projected.split_with_sizes(sizes, 2)
        return mixed, z, (dt, self.A_log)

    def _mix_step(self, x: Tensor, state: LayerState, **options: Any) -> Tensor:
        projected = project(self.in_proj, x)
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
            D=self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            A_is_log=True,
            initial_states=None if kv is None else kv.mT,
            return_final_states=returns_state,
            **options,
        )
        if isinstance(result, Tensor):
            return result.flatten(2), None
        return result[0].flatten(2), result[1].mT

    def _recur_step(
        self, mixed: Tensor, gates: tuple[Tensor, ...], kv: Tensor, **options: Any
    ) -> Tensor:
        operands = self._operands(mixed, gates)
        out = ssd_step(
            *operands,
            kv.mT,
            D=self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            A_is_log=True,
            **options,
        )
        return out.flatten(2)


def count_heads(
    embed_dim: int, expand: int, head_dim: int, state_size: int, num_groups: int
) -> int:
    """The heads of a Mamba-2 or Mamba-3 block. Refuses sizes that do not fit together."""
    check_counts(embed_dim=embed_dim, expand=expand, num_groups=num_groups)
    check_counts(most=MAX_FEATURES, head_dim=head_dim, state_size=state_size)
    inner = expand * embed_dim
    if inner % head_dim != 0:
        raise ValueError(
            f"linattn: head_dim must divide expand * embed_dim, {inner}, got {head_dim}"
        )
    heads = inner // head_dim
    if heads % num_groups != 0:
        raise ValueError(f"linattn: num_groups must divide the {heads} heads, got {num_groups}")
    return heads
