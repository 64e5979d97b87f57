"""Offsets and slots that Python computes with: none is read, and wrong ones give NaN on a GPU."""

import math
from itertools import pairwise

import pytest
import torch
from contract import assert_within
from torch import randn

from linattn._core import indices
from linattn.compat import _in_place, causal_conv1d, fla, mamba_ssm


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(indices, "_can_raise", lambda _: False)
    monkeypatch.setattr(_in_place, "has_values", lambda _: False)


@pytest.mark.parametrize("offsets", [[0, 5, 3, 8], [0, 9], [-1, 4]], ids=str)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_wrong_offsets_give_nan_states(device, offsets):
    states = causal_conv1d.causal_conv1d_varlen_states
    x = randn(8, 3, device=device)
    assert states(x, torch.tensor(offsets, device=device), 2).isnan().all()
    assert torch.equal(states(x, torch.tensor([0, 8], device=device), 2)[0], x[-2:].T)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_offsets_that_differ_from_seq_idx_give_nan_states(device):
    x, B = randn(1, 6, 2, 4, device=device), randn(1, 6, 1, 4, device=device)
    dt, seq_idx = x[..., 0].abs(), torch.tensor([[0, 0, 1, 1, 2, 2]], device=device)
    for offsets in ([0, 3, 6], [0, 6], [0, 6, 2]):
        cu_seqlens = torch.tensor(offsets, device=device)
        options = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens, "return_varlen_states": True}
        _, states = mamba_ssm.mamba_chunk_scan_combined(x, dt, -dt[0, 0], B, B, 8, **options)
        assert states.isnan().all()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_wrong_slots_give_nan_in_their_rows_alone(device):
    """No step takes rows of six inputs, so Python copies them."""
    x, weight = randn(5, 3, 2, device=device), randn(3, 4, device=device)
    pool, slots = randn(4, 3, 6, device=device), torch.tensor([2, 4, 0, -1, 2], device=device)
    expected = pool.clone()
    alone = causal_conv1d.causal_conv1d_update(x[2:3], expected[:1], weight)
    expected[2] = math.nan
    out = causal_conv1d.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
    assert out[[0, 1, 4]].isnan().all()
    assert torch.equal(out[2:3], alone)
    assert not out[3].any()
    torch.testing.assert_close(pool, expected, rtol=0, atol=0, equal_nan=True)


def test_packed_calls_read_no_offsets():
    """Reading a meta tensor raises, where reading a GPU's would wait."""
    x, offsets = randn(1, 9, 2, 4, device="meta"), torch.tensor([0, 4, 9], device="meta")
    assert fla.chunk_lightnet(x, x, x, cu_seqlens=offsets)[1][1].shape == (2, 1, 2, 4)


def test_packed_lightnet_keeps_sequences_of_very_different_sizes_apart(device):
    offsets = [0, 5, 5, 6, 12, 20, 24]
    q, k, v = randn(3, 1, 26, 2, 4, dtype=torch.float64, device=device)
    k[:, :5] += 1e4
    k[:, 6:12] -= 1e4
    k[:, 12] = math.nan
    k[:, 22] += 900
    cu_seqlens = torch.tensor(offsets, device=device)
    out, (_, z) = fla.chunk_lightnet(q, k, v, cu_seqlens=cu_seqlens)
    for n, tokens in enumerate(slice(*ends) for ends in pairwise(offsets)):
        alone, (_, last) = fla.chunk_lightnet(q[:, tokens], k[:, tokens], v[:, tokens])
        torch.testing.assert_close(z[n], last[0], equal_nan=True)
        if n != 4:
            assert_within(out[:, tokens], alone, 1e-10)
    assert not out[:, 24:].any()
