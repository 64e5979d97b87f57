"""The functions that normalise or form a key, on one key that is repeated in half precision."""

import pytest
import torch
from contract import BF16, BOUNDS, F16, assert_within, short
from torch.nn.functional import normalize
from torch.utils._pytree import tree_map_only

from linattn import models
from linattn.compat import fla

T, H, K = 2048, 4, 16
L2 = {"use_qk_l2norm_in_kernel": True}


def full(value, *sizes):
    return torch.full((1, T, H, *sizes), value)


def calls(k):
    """Each function's arguments beside q, k and v. Every write almost reflects the state."""
    g, channels, beta = full(-1e-3), full(-1e-3, K), full(2.0)
    preconditioner = {"g_atk": full(-0.1), "beta_atk": full(0.5), "x": 1.0}
    gdn2 = {"g": channels, "b": full(2.0, K), "w": full(0.7, K)}
    return {
        "gated_delta_rule": (models.gated_delta_rule, {"g": g, "beta": beta} | L2),
        "kda": (fla.chunk_kda, {"g": channels, "beta": beta} | L2),
        "product": (
            fla.chunk_gated_delta_product,
            {"g": g, "beta": beta, "num_householder": 1} | L2,
        ),
        "gdn2": (fla.fused_recurrent_gdn2, gdn2 | L2),
        "gdn2, normalised before": (fla.chunk_gdn2, gdn2 | {"k": 0.999 * normalize(k, dim=3)}),
        "comba": (fla.chunk_comba, {"p": None, "g": g, "beta": full(1.9921875)} | L2),
        "precond_gdn": (
            fla.chunk_precond_gated_delta_rule,
            {"g": g, "beta": beta} | preconditioner,
        ),
        "precond_kda": (fla.chunk_precond_kda, {"g": channels, "beta": beta} | preconditioner),
        "rwkv7": (
            lambda q, k, v, **x: fla.fused_mul_recurrent_rwkv7(q, k=k, v=v, kk=k, **x),
            {"w": channels, "a": full(1.96875, K), "k": normalize(k, dim=3)},
        ),
    }


def check(function, arguments, device, dtype, how):
    def cast(*to):
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype).to(*to), arguments)

    with torch.autocast(device, dtype, enabled=how == "autocast"):
        out = function(**cast(device, dtype if how == "cast" else torch.float32))[0]
    assert out.dtype == dtype
    expected = function(**cast("cpu", torch.float64))[0]
    assert_within(out[:, -256:], expected[:, -256:], BOUNDS[dtype])


@pytest.mark.beyond_emulation
@pytest.mark.parametrize("name", calls(full(1.0, K)))
@pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_a_repeated_key_keeps_the_bound(device, name, dtype, how):
    q, v = torch.randn(2, 1, T, H, K)
    k = torch.randn(1, 1, H, K).expand_as(q)
    function, arguments = calls(k)[name]
    check(function, {"q": q, "k": k, "v": v} | arguments, device, dtype, how)


@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_lightnets_keys_outlast_float16s_range(device, how):
    q, k, v = torch.randn(3, 1, 300, H, K)
    after_many_tokens = None, torch.full((1, 1, H, K), 16.0)
    arguments = {"q": 1000 * q, "k": k, "v": v, "initial_state": after_many_tokens}
    check(fla.chunk_lightnet, arguments, device, F16, how)
