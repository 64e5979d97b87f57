"""Where the layers of Gated DeltaNet and KDA keep their weights and options."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linattn.nn._gated_delta_net import GatedDeltaNet

from .source import Recipe, Source, Weights, flat

_QKV = ("q_proj", "k_proj", "v_proj")
_QKV_CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")
_LIKE_QWEN3_5 = ("Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText", "LaraMini")
_SUFFIXES = ("GatedDeltaNet", "DeltaAttention", "LinearAttention")  # after a family's name


def _qwen3_5(source: Source) -> Recipe:
    names = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
    parts = {name: source.linear(name) for name in names}
    return _of_transformers(source, parts, "norm", _sizes(source))


def _qwen3_next(source: Source) -> Recipe:
    """Qwen3-Next orders its projections by key head: q, k, and the v and z of its value heads."""
    sizes = _sizes(source)
    heads, key = sizes["num_heads"], sizes["head_dim"]
    group = sizes["num_value_heads"] // heads
    values = group * sizes["value_head_dim"]

    def split(path: str, *widths: int) -> list[Tensor]:
        weight = source.linear(path)["weight"]
        if weight.size(0) != heads * sum(widths):
            source.refuse(f"{path} must have {heads * sum(widths)} outputs, got {weight.size(0)}")
        return [x.flatten(0, 1) for x in weight.unflatten(0, (heads, -1)).split(widths, 1)]

    q, k, v, z = split("in_proj_qkvz", key, key, values, values)
    b, a = split("in_proj_ba", group, group)
    weights = {"qkv": torch.cat([q, k, v]), "z": z, "b": b, "a": a}
    parts = {f"in_proj_{name}": {"weight": x} for name, x in weights.items()}
    return _of_transformers(source, parts | {"out_proj": source.linear("out_proj")}, "norm", sizes)


def _olmo(source: Source) -> Recipe:
    gates = {"in_proj_a": source.linear("a_proj"), "in_proj_z": source.linear("g_proj")}
    options = _sizes(source) | {"allow_neg_eigval": source.get("allow_neg_eigval")}
    return _of_transformers(source, _separate_projections(source) | gates, "o_norm", options)


def _kimi(source: Source, **options: Any) -> Recipe:
    gates = _low_rank(source, "in_proj_a", "forget_gate.f_a_proj", "forget_gate.f_b_proj")
    gates |= _low_rank(source, "in_proj_z", "g_a_proj", "g_b_proj")
    return _kda_of_transformers(source, gates, options)


def _glm(source: Source) -> Recipe:
    return _kimi(source, lower_bound=source.get("forget_gate.safe_gate_lower_bound"))


def _bailing(source: Source) -> Recipe:
    gates = {"in_proj_a": source.linear("forget_gate.f_proj"), "in_proj_z": source.linear("g_proj")}
    bound = source.get("forget_gate.lower_bound") if source.get("forget_gate.safe_gate") else None
    return _kda_of_transformers(source, gates, {"gate_rank": "full", "lower_bound": bound})


def _fla_gated_delta_net(source: Source) -> Recipe:
    gates, use_gate = {"in_proj_a": source.linear("a_proj")}, source.get("use_gate")
    if use_gate:
        gates["in_proj_z"] = source.linear("g_proj")
    return _of_fla(source, gates, {"use_gate": use_gate})


def _fla_kda(source: Source) -> Recipe:
    gates: dict[str, Weights] = {}
    for ours, theirs in (("in_proj_a", "f_proj"), ("in_proj_z", "g_proj")):
        source.check_module(theirs, "Sequential")
        gates |= _low_rank(source, ours, f"{theirs}.0", f"{theirs}.1")
    options = {"decay": "channel", "use_gate": True, "lower_bound": source.get("lower_bound")}
    return _of_fla(source, gates, options)


def _kda_of_transformers(
    source: Source, gates: dict[str, Weights], options: dict[str, Any]
) -> Recipe:
    source.check_module("forget_gate", f"{_family(source)}ForgetGate")
    sizes = {name: source.get(name) for name in ("num_heads", "head_dim")}
    parts, options = _separate_projections(source) | gates, options | sizes | {"decay": "channel"}
    return _of_transformers(source, parts, "o_norm", options, "forget_gate.")


def _of_transformers(
    source: Source, parts: dict[str, Weights], norm: str, options: dict[str, Any], decay: str = ""
) -> Recipe:
    """Adds the convolution and the norm to the projections in ``parts``."""
    source.require_silu("activation")
    source.check_module(norm, f"{_family(source)}RMSNormGated")
    parts["conv1d"] = source.convolution("conv1d")
    options["norm_eps"] = source.get(f"{norm}.variance_epsilon")
    options["gate_activation"] = source.gate_activation(f"{norm}.activation")
    return _recipe(source, parts, norm, options, decay)


def _of_fla(source: Source, gates: dict[str, Weights], options: dict[str, Any]) -> Recipe:
    """Adds all but the projections to a and z."""
    parts = _separate_projections(source) | gates
    if source.get("use_short_conv"):
        parts["conv1d"] = source.join(source.convolution, *_QKV_CONVOLUTIONS)
        for path in _QKV_CONVOLUTIONS:
            source.require_silu(f"{path}.activation")
    if options["use_gate"]:
        source.check_module("o_norm", "FusedRMSNormGated")
        options["gate_activation"] = source.gate_activation("o_norm.activation")
    else:
        source.check_module("o_norm", "RMSNorm")
        if source.get("o_norm.zero_centered_weight", False):
            source.refuse("o_norm.zero_centered_weight must be False")
    options |= _sizes(source, heads="num_heads")
    options["allow_neg_eigval"] = source.get("allow_neg_eigval")
    return _recipe(source, parts, "o_norm", options | {"norm_eps": source.get("o_norm.eps")})


def _recipe(
    source: Source, parts: dict[str, Weights], norm: str, options: dict[str, Any], decay: str = ""
) -> Recipe:
    """Adds the remaining weights, and the options that the weights' shapes tell. ``decay`` is what
    the paths of ``A_log`` and ``dt_bias`` start with."""
    weights = flat(parts) | {"norm.weight": source.parameter(f"{norm}.weight")}
    weights |= {name: source.parameter(decay + name).flatten() for name in ("A_log", "dt_bias")}
    options["embed_dim"] = weights["out_proj.weight"].size(0)
    options["use_short_conv"] = "conv1d" in parts
    if "conv1d" in parts:
        options["conv_size"] = weights["conv1d.weight"].size(2)
        options["conv_bias"] = "conv1d.bias" in weights
    if "in_proj_a.0" in parts:
        options["gate_rank"] = weights["in_proj_a.0.weight"].size(0)
        options["gate_bias"] = "in_proj_z.1.bias" in weights
    return Recipe(GatedDeltaNet, options, weights)


def _separate_projections(source: Source) -> dict[str, Weights]:
    """The projections but for those to a and z, of a layer that has one each for q, k and v."""
    return {
        "in_proj_qkv": source.join(source.linear, *_QKV),
        "in_proj_b": source.linear("b_proj"),
        "out_proj": source.linear("o_proj"),
    }


def _low_rank(source: Source, ours: str, first: str, second: str) -> dict[str, Weights]:
    last = source.linear(second, may_have_bias=ours == "in_proj_z")
    return {f"{ours}.0": source.linear(first), f"{ours}.1": last}


def _sizes(source: Source, heads: str = "num_k_heads") -> dict[str, Any]:
    return {
        "num_heads": source.get(heads),
        "num_value_heads": source.get("num_v_heads"),
        "head_dim": source.get("head_k_dim"),
        "value_head_dim": source.get("head_v_dim"),
    }


def _family(source: Source) -> str:
    """What the names of a family's classes start with, in ``transformers``."""
    name = source.kind.__name__
    return next(name.removesuffix(x) for x in _SUFFIXES if name.endswith(x))


READERS: dict[str, Callable[[Source], Recipe]] = {
    **{f"{family}GatedDeltaNet": _qwen3_5 for family in _LIKE_QWEN3_5},
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "OlmoHybridGatedDeltaNet": _olmo,
    "KimiLinearDeltaAttention": _kimi,
    "Glm5NextTextLinearAttention": _glm,
    "BailingHybridDeltaAttention": _bailing,
    "GatedDeltaNet": _fla_gated_delta_net,
    "KimiDeltaAttention": _fla_kda,
}
