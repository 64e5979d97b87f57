"""from_layer on the layers of flash-linear-attention and mamba_ssm, against plain references."""

import math

import fla_source
import pytest
import torch
from contract import short
from moved_layers import assert_moves_in, randomised
from torch import nn
from torch.nn.functional import silu, softplus

from linattn.nn import from_layer

pytestmark = pytest.mark.filterwarnings("ignore:ShortConvolution is crucial")
E = 16
SIZES = {"hidden_size": E, "head_dim": 8}
DELTA = {"num_v_heads": 4, "expand_v": 1.5, "conv_size": 3, "conv_bias": True, "norm_eps": 0.1}
DELTA |= {"allow_neg_eigval": True}
DELTAS = [
    ("GatedDeltaNet", {}),
    ("GatedDeltaNet", DELTA | {"output_gate_activation": "sigmoid"}),
    ("GatedDeltaNet", {"use_gate": False, "norm_eps": 0.1}),
    ("GatedDeltaNet", {"use_short_conv": False, "conv_bias": True}),
    ("KimiDeltaAttention", {}),
    ("KimiDeltaAttention", DELTA | {"lower_bound": -9.0}),
    ("KimiDeltaAttention", {"use_short_conv": False, "safe_gate": True, "lower_bound": -3.0}),
]
MAMBAS = [  # the options that both packages name alike
    {},
    {"D_has_hdim": True, "dt_limit": (0.15, 0.4), "norm_before_gate": True, "expand": 3},
    {"rmsnorm": False},
]


def fla_layer(name, **options):
    heads = {"state_size": 4, "chunk_size": 8} if name == "Mamba2" else {"num_heads": 2}
    return randomised(fla_source.layer(name)(**SIZES | heads | options))


@pytest.mark.parametrize(("name", "options"), DELTAS, ids=short)
def test_flas_delta_layers(device, name, options):
    layer = fla_layer(name, **options)
    reference = fla_source.layer(name, "fla_in_torch")(**SIZES, num_heads=2, **options)
    reference.load_state_dict(layer.state_dict())
    assert_moves_in(layer, device, reference)


@pytest.mark.parametrize(
    "options",
    [*MAMBAS, {"n_groups": 4, "use_bias": True, "use_conv_bias": False, "norm_eps": 0.1}],
    ids=short,
)
def test_flas_mamba2(device, options):
    assert_moves_in(fla_layer("Mamba2", **options), device)


class RMSNorm(nn.Module):
    """mamba_ssm's gated norm."""

    def __init__(self, size, group_size, norm_before_gate):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), None
        self.eps, self.group_size, self.norm_before_gate = 1e-5, group_size, norm_before_gate

    def forward(self, x, z):
        first, last = (1, silu(z)) if self.norm_before_gate else (silu(z), 1)
        groups = (x * first).unflatten(2, (-1, self.group_size))
        normed = groups / (groups.square().mean(3, keepdim=True) + self.eps).sqrt()
        return normed.flatten(2) * self.weight * last


class Mamba2(nn.Module):
    """Stands in for mamba_ssm's layer, which needs CUDA: its attributes, and a loop over tokens."""

    d_model, d_state, headdim, activation, process_group = E, 4, 8, "silu", None
    expand, ngroups, dt_limit, bias, conv_bias = 2, 1, (0.0, math.inf), False, True
    D_has_hdim, rmsnorm, norm_before_gate = False, True, False

    def __init__(self, **options):
        super().__init__()
        vars(self).update(options)
        inner = self.d_inner = self.d_ssm = self.expand * E
        heads = self.nheads = inner // self.headdim
        channels = inner + 2 * self.ngroups * self.d_state
        self.in_proj = nn.Linear(E, inner + channels + heads, self.bias)
        self.conv1d = nn.Conv1d(channels, channels, 4, 1, 3, 1, channels, self.conv_bias)
        self.act = nn.SiLU()
        self.A_log, self.dt_bias = nn.Parameter(torch.ones(heads)), nn.Parameter(torch.ones(heads))
        self.D = nn.Parameter(torch.ones(inner if self.D_has_hdim else heads))
        if self.rmsnorm:
            self.norm = RMSNorm(inner, inner // self.ngroups, self.norm_before_gate)
        self.out_proj = nn.Linear(inner, E, self.bias)

    def forward(self, u):
        inner, heads, size = self.d_inner, self.nheads, self.ngroups * self.d_state
        z, mixed, dt = self.in_proj(u).split([inner, inner + 2 * size, heads], 2)
        x, B, C = self.act(self.conv1d(mixed.mT).mT[:, :-3]).split([inner, size, size], 2)
        x, dt = x.unflatten(2, (heads, -1)), softplus(dt + self.dt_bias).clamp(*self.dt_limit)
        group = torch.arange(heads) // (heads // self.ngroups)
        B, C = (y.unflatten(2, (self.ngroups, 1, -1))[:, :, group] for y in (B, C))
        h, outputs = 0, []
        for t, step in enumerate(dt[..., None, None].unbind(1)):
            decay = (-self.A_log.exp()[:, None, None] * step).exp()
            h = decay * h + step * x[:, t, ..., None] * B[:, t]
            outputs.append((h * C[:, t]).sum(3) + self.D.view(heads, -1) * x[:, t])
        y = torch.stack(outputs, 1).flatten(2)
        return self.out_proj(self.norm(y, z) if self.rmsnorm else y * silu(z))


@pytest.mark.parametrize(
    "options", [*MAMBAS, {"ngroups": 2, "bias": True, "conv_bias": False}], ids=short
)
def test_mamba_ssms_mamba2(device, options):
    assert_moves_in(randomised(Mamba2(**options)), device)


def changed(layer, path, value):
    owner, _, name = path.rpartition(".")
    setattr(layer.get_submodule(owner), name, value)
    return layer


def edited_copy(forward):
    layer = fla_layer("GatedDeltaNet")
    members = {**vars(type(layer)), "forward": forward(type(layer).forward)}
    layer.__class__ = type("GatedDeltaNet", (nn.Module,), members)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed(Mamba2(), "d_ssm", 16), "d_ssm must be 32, got 16"),
        (lambda: changed(Mamba2(), "process_group", 0), "process_group must be None"),
        (lambda: changed(Mamba2(), "norm_before_gate", True), "norm.norm_before_gate must be"),
        (lambda: changed(Mamba2(), "act", nn.ReLU()), "act must be a plain SiLU"),
        (lambda: fla_layer("Mamba2", n_groups=2), "n_groups=2, its torch_forward pairs"),
        (lambda: fla_layer("Mamba2", hidden_act="relu"), "activation must be"),
        (
            lambda: changed(fla_layer("KimiDeltaAttention"), "k_conv1d.activation", None),
            "k_conv1d.activation must be",
        ),
        (
            lambda: changed(
                fla_layer("GatedDeltaNet"), "o_norm.bias", nn.Parameter(torch.ones(16))
            ),
            "no place for o_norm.bias",
        ),
        (
            lambda: changed(
                fla_layer("GatedDeltaNet", use_gate=False), "o_norm.zero_centered_weight", True
            ),
            "zero_centered_weight must be False",
        ),
        (
            lambda: edited_copy(lambda own: lambda self, x: own(self, 1.01 * x)),
            "GatedDeltaNet is a copy of a known class, and its output differs",
        ),
        (lambda: edited_copy(lambda _: lambda self: None), "running it .* raised TypeError"),
        (lambda: Mamba2().to("meta"), "has no weights to run a comparison with"),
    ],
)
def test_what_a_block_would_drop_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=f"linattn: cannot make a block of .*{message}"):
        from_layer(make())


@pytest.mark.parametrize("name", ["DeltaNet", "GatedLinearAttention"])
def test_flas_other_layers_are_no_blocks(name):
    with pytest.raises(TypeError, match=f"linattn: from_layer takes one .*{name}"):
        from_layer(fla_source.layer(name)(hidden_size=E, num_heads=2))
