"""Gated bfloat16 calls whose states are large enough for the CPU to multiply bfloat16 pairs."""

import math
import os
import subprocess
import sys

import pytest
import torch
from contract import BF16, gates, random_mask, random_state, tokens
from descriptions import ATTENTION, RWKV7, SSD
from descriptions.arguments import attention_call
from descriptions.attention import check
from torch.nn.functional import normalize

import linattn

pytestmark = pytest.mark.cpu_kernels_only

BARE = {"feature_map": "identity", "normalize": False}
every_rule = pytest.mark.parametrize("rule", ["token", "channel", "delta+token", "delta+channel"])
delta_rules = pytest.mark.parametrize("rule", ["delta+token", "delta+channel"])


def draw(rule, device, length, *, heads=2, strength=0.1, sizes=(64, 64), **more):
    inputs = tokens((1, heads, length, sizes[0]), device, BF16, value_dim=sizes[1], **more)
    return inputs, BARE | gates(rule, inputs, strength=strength)


@every_rule
@pytest.mark.parametrize("count", [1, 8], ids=["whole", "split"])
def test_padded_sizes_with_masks_packing_and_resets(device, rule, count, threads):
    threads(count)
    inputs, options = draw(rule, device, 600, strength=0.03, sizes=(72, 100))
    inputs[:2] = [x[:, :1] for x in inputs[:2]]
    options["log_decay"][:, :, [20, 160]] = -math.inf
    options["key_padding_mask"] = random_mask((1, 600), 0.2, device)
    options["cu_seqlens"] = torch.tensor([0, 3, 3, 590], device=device)
    results = check(inputs, random_state(*inputs[1:], rows=3, normalize=False), **options)
    assert not results["dlog_decay"][:, :, [20, 160]].any()


@pytest.mark.parametrize("rule", ["token", "channel", "delta+token"])
@pytest.mark.parametrize("normalizes", [False, True])
def test_features_that_bfloat16_does_not_hold(device, rule, normalizes):
    inputs, options = draw(rule, device, 150)
    if "beta" in options:
        options["beta"] /= 128
    else:
        options["normalize"] = normalizes
    check(inputs, is_causal=True, **options | {"feature_map": "elu"})


@pytest.mark.parametrize("rule", ["constant", "delta+constant"])
def test_a_short_memorys_gates_have_no_common_error(device, rule):
    """A constant decay's gradient sums all tokens', and so any error that they share."""
    inputs, options = draw(rule, device, 256, heads=8, strength=2.0)
    check(inputs, is_causal=True, **options)


@delta_rules
@pytest.mark.parametrize(
    ("directions", "beta"), [(1, 1.0), (1, 2.0), (8, 1.0), (20, 1.25), (20, 2.0), (1024, 2.0)]
)
def test_keys_in_turns_under_a_long_memory(device, rule, directions, beta):
    """With over 16 directions, no chunk shows that the keys repeat."""
    inputs, options = draw(rule, device, 1024, heads=3, strength=1e-4)
    inputs[1] = inputs[1][:, :, torch.arange(1024) % directions] + 0.003 * inputs[1]
    options["beta"] = beta - 0.01 * options["beta"]
    check(inputs, is_causal=True, **options)


@delta_rules
@pytest.mark.parametrize("lag", [0, 1])
def test_queries_that_recall_a_recent_key(device, rule, lag):
    """That key erases nearly all that its query has written into the state's gradient."""
    inputs, options = draw(rule, device, 300, strength=1e-3)
    options["beta"] = 1 - 0.01 * options["beta"]
    check([inputs[1].roll(lag, 2), *inputs[1:]], is_causal=True, **options)


@delta_rules
def test_values_that_the_state_has_learnt(device, rule):
    """The residuals are then far smaller than what the keys read."""
    inputs, options = draw(rule, device, 600, strength=1e-3)
    inputs[1:] = [x[:, :, torch.arange(600) % 20] for x in inputs[1:]]
    options["beta"] = 1 - 0.01 * options["beta"]
    check(inputs, is_causal=True, **options)


@every_rule
@pytest.mark.parametrize("change", ["beta", "keys", "sizes", "gates"])
def test_later_tokens_that_forbid_rounding_change_no_earlier_bit(device, rule, change):
    inputs, options = draw(rule, device, 48)
    before = linattn.linear_attention(*inputs, is_causal=True, **options)
    for first in (37, 23, 17):
        if change == "beta":
            options.get("beta", inputs[2])[:, :, first:] = 2
        elif change == "keys":
            inputs[1][:, :, first:] = inputs[1][:, :, :1]
        elif change == "sizes":
            inputs[1][:, :, first:] = 1e25
        else:
            options["log_decay"][:, :, first:] = -math.inf
        out = linattn.linear_attention(*inputs, is_causal=True, **options)
        assert torch.equal(out[:, :, :first], before[:, :, :first])
        assert not torch.equal(out, before)


@every_rule
def test_a_cut_between_chunks_changes_no_bit(device, rule):
    inputs, options = draw(rule, device, 96)

    def part(tokens, state):
        given = {n: x[:, :, tokens] if torch.is_tensor(x) else x for n, x in options.items()}
        return linattn.linear_attention_with_state(
            *(x[:, :, tokens] for x in inputs), state, **given
        )

    out, final = part(slice(None), None)
    rest, continued = part(slice(32, None), part(slice(32), None)[1])
    assert torch.equal(rest, out[:, :, 32:])
    assert torch.equal(continued.kv, final.kv)


@every_rule
def test_a_head_depends_on_no_earlier_head_of_its_thread(device, rule, threads):
    threads(1)
    inputs, options = draw(rule, device, 150, sizes=(72, 72))

    def second_head():
        call = attention_call(inputs, is_causal=True, **options)
        return [x[:, 1] for x in ATTENTION.evaluate(call, lambda _, x: x.detach().sign()).values()]

    clean = second_head()
    for x in (*inputs, *filter(torch.is_tensor, options.values())):
        x[:, 0] = math.nan
    assert all(map(torch.equal, clean, second_head()))


@pytest.mark.parametrize("gain", [0.5, 2.0])
def test_rwkv7_under_a_long_memory(device, gain):
    inputs = RWKV7.draw(device, (1, 1500), BF16, heads=1, key_dim=128, strength=1e-5)
    key = normalize(inputs["k"].float(), dim=-1).to(BF16)
    RWKV7.check(inputs | {"a": -0.997 * key, "b": gain * key})


@pytest.mark.parametrize("absent", [(), ("z",)], ids=["gated", "bare"])
def test_mamba2(device, absent):
    SSD.check(SSD.draw(device, (1, 300), BF16, key_dim=48, value_dim=40, absent=absent))


@pytest.mark.skipif(linattn.build_info()["cpu_isa"] != "avx512_bf16", reason="needs avx512_bf16")
def test_torchs_brgemm_gives_the_same_results(device):
    """That is the path to AMX. Without oneDNN torch refuses it, which shows that it is taken."""
    program = f"""
import pytest, torch, linattn
x = torch.ones(1, 1, 16, 16, dtype=torch.bfloat16)
with torch.backends.mkldnn.flags(enabled=False), pytest.raises(RuntimeError, match="Brgemm"):
    linattn.linear_attention(x, x, x)
raise SystemExit(pytest.main(["-qx", "--device={device}", {__file__!r}, "-k", "padded or cut"]))
"""
    environment = os.environ | {"LINATTN_CPU_BRGEMM": "1"}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
