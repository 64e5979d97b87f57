"""Where the layers of Mamba-2 keep their weights and options."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from linattn.nn._mamba2 import Mamba2

from .source import Recipe, Source, flat

_FAMILIES = {  # what the names of a family's classes start with, by the name of its layer
    "Mamba2Mixer": "Mamba2",
    "BambaMixer": "Bamba",
    "GraniteMoeHybridMambaLayer": "GraniteMoeHybrid",
    "NemotronHMamba2Mixer": "NemotronH",
    "Zamba2MambaMixer": "Zamba2",
}


def _of_transformers(source: Source) -> Recipe:
    source.check_module("norm", f"{_FAMILIES[source.kind.__name__]}RMSNormGated")
    norm = {"norm_eps": source.get("norm.variance_epsilon"), "norm_groups": _norm_groups(source)}
    return _recipe(source, _sizes(source) | norm | {"dt_limit": source.get("time_step_limit")})


def _falcon_h1(source: Source) -> Recipe:
    options = _sizes(source) | {"dt_limit": source.get("time_step_limit")}
    options |= {"input_scale": source.get("ssm_in_multiplier")}
    options |= {"projection_scales": _falcon_scales(source, options)}
    if not source.get("mamba_rms_norm"):
        source.check_module("norm", "Identity")
        return _recipe(source, options | {"use_norm": False})
    source.check_module("norm", "FalconH1RMSNormGated")
    options["norm_eps"] = source.get("norm.variance_epsilon")
    options["norm_groups"] = source.get("norm.n_groups")
    return _recipe(source, options | {"gate_first": not source.get("norm.norm_before_gate")})


def _falcon_scales(source: Source, sizes: dict[str, Any]) -> list[float] | None:
    """The factors of z, x, B, C and dt. The model gives its layers one for each channel."""
    if source.get("mup_vector", None) is None or source.get("mup_vector").is_meta:
        source.refuse("it has no values in mup_vector, which a loaded FalconH1Model gives it")
    factors = source.buffer("mup_vector").detach().flatten()
    inner, size = sizes["num_heads"] * sizes["head_dim"], sizes["num_groups"] * sizes["state_size"]
    parts = factors.split((inner, inner, size, size, sizes["num_heads"]))
    if source.get("mup_vector").requires_grad or any(x.ne(x[0]).any() for x in parts):
        source.refuse("mup_vector must hold one constant each for z, x, B, C and dt")
    return None if factors.eq(1).all() else [float(x[0]) for x in parts]


def _fla_or_mamba_ssm(source: Source) -> Recipe:
    """Both packages name their class Mamba2, and most of its options alike."""
    is_mamba_ssm = hasattr(source.layer, "d_model")
    options = _mamba_ssm_sizes(source) if is_mamba_ssm else _sizes(source)
    options |= {"dt_limit": source.get("dt_limit"), "D_per_channel": source.get("D_has_hdim")}
    if source.get("rmsnorm"):
        source.check_module("norm", "RMSNorm" if is_mamba_ssm else "RMSNormGated")
        source.require("norm.norm_before_gate", source.get("norm_before_gate"))
        options |= {"norm_eps": source.get("norm.eps"), "norm_groups": _norm_groups(source)}
        options["gate_first"] = not source.get("norm_before_gate")
    if not is_mamba_ssm and 1 < options["num_groups"] < options["num_heads"]:
        _require_flas_kernels(source)
    return _recipe(source, options | {"use_norm": source.get("rmsnorm")})


def _require_flas_kernels(source: Source) -> None:
    """Without mamba_ssm's kernels, FLA's prompts give head h the group h % n_groups. Those kernels,
    and its own decoding, give adjacent heads the same group, as every other package does."""
    file = sys.modules.get(source.kind.__module__)
    if not (getattr(file, "is_fast_path_available", False) and source.get("A_log").is_cuda):
        source.refuse(
            f"with n_groups={source.get('n_groups')}, its torch_forward pairs heads with other "
            "groups than mamba_ssm's kernels do. For their function, convert it on a GPU with "
            "mamba_ssm installed, or load its state_dict into linattn.nn.Mamba2"
        )


def _sizes(source: Source) -> dict[str, Any]:
    return {
        "num_heads": source.get("num_heads"),
        "head_dim": source.get("head_dim"),
        "state_size": source.get("ssm_state_size"),
        "num_groups": source.get("n_groups"),
    }


def _mamba_ssm_sizes(source: Source) -> dict[str, Any]:
    source.require("process_group", None)
    source.require("d_ssm", source.get("d_inner"))  # the other channels would be a gated MLP
    return {
        "num_heads": source.get("nheads"),
        "head_dim": source.get("headdim"),
        "state_size": source.get("d_state"),
        "num_groups": source.get("ngroups"),
    }


def _norm_groups(source: Source) -> int:
    """A norm without a ``group_size`` takes the mean of all channels."""
    channels, size = source.parameter("norm.weight").numel(), source.get("norm.group_size", None)
    if size is not None and channels % size != 0:
        source.refuse(f"norm.group_size must divide its {channels} channels, got {size}")
    return 1 if size is None else channels // size


def _recipe(source: Source, options: dict[str, Any]) -> Recipe:
    """Adds the weights, which every package names as we do, and the options that they tell."""
    source.require_silu("activation")
    if isinstance(source.get("act", None), nn.Module):
        source.check_module("act", "SiLU", "SiLUActivation")
    parts = {name: source.linear(name, may_have_bias=True) for name in ("in_proj", "out_proj")}
    weights = flat(parts | {"conv1d": source.convolution("conv1d")})
    norm = ["norm.weight"] if options.get("use_norm", True) else []
    weights |= {name: source.parameter(name) for name in ("A_log", "dt_bias", "D", *norm)}
    options |= {
        "embed_dim": weights["out_proj.weight"].size(0),
        "conv_size": weights["conv1d.weight"].size(2),
        "bias": "in_proj.bias" in weights,
        "out_bias": "out_proj.bias" in weights,
        "conv_bias": "conv1d.bias" in weights,
    }
    return Recipe(Mamba2, options, weights)


READERS: dict[str, Callable[[Source], Recipe]] = {
    **dict.fromkeys(_FAMILIES, _of_transformers),
    "FalconH1Mixer": _falcon_h1,
    "Mamba2": _fla_or_mamba_ssm,
}
