"""How far linear or windowed attention is from softmax attention, on your own tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from linattn._core.dtypes import autocast, state_dtype, widen, without_autocast
from linattn._ops.attention import decode_step, linear_attention, linear_attention_with_state
from linattn._ops.features import FeatureMap, SeparateMaps, map_features
from linattn._ops.window import (
    windowed_attention,
    windowed_attention_with_state,
    windowed_decode_step,
)
from linattn.reference._heads import apply_feature_map, repeat_heads

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Report", "compare"]

_BLOCK_WEIGHTS = 1 << 22  # held at once, of each kind
_MAP_SIZE = 256  # cells along a side of a map; longer sequences are pooled


@dataclass(frozen=True, repr=False)
class Report:
    """A figure per output head, over the batch's queries that see at least one key.

    Attributes:
        output_error: ‖linear - softmax‖ / ‖softmax‖.
        cosine_similarity: of the two outputs, averaged over queries.
        softmax_entropy, linear_entropy: of a query's weights in nats, averaged. Linear weights
            count by their size, and are normalised for this even if the output is not.
        top_key_agreement: the share of queries whose heaviest key is the same.
        drift: the relative gap between the causal chunked form and the in-place step.
        softmax_map, linear_map: ``[heads, rows, columns]``, the first sample's weights, pooled.
    """

    output_error: Tensor
    cosine_similarity: Tensor
    softmax_entropy: Tensor
    linear_entropy: Tensor
    top_key_agreement: Tensor
    drift: Tensor
    softmax_map: Tensor
    linear_map: Tensor
    lengths: tuple[int, int]  # of query and key

    def __repr__(self) -> str:
        columns = {
            "output error": (self.output_error, ".3f"),
            "cosine": (self.cosine_similarity, ".3f"),
            "softmax entropy": (self.softmax_entropy, ".2f"),
            "linear entropy": (self.linear_entropy, ".2f"),
            "same top key": (self.top_key_agreement, ".1%"),
            "step drift": (self.drift, ".1e"),
        }
        lines = ["  ".join(["head", *columns])]
        for head in [*range(len(self.drift)), None]:
            cells = (
                format(float(x.mean() if head is None else x[head]), f">{len(name)}{style}")
                for name, (x, style) in columns.items()
            )
            lines.append("  ".join(["mean" if head is None else f"{head:4}", *cells]))
        return "\n".join(lines)

    def plot(self, head: int = 0) -> "Figure":
        """Draw one head's two attention maps side by side. Needs ``linattn[plot]``."""
        from matplotlib import colors, pyplot

        maps = {"softmax": self.softmax_map[head], "linear": self.linear_map[head]}
        figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.7), sharey=True, layout="constrained")
        extent = (0, self.lengths[1], self.lengths[0], 0)
        for axes, (name, weights) in zip(panels, maps.items(), strict=True):
            image = axes.imshow(
                weights.clamp(min=1e-4), norm=colors.LogNorm(1e-4, 1), extent=extent, aspect="auto"
            )
            axes.set(title=f"{name}, head {head}", xlabel="key")
        panels[0].set_ylabel("query")
        figure.colorbar(image, ax=panels, label="weight")
        return figure


@torch.no_grad()
def compare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    **options: Any,
) -> Report:
    """Compare ``linear_attention(query, key, value, is_causal=is_causal, **options)`` with softmax
    attention under the same masks, whose ``softmax_scale`` is ``K ** -0.5`` by default.

    The tensors are ``[B, heads, T, D]``, as for :func:`linattn.linear_attention`. Each figure of
    the :class:`Report` is ``[max(Hq, H)]``.

    With ``window=`` among the options, the linear side is :func:`linattn.windowed_attention` with
    those options and the same ``softmax_scale``. That needs ``is_causal=True``.

    It forms every weight, so its time is quadratic in the length. Its memory is linear. Autocast
    applies to linear attention; softmax and the figures are computed in float32 at least.
    ``log_decay`` and ``beta`` are refused: a gated model has no softmax counterpart.
    """
    if gates := [name for name in ("log_decay", "beta") if options.pop(name, None) is not None]:
        raise ValueError(f"linattn: {gates[0]} must be None, since softmax attention has no gates")
    if not (softmax_scale is None or hasattr(softmax_scale, "__float__")):
        raise TypeError(f"linattn: softmax_scale must be a float, got {softmax_scale!r}")
    is_windowed = "window" in options
    if not is_windowed:
        out = linear_attention(query, key, value, is_causal=is_causal, **options)
    elif is_causal:
        options["softmax_scale"] = softmax_scale
        out = windowed_attention(query, key, value, **options)
    else:
        raise ValueError("linattn: window needs is_causal=True, got False")
    if out.numel() == 0 or key.size(2) == 0:
        raise ValueError(
            f"linattn: nothing to compare in shapes {list(query.shape)}, {list(key.shape)}"
        )
    batch, heads, length, _ = out.shape
    dtype = state_dtype(out.dtype)
    scale = query.size(3) ** -0.5 if softmax_scale is None else softmax_scale
    mask, offsets = options.get("key_padding_mask"), options.get("cu_seqlens")
    ignored = key.new_zeros(batch, key.size(2), dtype=torch.bool) if mask is None else mask
    sums = out.new_zeros(7, heads, dtype=torch.float64)
    rows, columns = (_cells(size, out.device) for size in (length, key.size(2)))
    maps = out.new_zeros(2, heads, int(rows[-1]) + 1, int(columns[-1]) + 1, dtype=dtype)

    for sample, queries, keys in _sequences(batch, length, key.size(2), offsets):
        hidden = ignored[sample, keys]
        q = query[sample : sample + 1, :, queries]
        k, v = (
            x[sample : sample + 1, :, keys].masked_fill(hidden[:, None], 0) for x in (key, value)
        )
        features = _features(q, k, v, options)
        ranks = (~hidden).cumsum(0)
        q, k, v, q_features, k_features = (
            repeat_heads(x.to(dtype), heads)[0] for x in (q, k, v, *features)
        )
        step = max(1, _BLOCK_WEIGHTS // (heads * k.size(1)))
        for first in range(0, q.size(1), step):
            block = slice(first, min(first + step, q.size(1)))
            seen = slice(block.stop if is_causal else None)
            unseen = hidden[seen].expand(block.stop - first, -1)
            if is_causal:
                unseen = unseen | torch.ones_like(unseen).triu(first + 1)
            with without_autocast(query):
                scores = q[:, block] * scale @ k[:, seen].mT
                products = (q_features[:, block] @ k_features[:, seen].mT).abs_()
                if is_windowed:
                    linear = _windowed_weights(scores, products, ranks[block], unseen, options)
                else:
                    linear = _linear_weights(products, unseen)
                softmax = _softmax_weights(scores, unseen)
                linear_out = out[sample, :, queries][:, block].to(dtype)
                figures = _measure(softmax, linear, softmax @ v[:, seen], linear_out)
            sums += (figures * ~unseen.all(-1)).sum(-1)
            for pooled, weights in zip(maps, (softmax, linear), strict=True) if sample == 0 else ():
                across = weights.new_zeros(*weights.shape[:2], maps.size(3))
                pooled.index_add_(
                    1, rows[queries][block], across.index_add_(2, columns[keys][seen], weights)
                )

    count, squared_error, squared_norm, *totals = sums.cpu()
    softmax_map, linear_map = (maps / rows.bincount()[:, None]).cpu()
    cosine, softmax_entropy, linear_entropy, agreement = (total / count for total in totals)
    return Report(
        (squared_error / squared_norm).sqrt(),
        cosine,
        softmax_entropy,
        linear_entropy,
        agreement,
        _drift(query, key, value, ignored, options),
        softmax_map,
        linear_map,
        (length, key.size(2)),
    )


def _features(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> list[Tensor]:
    feature_map: FeatureMap | SeparateMaps | None = options.get("feature_map", "elu")
    if feature_map is None:
        return [q[..., :0], k[..., :0]]
    if isinstance(feature_map, str):
        return [apply_feature_map(x, feature_map) for x in (q, k)]
    like = widen(v) if isinstance(feature_map, SeparateMaps) else autocast(v)
    # The size of φ(q) matters only beside a softmax part.
    is_linear = options.get("window", 0) + options.get("sinks", 0) == 0
    return [*map_features(feature_map, q, k, like, is_linear, 0.0)[:2]]


def _softmax_weights(scores: Tensor, unseen: Tensor) -> Tensor:
    """``[heads, queries, keys]``. The row of a query that sees no key is 0."""
    return scores.masked_fill_(unseen, -torch.inf).softmax(-1).masked_fill_(scores.isneginf(), 0)


def _linear_weights(products: Tensor, unseen: Tensor) -> Tensor:
    """``[heads, queries, keys]``: the products ``|φ(q)·φ(k)|``, normalised over the keys."""
    weights = products.masked_fill_(unseen, 0)
    return weights.div_(weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny))


def _windowed_weights(
    scores: Tensor, products: Tensor, query_ranks: Tensor, unseen: Tensor, options: dict[str, Any]
) -> Tensor:
    """Windowed attention's weights, ``[heads, queries, keys]``. A token's rank is the number of
    unmasked tokens up to and including it."""
    key_ranks = (~unseen[-1]).cumsum(0)
    is_near = key_ranks <= options.get("sinks", 0)
    is_near = is_near | (query_ranks[:, None] - key_ranks < options["window"])
    log_weight = torch.as_tensor(options.get("linear_log_weight", 0.0)).to(scores)
    far = products.log_().add_(repeat_heads(log_weight.view(1, -1, 1, 1), len(scores))[0])
    return _softmax_weights(scores.where(is_near, far), unseen)


def _cells(size: int, device: torch.device) -> Tensor:
    """The cell of a map that each token falls in."""
    return torch.arange(size, device=device) * min(size, _MAP_SIZE) // size


def _sequences(
    batch: int, queries: int, keys: int, offsets: Tensor | None
) -> Iterator[tuple[int, slice, slice]]:
    if offsets is None:
        return ((sample, slice(queries), slice(keys)) for sample in range(batch))
    return ((0, slice(a, b), slice(a, b)) for a, b in pairwise(offsets.tolist()) if a < b)


def _measure(softmax: Tensor, linear: Tensor, softmax_out: Tensor, linear_out: Tensor) -> Tensor:
    """``[7, heads, queries]``: a count of 1, the output's squared error and squared norm, the
    cosine, both entropies, and whether the heaviest key is the same."""
    figures = [
        torch.ones_like(softmax_out[..., 0]),
        (linear_out - softmax_out).square().sum(-1),
        softmax_out.square().sum(-1),
        cosine_similarity(linear_out, softmax_out, dim=-1),
        *(-(x * x.clamp(min=1e-30).log_()).sum(-1) for x in (softmax, linear)),
        softmax.argmax(-1) == linear.argmax(-1),
    ]
    return torch.stack(figures)


def _drift(
    query: Tensor, key: Tensor, value: Tensor, ignored: Tensor, options: dict[str, Any]
) -> Tensor:
    """``[heads]``: the relative gap between one causal call and a step for each token."""
    offsets = options.get("cu_seqlens")
    options = {
        name: x for name, x in options.items() if name not in ("cu_seqlens", "key_padding_mask")
    }
    bounds = [0, min(query.size(2), key.size(2))] if offsets is None else offsets.tolist()

    def call(function: Any, begin: int, end: int, *state: Any) -> Any:
        tokens = (x[:, :, begin:end] for x in (query, key, value))
        return function(*tokens, *state, key_padding_mask=ignored[:, begin:end], **options)

    is_windowed = "window" in options
    for name in {"window", "sinks"} & options.keys():  # so that the state stays small
        options[name] = min(options[name], key.size(2))
    with_state = windowed_attention_with_state if is_windowed else linear_attention_with_state
    step = windowed_decode_step if is_windowed else decode_step
    chunked, stepwise = [], []
    for begin, end in pairwise(bounds):
        empty, state = call(with_state, begin, begin)
        chunked.append(call(with_state, begin, end)[0])
        stepwise += [empty, *(call(step, t, t + 1, state) for t in range(begin, end))]
    whole, stepped = (
        torch.cat(x, 2).cpu().double().transpose(0, 1).flatten(1) for x in (chunked, stepwise)
    )
    return (stepped - whole).norm(dim=1) / whole.norm(dim=1)
