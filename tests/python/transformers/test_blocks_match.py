"""GatedDeltaNet and Mamba2 against the layers of transformers."""

import pytest
import torch
from contract import assert_within
from layers import BLOCKS, E

from linattn.nn import GatedDeltaNet

KIMI_NAMES = {  # ours, by those of transformers
    "forget_gate.f_a_proj": "in_proj_a.0",
    "forget_gate.f_b_proj": "in_proj_a.1",
    "forget_gate.": "",
    "g_a_proj": "in_proj_z.0",
    "g_b_proj": "in_proj_z.1",
    "b_proj": "in_proj_b",
    "o_norm": "norm",
    "o_proj": "out_proj",
}


def from_kimi(tensors):
    ours = {"in_proj_qkv.weight": torch.cat([tensors.pop(f"{x}_proj.weight") for x in "qkv"])}
    for name, x in tensors.items():
        prefix = next((old for old in KIMI_NAMES if name.startswith(old)), "")
        ours[KIMI_NAMES.get(prefix, "") + name.removeprefix(prefix)] = x
    return ours | {"A_log": ours["A_log"].flatten()}


def pair(name):
    """A layer of transformers, ours of the same sizes, and the renaming of their tensors."""
    transformers = pytest.importorskip("transformers", "5.27")
    models, common = transformers.models, {"hidden_size": E, "num_hidden_layers": 1}
    if name == "qwen3_5":
        config = transformers.Qwen3_5TextConfig(
            **common,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            linear_key_head_dim=8,
            linear_value_head_dim=12,
        )
        theirs = models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0)
        return theirs, BLOCKS["delta"](), dict
    if name == "kimi_linear":
        config = transformers.KimiLinearConfig(**common, linear_num_heads=3, linear_head_dim=8)
        theirs = models.kimi_linear.modeling_kimi_linear.KimiLinearDeltaAttention(config, 0)
        return theirs, GatedDeltaNet(E, 3, decay="channel", norm_eps=config.rms_norm_eps), from_kimi
    groups = int(name[-1])
    config = transformers.Mamba2Config(
        **common, num_heads=4, head_dim=12, state_size=8, n_groups=groups, chunk_size=16
    )
    theirs = models.mamba2.modeling_mamba2.Mamba2Mixer(config, 0)
    return theirs, BLOCKS["mamba2"](num_groups=groups), dict


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2-1", "mamba2-2"])
def test_a_block_is_that_of_transformers(device, name):
    theirs, ours, rename = pair(name)
    for key, parameter in theirs.named_parameters():
        torch.nn.init.normal_(parameter, -2.0 if "dt_bias" in key else 0.0, 0.4)
    ours.to(device).load_state_dict(rename(theirs.state_dict()))
    x, upstream = torch.randn(2, 2, 70, E)

    def results(layer, device):
        leaf = x.to(device, copy=True).requires_grad_()
        out = layer(leaf)
        out.backward(upstream.to(device))
        return {"out": out, "x": leaf.grad} | {k: y.grad for k, y in layer.named_parameters()}

    actual, expected = results(ours, device), rename(results(theirs.eval(), "cpu"))
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        assert_within(actual[key], wanted, 1e-5 if key == "out" else 5e-5, key)
