"""The Mamba-3 block."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from linattn._core.checks import check_counts
from linattn._core.dtypes import cast, pool_dtype, scan_precision, state_dtype, widen
from linattn._core.kinds import check_sizes, check_tensors
from linattn._ops.linear import project
from linattn._ops.mamba3_states import Mamba3LayerState
from linattn._ops.norm import apply_gate
from linattn.models import gated_scan, gated_scan_step, mamba3, mamba3_step
from linattn.models._fields import check_fields
from linattn.nn._mamba2_options import count_heads
from linattn.nn._mixer import Mixer
from linattn.nn._norm import GatedRMSNorm, takes_gate
from linattn.nn._options import stored_float
from linattn.nn._parameters import draw_step_bias_, wide_parameter
from linattn.nn._rotation import cos_and_sin, rotate

_Result = TypeVar("_Result")
_SMALLEST_RATE = 1e-4


class Projected(NamedTuple):
    """What the block computes from each token alone."""

    z: Tensor  # [B, T, H, V]
    u: Tensor  # [B, T, H, V]
    B: Tensor  # [B, T, R, groups, K], normalised
    C: Tensor
    gates: tuple[Tensor, Tensor, Tensor]  # g, dt and lam
    turns: Tensor  # float64 [B, T, H·pairs]: what the token adds to the angles, over 2π


class Mamba3(Mixer[Mamba3LayerState]):
    """A Mamba-3 block, from ``[B, T, E]`` to ``[B, T, E]``, with mamba_ssm's parameters.

    One projection gives the gate z, the value, B, C, the gates of :func:`linattn.models.mamba3`,
    and the speeds at which the angles turn. B and C are RMS-normalised, get a bias for each head,
    and are rotated into the key and the query. The output, with ``D`` times the value, is
    multiplied by ``silu(z)`` and projected back.

    Args:
        embed_dim: E.
        head_dim: the size of a head. There are ``expand * embed_dim // head_dim`` of them.
        state_size: the size of B and C.
        expand: the block's inner width, as a multiple of E.
        num_groups: how many B and C there are, a divisor of the number of heads.
        mimo_rank: the queries, keys and values of a token and head. Above 1 it is the MIMO form.
        rope_fraction: the share of B's and C's channels that rotate.
        output_norm: whether each head's output is RMS-normalised before the gate.
        norm_eps: added to the mean square in the norms.
    """

    _float32_names = ("dt_bias", "D", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o")
    _draft_tensors = 6

    def __init__(
        self,
        embed_dim: int,
        *,
        head_dim: int = 64,
        state_size: int = 128,
        expand: int = 2,
        num_groups: int = 1,
        mimo_rank: int = 1,
        rope_fraction: float = 0.5,
        output_norm: bool = False,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        heads = count_heads(embed_dim, expand, head_dim, state_size, num_groups)
        check_counts(mimo_rank=mimo_rank)
        fraction = stored_float("rope_fraction", rope_fraction)
        if not (fraction <= 1 and fraction * state_size >= 2):
            raise ValueError(
                f"linattn: rope_fraction must cover from 2 to all {state_size} channels of "
                f"state_size, got {rope_fraction}"
            )
        if mimo_rank > 1 and state_size % 2 != 0:
            raise ValueError(f"linattn: the MIMO form needs an even state_size, got {state_size}")
        self.embed_dim = embed_dim
        self.num_heads = heads
        self.head_dim = head_dim
        self.state_size = state_size
        self.num_groups = num_groups
        self.mimo_rank = mimo_rank
        self.num_pairs = int(fraction * state_size) // 2

        like: Any = {"device": device, "dtype": dtype}
        inner, eps = heads * head_dim, stored_float("norm_eps", norm_eps)
        self.in_proj = nn.Linear(embed_dim, sum(self._projected_sizes()), bias=False, **like)
        self.dt_bias = wide_parameter(heads, **like)
        self.B_bias = wide_parameter((heads, mimo_rank, state_size), **like)
        self.C_bias = wide_parameter((heads, mimo_rank, state_size), **like)
        self.B_norm = GatedRMSNorm(state_size, eps=eps, **like)
        self.C_norm = GatedRMSNorm(state_size, eps=eps, **like)
        if mimo_rank > 1:
            self.mimo_x = wide_parameter((heads, mimo_rank, head_dim), **like)
            self.mimo_z = wide_parameter((heads, mimo_rank, head_dim), **like)
            self.mimo_o = wide_parameter((heads, mimo_rank, head_dim), **like)
        self.D = wide_parameter(heads, **like)
        self.norm = (
            GatedRMSNorm(inner, eps=eps, group_size=head_dim, **like) if output_norm else None
        )
        self.out_proj = nn.Linear(inner, embed_dim, bias=False, **like)
        self.reset_parameters()

    def reset_gates(self) -> None:
        """Initialise the block's own parameters anew, and leave the submodules alone."""
        draw_step_bias_(self.dt_bias)
        for x in (self.D, self.B_bias, self.C_bias):
            nn.init.ones_(x)
        if self.mimo_rank > 1:
            nn.init.ones_(self.mimo_z)
            for x in (self.mimo_x, self.mimo_o):
                nn.init.constant_(x, 1 / self.mimo_rank)

    def init_state(self, n: int, dtype: torch.dtype | None = None) -> Mamba3LayerState:
        """The state of ``n`` sequences before any token, on the layer's device.

        ``dtype`` is that of ``kv``. bfloat16 or float16 makes a pool for the in-place calls only.
        """
        check_sizes(n=n)
        sizes = (n, self.num_heads, self.state_size, self.head_dim)
        rank = None if self.mimo_rank == 1 else self.mimo_rank
        like: Any = {"dtype": self.dt_bias.dtype, "device": self.dt_bias.device}
        kv, *others = Mamba3LayerState.zeros(*sizes, pairs=self.num_pairs, rank=rank, **like)
        return Mamba3LayerState(kv.to(pool_dtype(kv.dtype, dtype)), *others)

    def extra_repr(self) -> str:
        return (
            f"{self.embed_dim}, head_dim={self.head_dim}, state_size={self.state_size}, "
            f"num_groups={self.num_groups}, mimo_rank={self.mimo_rank}"
        )

    def _mix(self, x: Tensor, **options: Any) -> Tensor:
        tokens = self._project(x)
        turns = gated_scan(*undecayed(tokens.turns), **options)[0]
        q, k, v = self._operands(tokens, turns)
        return self._gate(in_range(mamba3, q, k, v, *tokens.gates, **options)[0], v, tokens.z)

    def _mix_from(
        self, x: Tensor, state: Mamba3LayerState | None, **options: Any
    ) -> tuple[Tensor, Mamba3LayerState]:
        tokens = self._project(x)
        start, inner = (None, None) if state is None else (state.turns, state[:3])
        turns, end = gated_scan(*undecayed(tokens.turns), start, True, **options)
        assert end is not None
        q, k, v = self._operands(tokens, turns)
        out, final = in_range(mamba3, q, k, v, *tokens.gates, 1.0, inner, True, **options)
        assert final is not None
        return self._gate(out, v, tokens.z), Mamba3LayerState(final.kv, final.key, final.value, end)

    def _mix_step(self, x: Tensor, state: Mamba3LayerState, **options: Any) -> Tensor:
        return self._mix_draft(x, state, dry_run=False, **options)[0]

    def _mix_draft(
        self, x: Tensor, state: Mamba3LayerState, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        tokens, options = self._project(x), {"dry_run": True} | options
        turns = gated_scan_step(*undecayed(tokens.turns), state.turns, **options)
        q, k, v = self._operands(tokens, turns)
        out = in_range(mamba3_step, q, k, v, *tokens.gates, state[:3], **options)
        return self._gate(out, v, tokens.z), (k, v, *tokens.gates, tokens.turns)

    def _commit(self, tokens: tuple[Tensor, ...], state: Mamba3LayerState, **options: Any) -> None:
        k, v, g, dt, lam, turns = tokens
        if turns.size(2) != state.turns.size(1):
            raise TypeError("linattn: pending must come from this layer's verify, got another's")
        in_range(mamba3_step, k, k, v, g, dt, lam, state[:3], **options)  # no query is read
        gated_scan_step(*undecayed(turns), state.turns, **options)

    def _check_state(self, state: Mamba3LayerState, x: Tensor, *, is_pool: bool) -> None:
        if not isinstance(state, Mamba3LayerState):
            kind = type(state).__name__
            raise TypeError(f"linattn: state must be a Mamba3LayerState, got {kind}")
        fields = {f"state.{name}": y for name, y in zip(state._fields, state, strict=True)}
        check_tensors(**fields)
        turns = {"state.turns": fields.pop("state.turns")}
        rows, K, V = state.kv.shape[:1], self.state_size, self.head_dim
        heads = (*rows, self.num_heads)
        ranks = heads if self.mimo_rank == 1 else (*rows, self.mimo_rank, self.num_heads)
        shapes = [(*heads, K, V), (*ranks, K), (*ranks, V)]
        check_fields(fields, shapes, state_dtype(x.dtype), x, is_pool=is_pool)
        shapes = [(*rows, self.num_heads * self.num_pairs)]
        check_fields(turns, shapes, torch.float64, x, is_pool=is_pool)

    def _projected_sizes(self) -> tuple[int, ...]:
        """Those of z, u, B, C, and the raw gates: dt, the decay's rate, lam and the speeds."""
        inner = self.num_heads * self.head_dim
        vectors = self.mimo_rank * self.num_groups * self.state_size
        return inner, inner, vectors, vectors, 3 * self.num_heads + self.num_pairs

    def _project(self, x: Tensor) -> Projected:
        z, u, B, C, raw = project(self.in_proj, x).split_with_sizes(self._projected_sizes(), 2)
        tokens, heads = x.shape[:2], self.num_heads
        z, u = (y.view(*tokens, heads, self.head_dim) for y in (z, u))
        vectors = (*tokens, self.mimo_rank, self.num_groups, self.state_size)
        B, C = self.B_norm(B.view(vectors)), self.C_norm(C.view(vectors))
        dt, a, lam, speeds = widen(raw).split_with_sizes((heads, heads, heads, self.num_pairs), 2)
        dt = softplus(dt + self.dt_bias)
        rate = (1 + a).where(a >= 0, (1 - a.clamp(max=0)).reciprocal()).clamp(min=_SMALLEST_RATE)
        turns = (speeds.tanh() / 2).double()[:, :, None] * dt.double()[..., None]
        gates = (-dt * rate, dt, lam.sigmoid())
        return Projected(z, u, B, C, gates, turns.flatten(2))

    def _operands(self, tokens: Projected, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, from the running sums of ``tokens.turns``."""
        u, is_plain = tokens.u, self.mimo_rank == 1
        cos, sin = cos_and_sin(turns.view(*u.shape[:3], self.num_pairs), u.dtype)
        q = rotate(tokens.C, _ranks_first(self.C_bias, u.dtype), cos, sin, is_adjacent=is_plain)
        k = rotate(tokens.B, _ranks_first(self.B_bias, u.dtype), cos, sin, is_adjacent=is_plain)
        if is_plain:
            return q.squeeze(2), k.squeeze(2), u
        return q, k, u[:, :, None] * _ranks_first(self.mimo_x, u.dtype)

    def _gate(self, out: Tensor, v: Tensor, z: Tensor) -> Tensor:
        """Adds D·v, gates, and sums the MIMO form's outputs. ``[B, T, H·V]``, in z's dtype."""
        skip = cast(self.D, out.dtype)[:, None]
        if self.mimo_rank == 1:
            return cast(self._normalize(out + skip * v, z), z.dtype)
        gates = z[:, :, None] * _ranks_first(self.mimo_z, z.dtype)
        out = self._normalize(out + skip * v, gates)
        shares = out * _ranks_first(self.mimo_o, out.dtype).flatten(1)
        first, *others = shares.unbind(2)
        return cast(sum(others, first), z.dtype)  # torch's sum would order it by the batch's size

    def _normalize(self, out: Tensor, z: Tensor) -> Tensor:
        """The norm, if there is one, and the gate: from ``[..., H, V]`` to ``[..., H·V]``."""
        norm = self.norm
        if norm is None:
            return apply_gate(out, z, "silu").flatten(-2)
        out, z = out.flatten(-2), z.flatten(-2)
        return norm(out, z) if takes_gate(norm) else apply_gate(norm(out), z, "silu")


def _ranks_first(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter, ``[H, R, D]``, in the tokens' order and dtype."""
    return cast(weight, dtype).transpose(0, 1).contiguous()


def undecayed(x: Tensor) -> tuple[Tensor, Tensor]:
    """The arguments with which ``gated_scan`` is a running sum."""
    return x, x.new_zeros(x.size(2)).expand(x.shape)


def in_range(
    function: Callable[..., _Result], q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any
) -> _Result:
    """The recurrence, in float32 where float16 could overflow before the norm and the gate."""
    tokens, precision = scan_precision(q, k, v)
    with precision:
        return function(*tokens, *rest, **options)
