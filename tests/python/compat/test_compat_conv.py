"""linattn.compat.causal_conv1d against the plain functions of transformers."""

import math
from functools import partial

import pytest
import torch
from compat_contract import assert_same
from contract import BF16, F16, F32, assert_within
from tiny_models import our_calls
from torch.nn.functional import pad
from transformers.models.mamba import modeling_mamba as plain

from linattn.compat.causal_conv1d import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)

C = 6


def weights(width=4, dtype=F32):
    return {"weight": torch.randn(C, width).to(dtype), "bias": torch.randn(C).to(dtype)}


def continued(x, initial_states, weight, bias, activation=None):
    """The output and the last inputs, as many as `initial_states` has."""
    inputs, kept = torch.cat([initial_states.to(x), x], 2), initial_states.size(2)
    y = plain.causal_conv1d_fn(inputs, weight, bias, activation)
    return y[..., kept:], inputs[..., x.size(2) :]


@pytest.mark.parametrize("activation", [None, "silu", "swish"])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F32, F32), (BF16, F32), (BF16, BF16)])
def test_whole_sequences(activation, dtype, weight_dtype):
    given = {"x": torch.randn(2, C, 9).to(dtype), "activation": activation} | weights(
        4, weight_dtype
    )
    assert_same(causal_conv1d_fn, lambda x, **rest: plain.causal_conv1d_fn(x, **rest), given, dtype)


def test_dtypes_are_xs_beside_narrower_weights_and_under_autocast():
    x, narrow = torch.randn(2, C, 9), weights(4, BF16)
    with torch.autocast("cpu"):
        y, final = causal_conv1d_fn(x, **narrow, return_final_states=True)
    assert y.dtype == final.dtype == F32
    assert_within(y, plain.causal_conv1d_fn(x, *(p.float() for p in narrow.values())), 1e-6)


@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.parametrize("in_place", [False, True])
def test_initial_and_final_states(length, in_place):
    def ours(initial_states, **rest):
        state = initial_states.clone()
        y, final = causal_conv1d_fn(
            **rest,
            initial_states=state,
            return_final_states=True,
            final_states_out=state if in_place else None,
        )
        assert (final is state) == in_place
        return y, final

    given = {"x": torch.randn(2, C, length), "initial_states": torch.randn(2, C, 3)}
    assert_same(ours, continued, given | weights())


@pytest.mark.parametrize("has_state", [False, True])
def test_seq_idx(has_state):
    seq_idx = torch.tensor([[0, 0, 1, 1, 1, 1, 2], [2, 2, 2, 2, 3, -1, -1]], dtype=torch.int32)

    def reference(x, initial_states, **rest):
        rows = []
        for row, lengths in enumerate([[2, 4, 1], [4, 1, 2]]):
            state, parts = initial_states[row, None] if has_state else torch.zeros(1, C, 3), []
            for part in x[row, None].split(lengths, 2):
                parts.append(continued(part, state, **rest)[0])
                state = torch.zeros(1, C, 3)
            rows.append(torch.cat(parts, 2))
        return torch.cat(rows) * (seq_idx >= 0)[:, None]

    given = {"x": torch.randn(2, 7, C).mT, "activation": "silu"} | weights()
    given["initial_states"] = torch.randn(2, C, 3) if has_state else None
    assert_same(partial(causal_conv1d_fn, seq_idx=seq_idx), reference, given)


@pytest.mark.parametrize("slots", [None, [3, 0, 1], [-1, 2, -1], [-1, -1, -1]], ids=str)
@pytest.mark.parametrize("length", [None, 1, 3, 8])
@pytest.mark.parametrize(("width", "kept"), [(4, 3), (4, 4), (4, 6), (1, 1), (1, 0), (2, 2)])
@pytest.mark.parametrize("dtype", [F32, F16])
def test_updates(dtype, width, kept, length, slots):
    x, given = torch.randn(3, C, length or 1), weights(width) | {"activation": "silu"}
    pool = torch.randn(4 if slots else 3, C, kept).to(dtype)
    expected, final = torch.zeros_like(x), pool.clone()
    for i, row in enumerate(slots or range(3)):
        if row >= 0:
            expected[i], final[row] = (
                y[0] for y in continued(x[i, None], pool[row, None], **given)
            )
    if length is None:
        x, expected = x[..., 0], expected[..., 0]
    y = causal_conv1d_update(x, pool, **given, conv_state_indices=slots and torch.tensor(slots))
    assert_within(y, expected, 1e-6)
    assert torch.equal(pool, final)


@pytest.mark.parametrize("kept", [3, 4])
def test_several_tokens_on_a_half_pool_take_the_step_kernel(kept):
    x, pool = torch.randn(2, C, 5), torch.zeros(3, C, kept, dtype=F16)
    given = weights() | {"conv_state_indices": torch.tensor([2, 0])}
    assert our_calls(lambda: causal_conv1d_update(x, pool, **given)) == {"causal_conv1d_step"}


def test_what_the_unread_input_holds_does_not_matter():
    x, state, given = torch.randn(2, C, 1), torch.randn(2, C, 4), weights()
    state[..., 0] = math.nan
    expected = continued(x, state[..., 1:], **given)[0]
    assert_within(causal_conv1d_update(x, state, **given), expected, 1e-6)


@pytest.mark.parametrize("length", [1, 3])
def test_a_ring(length):
    given, positions = weights(), torch.tensor([0, 7], dtype=torch.int32)
    ring, x = torch.zeros(3, C, 5), torch.randn(2, C, 4 * length)
    steps = [
        causal_conv1d_update(
            part,
            ring,
            **given,
            cache_seqlens=positions + i * length,
            conv_state_indices=torch.tensor([2, 0]),
        )
        for i, part in enumerate(x.split(length, 2))
    ]
    assert_within(torch.cat(steps, 2), plain.causal_conv1d_fn(x, **given), 1e-6)
    assert torch.equal(ring[0, :, (7 + x.size(2) - 1) % 5], x[1, :, -1])


@pytest.mark.parametrize("slots", [None, [2, -1, 0], [-1, -1, -1]], ids=str)
def test_an_update_is_differentiable(slots):
    def ours(x, state, **rest):
        state, indices = state.clone(), slots and torch.tensor(slots)
        return causal_conv1d_update(x, state, **rest, conv_state_indices=indices), state

    def reference(x, state, **rest):
        rows = torch.tensor(slots or [0, 1, 2])
        y, final = continued(x, state[rows], **rest)
        used = rows >= 0
        return y * used[:, None, None], state.index_copy(0, rows[used], final[used])

    given = {"x": torch.randn(3, C, 1), "state": torch.randn(3, C, 4)} | weights()
    assert_same(ours, reference, given)


@pytest.mark.parametrize("kept", [3, 4])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "gelu"}, NotImplementedError, "activation must be .* got 'gelu'"),
        ({"conv_state_indices": torch.tensor([1, 1])}, ValueError, "indices must be distinct"),
        ({"conv_state_indices": torch.tensor([0, 2])}, ValueError, "rows of a state with 2"),
        ({"conv_state_indices": torch.tensor([0.0, 1.0])}, TypeError, "must be int32 or int64"),
        ({"cache_seqlens": torch.tensor([1])}, ValueError, "cache_seqlens must be"),
        ({"weight": torch.ones(C, 6)}, ValueError, "must hold at least 5 inputs"),
        ({"x": torch.ones(1, C)}, ValueError, "the state must be"),
        ({"x": torch.ones(2, C + 1)}, ValueError, "linattn: "),
    ],
)
def test_a_refused_update_changes_nothing(change, error, message, kept):
    state = torch.randn(2, C, kept)
    before = state.clone()
    with pytest.raises(error, match=message):
        causal_conv1d_update(**{"x": torch.ones(2, C)} | weights() | change, conv_state=state)
    assert torch.equal(state, before)


def test_what_whole_sequences_refuse():
    x, seq_idx = torch.randn(2, C, 5), torch.zeros(2, 5, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="return_final_states is not supported with"):
        causal_conv1d_fn(x, **weights(), seq_idx=seq_idx, return_final_states=True)
    with pytest.raises(ValueError, match=r"seq_idx must be a tensor of shape \[2, 5\]"):
        causal_conv1d_fn(x, **weights(), seq_idx=seq_idx[:1])
    with pytest.raises(ValueError, match=r"initial_states must be a tensor of shape \[2, 6, 3\]"):
        causal_conv1d_fn(x, **weights(), initial_states=torch.zeros(2, C, 4))


@pytest.mark.parametrize("shape", [(0, C, 5), (2, C, 0)])
def test_no_tokens(shape):
    x, state = torch.ones(shape), torch.randn(shape[0], C, 4)
    before = state.clone()
    seq_idx = torch.zeros(shape[0], shape[2], dtype=torch.int32)
    assert causal_conv1d_fn(x, **weights(), seq_idx=seq_idx).shape == shape
    assert causal_conv1d_update(x, state, **weights()).shape == shape
    assert torch.equal(state, before)


def test_varlen_states():
    x, lengths = torch.randn(9, C), [2, 0, 6]
    expected = [pad(part.T, (4 - len(part), 0)) for part in x[:8].split(lengths)]
    states = causal_conv1d_varlen_states(x, torch.tensor([0, 2, 2, 8]), 4)
    assert torch.equal(states, torch.stack(expected))
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        causal_conv1d_varlen_states(x, torch.tensor([0, 10]), 4)
