"""from_layer on the layers of transformers: what it keeps, and what it refuses."""

import copy
import pickle
import types

import pytest
import torch
from contract import BF16, BOUNDS, F32, assert_within
from moved_layers import assert_moves_in, randomised
from tiny_models import DELTAS, MAMBAS, make_model
from torch import nn

import linattn
from linattn.integrations.transformers import accelerate
from linattn.nn import from_layer

LIMIT = {"time_step_limit": (0.15, 0.4)}
MAMBA = LIMIT | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3}
MAMBA |= {"mamba_n_groups": 2, "rms_norm_eps": 0.1}
MAMBA2 = LIMIT | {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3}
MAMBA2 |= {"layer_norm_epsilon": 0.1}
DELTA = {"rms_norm_eps": 0.1, "linear_conv_kernel_dim": 3}
MULTIPLIERS = {"ssm_in_multiplier": 1.25, "ssm_multipliers": [0.35, 0.25, 0.7, 0.5, 1.4]}
# Beside each family's defaults, these change every option that its layer has.
CHANGES = [
    ("mamba2", MAMBA2 | {"n_groups": 1, "expand": 3, "num_heads": 6}),
    ("bamba", MAMBA),
    ("granitemoehybrid", MAMBA),
    ("nemotron_h", MAMBA2 | {"n_groups": 3, "mamba_num_heads": 3}),
    ("zamba2", {"add_bias_linear": True, "mamba_ngroups": 2, "time_step_min": 0.09}),
    ("falcon_h1", MAMBA | MULTIPLIERS | {"mamba_norm_before_gate": False}),
    ("falcon_h1", {"mamba_rms_norm": False, "projectors_bias": True}),
    ("falcon_h1", {"mamba_d_ssm": 48, "mamba_n_heads": 3} | MULTIPLIERS),
    ("qwen3_next", DELTA | {"linear_num_key_heads": 1}),
    ("qwen3_5_text", DELTA | {"hidden_act": "swish"}),
    ("qwen4_text", {"output_gate_type": "sigmoid"}),
    ("qwen4_text", {"output_gate_type": "silu"}),
    ("olmo_hybrid", DELTA | {"linear_allow_neg_eigval": False, "linear_num_key_heads": 2}),
    ("kimi_linear", DELTA),
    ("bailing_hybrid", {"kda_safe_gate": True, "kda_lower_bound": -2.0, "rms_norm_eps": 0.1}),
    ("bailing_hybrid", {"kda_safe_gate": False, "kda_lower_bound": -2.0}),
    ("glm5_next_text", {"linear_lower_bound": -2.0}),
    ("glm5_next_text", {"linear_lower_bound": None}),
]


def layer_in(model):
    return next(x for x in model.modules() if "_kernel_funcs" in vars(x) and has_decay(x))


def has_decay(module):
    return hasattr(module, "A_log") or hasattr(module, "forget_gate")


def make_layer(name, **changes):
    return randomised(layer_in(make_model(name, **changes)))


@pytest.mark.parametrize(("name", "changes"), [*((x, {}) for x in MAMBAS | DELTAS), *CHANGES])
def test_the_block_computes_what_the_layer_does(device, name, changes):
    assert_moves_in(make_layer(name, **changes), device)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_the_state_dict_of_these_loads_as_it_is(name):
    layer = make_layer(name)
    ours = from_layer(layer).state_dict()
    assert ours.keys() == layer.state_dict().keys()
    assert all(torch.equal(x, ours[key]) for key, x in layer.state_dict().items())


@pytest.mark.parametrize("name", ["qwen3_next", "kimi_linear", "falcon_h1"])
def test_an_accelerated_model_with_a_device_map_gives_the_same_block(name, monkeypatch):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    monkeypatch.setattr(linattn._ops.linear, "_FEWEST_WEIGHTS", 0)
    model = make_model(name)
    layer, x = randomised(layer_in(model)), torch.randn(2, 9, 32)
    expected = from_layer(layer)(x)
    accelerate(model)
    assert any("forward" in vars(y) for y in layer.modules())
    assert torch.equal(from_layer(layer)(x), expected)
    add_hook_to_module(layer, AlignDevicesHook("cpu"), append=True)
    assert torch.equal(from_layer(layer)(x), expected)
    add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True, place_submodules=True))
    with pytest.raises(ValueError, match="offloads its weights"):
        from_layer(layer)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_dtypes_and_modes_carry_over_and_nothing_else_changes(mode):
    layer = make_layer("glm5_next_text").bfloat16().train()
    layer.conv1d.float()  # as this family is loaded
    for frozen in (layer.q_proj, layer.k_proj, layer.v_proj, layer.forget_gate.A_log):
        frozen.requires_grad_(False)
    before, generator = copy.deepcopy(layer), torch.get_rng_state()
    with mode():
        block = from_layer(layer)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(x.training for x in block.modules())
    assert not any(x.training for x in from_layer(layer.eval()).modules())
    for key, x in block.named_parameters():
        wide = key in ("A_log", "dt_bias", "norm.weight", "conv1d.weight")
        assert x.dtype == (F32 if wide else BF16), key
        assert x.requires_grad == (key not in ("A_log", "in_proj_qkv.weight")), key
        assert not x.is_inference()
    assert block.dt_bias._no_weight_decay
    x = torch.randn(2, 9, 32).bfloat16()
    assert_within(block(x), copy.deepcopy(layer).float()(x.float()), 2 * BOUNDS[BF16])
    with torch.no_grad():
        for y in block.parameters():
            y.zero_()
    for y, old in zip(layer.parameters(), before.parameters(), strict=True):
        assert torch.equal(y, old)
        assert (y.dtype, y.requires_grad) == (old.dtype, old.requires_grad)


def test_a_block_pickles_alone_and_a_layer_without_weights_gives_one_without():
    layer, x = make_layer("falcon_h1", **MULTIPLIERS), torch.randn(1, 5, 32)
    stored = pickle.dumps(from_layer(layer))
    assert b"transformers" not in stored
    assert_within(pickle.loads(stored)(x), layer(x), 1e-5)
    assert all(y.is_meta for y in from_layer(make_layer("qwen3_next").to("meta")).parameters())
    with pytest.raises(ValueError, match="no values in mup_vector"):
        from_layer(layer.to("meta"))


def test_a_subclass_that_only_adds_methods_is_taken():
    layer, x = make_layer("mamba2"), torch.randn(1, 5, 32)
    layer.__class__ = type("Mine", (type(layer),), {"describe": lambda self: ""})
    assert_within(from_layer(layer)(x), layer(x), 1e-5)


def with_lora(layer):
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["out_proj"]), layer)


def overriding(path, method):
    def change(layer):
        module = layer.get_submodule(path)
        module.__class__ = type(type(module).__name__, (type(module),), {method: lambda *_: None})

    return change


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda layer: setattr(layer.get_submodule(owner), name, value)


def watch(*_):
    pass


class Packed(torch.Tensor):
    """As quantisers make them."""


def weight(x):
    return setting("out_proj.weight", nn.Parameter(x, requires_grad=False))


REFUSALS = {
    "qwen3_next": [
        (setting("activation", "gelu"), "activation must be 'silu' or 'swish', got 'gelu'"),
        (setting("norm.activation", "relu"), r"norm\.activation must be .* got 'relu'"),
        (setting("norm", nn.RMSNorm(16)), "norm must be a plain Qwen3NextRMSNormGated"),
        (setting("conv1d.dilation", (2,)), r"conv1d\.dilation must be \(1,\)"),
        (setting("out_proj", nn.Linear(64, 32)), r"no place for out_proj\.bias"),
        (setting("out_proj", nn.Sequential(nn.Linear(64, 32))), "out_proj must be a plain Linear"),
        (setting("extra", nn.Dropout()), "no place for extra"),
        (setting("head_v_dim", 8), "in_proj_qkvz must have 96 outputs"),
        (setting("A_log", nn.Parameter(torch.ones(1))), r"A_log of shape \[4\]"),
        (lambda layer: delattr(layer, "num_v_heads"), "it has no num_v_heads"),
        (with_lora, "out_proj must be a plain Linear, got peft"),
        (weight(torch.ones(32, 64).to(torch.int8)), r"out_proj\.weight .* got torch\.int8"),
        (weight(torch.ones(32, 64).as_subclass(Packed)), r"out_proj\.weight must be a plain"),
        (
            lambda layer: nn.utils.parametrizations.weight_norm(layer.out_proj),
            r"out_proj\.weight must be a plain parameter",
        ),
        (overriding("", "forward"), "it, a .* has another forward"),
        (overriding("", "fix_query_key_value_ordering"), "another fix_query_key_value_ordering"),
        (overriding("norm", "forward"), "norm, a .* has another forward"),
        (overriding("out_proj", "__call__"), "out_proj, a .* has another __call__"),
        (
            lambda layer: setattr(layer, "forward", types.MethodType(watch, layer)),
            "has another forward",
        ),
        (lambda layer: layer.register_forward_hook(watch), "it has the hook watch"),
        (lambda layer: layer.norm.register_forward_pre_hook(watch), "norm has the hook watch"),
        (lambda layer: layer.conv1d.register_full_backward_hook(watch), "conv1d has the hook"),
    ],
    "kimi_linear": [
        (lambda layer: layer.k_proj.requires_grad_(False), "differ in their requires_grad"),
        (lambda layer: layer.v_proj.double(), "q_proj, k_proj, v_proj .* differ in their dtype"),
        (overriding("forget_gate", "forward"), "forget_gate, a .* has another forward"),
    ],
    "falcon_h1": [
        (setting("activation", "relu"), "activation must be"),
        (lambda layer: layer.mup_vector[..., 3].zero_(), "mup_vector must hold one constant"),
    ],
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_a_block_would_drop_is_refused_by_name(name):
    original = make_layer(name)
    for change, message in REFUSALS[name]:
        layer = copy.deepcopy(original)
        change(layer)
        with pytest.raises(ValueError, match=f"linattn: cannot make a block of .*{message}"):
            from_layer(layer)


def test_the_hook_that_records_a_models_outputs_is_no_obstacle():
    from transformers.utils.output_capturing import install_output_capuring_hook

    layer, x = make_layer("mamba2"), torch.randn(1, 5, 32)
    install_output_capuring_hook(layer, "hidden_states", 0)
    assert_within(from_layer(layer)(x), layer(x), 1e-5)


def test_a_patched_class_is_refused(monkeypatch):
    layer = make_layer("mamba2")
    monkeypatch.setattr(type(layer.norm), "forward", watch)
    with pytest.raises(ValueError, match=r"norm, a .* has another forward"):
        from_layer(layer)


def test_anything_else_is_no_layer():
    model = make_model("mamba")
    for x in (model, model.backbone.layers[0].mixer, linattn.nn.Mamba2(32), None, {}):
        with pytest.raises(TypeError, match=f"linattn: from_layer takes one .*{type(x).__name__}"):
            from_layer(x)
