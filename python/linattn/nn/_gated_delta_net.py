from typing import Any, Literal

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._core.dtypes import autocast_dtype
from linattn._core.limits import MAX_FEATURES
from linattn._ops.invariance.mode import is_batch_invariant
from linattn._ops.linear import project
from linattn.models import gated_delta_rule, gated_delta_rule_step
from linattn.models._attend import Result
from linattn.nn._block import Block, Gating
from linattn.nn._convolution import ShortConvolution
from linattn.nn._norm import GatedRMSNorm
from linattn.nn._options import stored_float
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
            channel. KDA also projects to a and z through rank ``head_dim``, and gates the output
            by ``sigmoid(z)``.
        value_head_dim: the size of a value head; by default ``head_dim``.
        norm_eps: added to the mean square in the norm.
    """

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        value_heads = num_heads if num_value_heads is None else num_value_heads
        check_counts(embed_dim=embed_dim, num_heads=num_heads, num_value_heads=value_heads)
        if head_dim is None and embed_dim % num_heads != 0:
            raise ValueError(
                f"linattn: without head_dim, num_heads must divide embed_dim, {embed_dim}, "
                f"got {num_heads}"
            )
        if value_heads % num_heads != 0:
            raise ValueError(
                f"linattn: num_value_heads must be a multiple of num_heads, {num_heads}, "
                f"got {value_heads}"
            )
        if decay not in ("head", "channel"):
            raise ValueError(f"linattn: decay must be 'head' or 'channel', got {decay!r}")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.num_value_heads = value_heads
        self.head_dim = embed_dim // num_heads if head_dim is None else head_dim
        self.value_head_dim = self.head_dim if value_head_dim is None else value_head_dim
        self.decay = decay
        self.conv_size = conv_size
        check_counts(most=MAX_FEATURES, head_dim=self.head_dim, value_head_dim=self.value_head_dim)

        like: Any = {"device": device, "dtype": dtype}
        values = value_heads * self.value_head_dim
        channels = self._count_channels()
        decays = value_heads if decay == "head" else value_heads * self.head_dim
        self.in_proj_qkv = nn.Linear(embed_dim, channels, bias=False, **like)
        self.in_proj_z = self._gate_projection(values, like)
        self.in_proj_b = nn.Linear(embed_dim, value_heads, bias=False, **like)
        self.in_proj_a = self._gate_projection(decays, like)
        self.conv1d = ShortConvolution(channels, conv_size, bias=False, **like)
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
        )

    def _gate_projection(self, size: int, like: Any) -> nn.Module:
        if self.decay == "head":
            return nn.Linear(self.embed_dim, size, bias=False, **like)
        return nn.Sequential(
            nn.Linear(self.embed_dim, self.head_dim, bias=False, **like),
            nn.Linear(self.head_dim, size, bias=False, **like),
        )

    def _count_channels(self) -> int:
        return 2 * self.num_heads * self.head_dim + self.num_value_heads * self.value_head_dim

    def _gating(self) -> Gating:
        return Gating("silu" if self.decay == "head" else "sigmoid")

    def _kv_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.head_dim, self.value_head_dim

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        a, b = project(self.in_proj_a, x), project(self.in_proj_b, x)
        if self.decay == "channel":
            a = torch.unflatten(a, 2, (self.num_value_heads, self.head_dim))
        heads = (self.num_value_heads, self.value_head_dim)
        z = torch.unflatten(project(self.in_proj_z, x), 2, heads)
        return project(self.in_proj_qkv, x), z, (a, b)

    def _rule_options(self) -> dict[str, Any]:
        return {
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_beta_sigmoid_in_kernel": True,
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
        the tokens, divided by sqrt(K). The results are linear in the values. So those are divided
        by the power of two that brings this bound into range, which is nearly always 1. It
        depends on the whole row, so ``batch_invariant`` goes without it.
        """
        if kv is not None or autocast_dtype(mixed) != torch.float16 or is_batch_invariant():
            return super()._recur_in_range(mixed, gates, kv, returns_state, **options)
        q, k, v = self._split(mixed)
        norm = torch.linalg.vector_norm(v.detach(), dim=1, keepdim=True, dtype=torch.float32)
        excess = (norm * (self.head_dim**-0.5 / _LARGEST_OUTPUT)).nan_to_num(1, 1).clamp(min=1)
        factor = 2 ** excess.log2().ceil()  # [B, 1, H, V]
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
