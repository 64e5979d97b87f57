from typing import Any, Literal

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._core.dtypes import autocast_dtype, cast
from linattn._core.limits import MAX_FEATURES
from linattn._ops.invariance.mode import is_batch_invariant
from linattn._ops.linear import project
from linattn.models import gated_delta_rule, gated_delta_rule_step
from linattn.models._attend import Result
from linattn.nn._block import Block, Gating
from linattn.nn._convolution import ShortConvolution
from linattn.nn._delta_options import check_choices, check_heads, stored_bound
from linattn.nn._norm import GatedRMSNorm
from linattn.nn._options import changed_options, stored_float
from linattn.nn._parameters import draw_log_rates_, draw_step_bias_, wide_parameter

_LARGEST_OUTPUT = 2**15  # half of float16's range


class GatedDeltaNet(Block):
    """A Gated DeltaNet or Kimi Delta Attention (KDA) block, from ``[B, T, E]`` to ``[B, T, E]``.

    Projections of x give q, k and v, which pass a short convolution with SiLU, and the gates a, b
    and z. :func:`linattn.models.gated_delta_rule` runs on q and k of length 1, with
    ``beta = sigmoid(b)`` and the log decay ``-exp(A_log)·softplus(a + dt_bias)``. Each head's
    output is RMS-normalised and multiplied by ``silu(z)``, and all are projected back.

    Args:
        embed_dim: E.
        num_heads: query and key heads.
        head_dim: their size; by default ``embed_dim // num_heads``.
        num_value_heads: a multiple of ``num_heads``; by default as many.
        conv_size: the convolution's taps.
        decay: ``"head"`` for one decay per value head, or ``"channel"`` for KDA's one per key
            channel. KDA also has other defaults for ``gate_rank`` and ``gate_activation``.
        value_head_dim: the size of a value head; by default ``head_dim``.
        norm_eps: added to the mean square in the norm.
        allow_neg_eigval: doubles beta.
        lower_bound: makes the log decay ``lower_bound·sigmoid(exp(A_log)·(a + dt_bias))``.
        use_short_conv: False leaves only the SiLU.
        conv_bias: whether the convolution has a bias.
        use_gate: False leaves only the norm, without z.
        gate_activation: ``"silu"`` or ``"sigmoid"``, for z. KDA's default is the second.
        gate_bias: whether the projection to z has a bias.
        gate_rank: the projections to a and z are each two linear maps through this many channels,
            or one if it is ``"full"``. That is the default, but KDA's is ``head_dim``.
    """

    # Older pickles lack these options, and so find their defaults here.
    allow_neg_eigval: bool = False
    lower_bound: float | None = None
    use_gate: bool = True
    gate_activation: str | None = None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        num_value_heads: int | None = None,
        conv_size: int = 4,
        decay: Literal["head", "channel"] = "head",
        value_head_dim: int | None = None,
        norm_eps: float = 1e-6,
        allow_neg_eigval: bool = False,
        lower_bound: float | None = None,
        use_short_conv: bool = True,
        conv_bias: bool = False,
        use_gate: bool = True,
        gate_activation: Literal["silu", "sigmoid"] | None = None,
        gate_bias: bool = False,
        gate_rank: int | Literal["full"] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        value_heads = num_heads if num_value_heads is None else num_value_heads
        check_heads(embed_dim, num_heads, head_dim, value_heads)
        check_choices(decay, use_short_conv, conv_bias, use_gate, gate_activation, gate_bias)
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.num_value_heads = value_heads
        self.head_dim = embed_dim // num_heads if head_dim is None else head_dim
        self.value_head_dim = self.head_dim if value_head_dim is None else value_head_dim
        self.decay = decay
        self.conv_size = conv_size if use_short_conv else 1
        self.allow_neg_eigval = bool(allow_neg_eigval)
        self.lower_bound = stored_bound(lower_bound)
        self.use_gate = bool(use_gate)
        self.gate_activation = gate_activation
        check_counts(most=MAX_FEATURES, head_dim=self.head_dim, value_head_dim=self.value_head_dim)
        if gate_rank is None:
            gate_rank = "full" if decay == "head" else self.head_dim

        like: Any = {"device": device, "dtype": dtype}
        values = value_heads * self.value_head_dim
        channels = self._count_channels()
        decays = value_heads if decay == "head" else value_heads * self.head_dim
        self.in_proj_qkv = nn.Linear(embed_dim, channels, bias=False, **like)
        if use_gate:
            self.in_proj_z = _gate_projection(embed_dim, gate_rank, values, gate_bias, like)
        self.in_proj_b = nn.Linear(embed_dim, value_heads, bias=False, **like)
        self.in_proj_a = _gate_projection(embed_dim, gate_rank, decays, False, like)
        if use_short_conv:
            self.conv1d = ShortConvolution(channels, conv_size, bias=conv_bias, **like)
        else:
            self.conv1d = nn.Identity()
        self.A_log = wide_parameter(value_heads, **like)
        self.dt_bias = wide_parameter(decays, **like)
        eps = stored_float("norm_eps", norm_eps)
        self.norm = GatedRMSNorm(self.value_head_dim, eps=eps, **self._gating()._asdict(), **like)
        self.out_proj = nn.Linear(values, embed_dim, bias=False, **like)
        self.reset_parameters()

    def reset_gates(self) -> None:
        """Draw ``A_log`` and ``dt_bias`` anew, and leave the submodules alone."""
        draw_log_rates_(self.A_log, smallest=0 if self.decay == "head" else 1)
        draw_step_bias_(self.dt_bias)

    def extra_repr(self) -> str:
        return (
            f"{self.embed_dim}, {self.num_heads}, head_dim={self.head_dim}, "
            f"num_value_heads={self.num_value_heads}, decay={self.decay!r}"
        ) + changed_options(self, "allow_neg_eigval", "lower_bound", "use_gate")

    def _count_channels(self) -> int:
        return 2 * self.num_heads * self.head_dim + self.num_value_heads * self.value_head_dim

    def _gating(self) -> Gating:
        return Gating(self.gate_activation or ("silu" if self.decay == "head" else "sigmoid"))

    def _kv_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.head_dim, self.value_head_dim

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        a, b = project(self.in_proj_a, x), project(self.in_proj_b, x)
        if self.decay == "channel":
            a = torch.unflatten(a, 2, (self.num_value_heads, self.head_dim))
        if not self.use_gate:  # an empty z only tells _normalize its dtype
            return project(self.in_proj_qkv, x), b[..., :0], (a, b)
        heads = (self.num_value_heads, self.value_head_dim)
        z = torch.unflatten(project(self.in_proj_z, x), 2, heads)
        return project(self.in_proj_qkv, x), z, (a, b)

    def _normalize(self, out: Tensor, z: Tensor) -> Tensor:
        if self.use_gate:
            return super()._normalize(out, z)
        return cast(self.norm(out).flatten(2), z.dtype)

    def _rule_options(self) -> dict[str, Any]:
        return {
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "lower_bound": self.lower_bound,
            "use_beta_sigmoid_in_kernel": True,
            "allow_neg_eigval": self.allow_neg_eigval,
        }

    def _split(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, length, channels = mixed.shape
        keys = self.num_heads * self.head_dim
        q, k, v = mixed.split_with_sizes((keys, keys, channels - 2 * keys), 2)
        key_shape = (batch, length, self.num_heads, self.head_dim)
        v = v.view(batch, length, self.num_value_heads, self.value_head_dim)
        return q.view(*key_shape), k.view(*key_shape), v

    def _recur(
        self,
        mixed: Tensor,
        gates: tuple[Tensor, ...],
        kv: Tensor | None,
        returns_state: bool,
        **options: Any,
    ) -> Result:
        (q, k, v), (a, b) = self._split(mixed), gates
        return gated_delta_rule(
            q,
            k,
            v,
            a,
            b,
            initial_state=kv,
            output_final_state=returns_state,
            **self._rule_options(),
            **options,
        )

    def _recur_in_range(
        self,
        mixed: Tensor,
        gates: tuple[Tensor, ...],
        kv: Tensor | None,
        returns_state: bool,
        **options: Any,
    ) -> Result:
        """Without a state to start from, float16 keeps its tensor cores.

        With unit keys and β below 1, a channel of the output is at most the norm of its values over
        the tokens, divided by sqrt(K). With β below 2, twice the sum of their sizes replaces that
        norm. The results are linear in the values. So those are divided by the power of two that
        brings this bound into range, which is nearly always 1. It depends on the whole row, so
        ``batch_invariant`` goes without it.
        """
        if kv is not None or autocast_dtype(mixed) != torch.float16 or is_batch_invariant():
            return super()._recur_in_range(mixed, gates, kv, returns_state, **options)
        q, k, v = self._split(mixed)
        order, gain = (1, 2) if self.allow_neg_eigval else (2, 1)
        norm = torch.linalg.vector_norm(v.detach(), order, 1, keepdim=True, dtype=torch.float32)
        excess = norm * (gain * self.head_dim**-0.5 / _LARGEST_OUTPUT)
        factor = 2 ** excess.nan_to_num(1, 1).clamp(min=1).log2().ceil()  # [B, 1, H, V]
        out, state = gated_delta_rule(
            q,
            k,
            v / factor.to(v.dtype),
            gates[0],
            gates[1],
            output_final_state=returns_state,
            **self._rule_options(),
            **options,
        )
        return out * factor, None if state is None else state * factor.transpose(1, 2)

    def _recur_step(
        self, mixed: Tensor, gates: tuple[Tensor, ...], kv: Tensor, **options: Any
    ) -> Tensor:
        (q, k, v), (a, b) = self._split(mixed), gates
        return gated_delta_rule_step(q, k, v, a, b, kv, **self._rule_options(), **options)


def _gate_projection(
    embed_dim: int, rank: int | Literal["full"], size: int, bias: bool, like: Any
) -> nn.Module:
    if rank == "full":
        return nn.Linear(embed_dim, size, bias, **like)
    check_counts(gate_rank=rank)
    return nn.Sequential(
        nn.Linear(embed_dim, rank, False, **like), nn.Linear(rank, size, bias, **like)
    )
