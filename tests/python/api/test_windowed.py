"""The window's states, tensor arguments and layer."""

import io
import math

import pytest
import torch
from contract import BF16, F64, assert_within, tokens
from window_definition import assert_same, masked_inputs

import linattn
from linattn import WindowState, windowed_attention, windowed_attention_with_state
from linattn.feature_maps import Learned
from linattn.nn import WindowedAttention


@pytest.mark.parametrize("window", [0, 1, 20, 300])
@pytest.mark.parametrize("feature_map", ["elu", Learned(1, 8, 7).double()], ids=["elu", "learned"])
def test_any_split_gives_the_same(window, feature_map):
    inputs, mask = masked_inputs(120, "cpu", heads=(2, 1))
    options = {"window": window, "feature_map": feature_map, "linear_log_weight": -2.0}

    def in_pieces(*qkv):
        state, outs, shapes = None, [], set()
        for *piece, piece_mask in zip(
            *(x.split([0, 1, 1, 30, 0, 1, 87], -2) for x in (*qkv, mask[..., None])), strict=True
        ):
            out, state = windowed_attention_with_state(
                *piece, state, key_padding_mask=piece_mask[..., 0], **options
            )
            outs.append(out)
            shapes.add(tuple(x.shape for x in state))
        assert len(shapes) == 1
        assert state.length.tolist() == (~mask).sum(1).clamp(max=window).tolist()
        return torch.cat(outs, 2)

    assert_same(
        in_pieces, lambda *qkv: windowed_attention(*qkv, key_padding_mask=mask, **options), inputs
    )


def test_a_scale_for_each_head_ignores_the_packed_tail():
    inputs = tokens((1, 2, 12, 8), "cpu", F64, heads=(1, 2))
    inputs[0][:, :, 10:] = math.nan
    options = {"window": 3, "cu_seqlens": torch.tensor([0, 10])}
    assert_same(
        lambda scale: windowed_attention(*inputs, softmax_scale=scale, **options),
        lambda scale: linattn.reference.windowed_attention(*inputs, softmax_scale=scale, **options),
        [torch.tensor([0.3, 0.1], dtype=F64).view(2, 1, 1)],
    )


def test_the_output_is_contiguous():
    x = torch.randn(2, 20, 2, 8).transpose(1, 2)
    assert windowed_attention(x, x, x, window=4).is_contiguous()


def test_a_state_does_not_depend_on_the_weight():
    inputs, weight, state = tokens((1, 2, 9, 4), "cpu"), torch.zeros(2, requires_grad=True), None
    for _ in range(2):
        out, state = windowed_attention_with_state(
            *inputs, state, window=3, linear_log_weight=weight
        )
        out.sum().backward()
    assert weight.grad.all()
    assert not any(x.requires_grad for x in state)


def test_a_state_may_come_in_smaller_dtypes():
    inputs = tokens((1, 2, 9, 4), "cpu", BF16)
    _, state = windowed_attention_with_state(*inputs, window=3)
    small = WindowState(*state[:2], state.key.to(BF16), state.value.to(BF16), state.length.int())
    outs = [windowed_attention_with_state(*inputs, x, window=3)[0] for x in (state, small)]
    assert torch.equal(*outs)


@pytest.mark.parametrize("phi", [torch.nn.Identity(), torch.nn.ReLU(inplace=True)], ids=str)
def test_a_map_never_gets_the_states_own_memory(phi):
    inputs = [x.abs() for x in tokens((1, 1, 1, 4), "cpu")]
    state = WindowState.zeros(1, 1, 4, 4, window=1)
    state.key.fill_(-1), state.length.fill_(1)
    expected, _ = windowed_attention_with_state(*inputs, state, window=1, feature_map=phi)
    assert state.key.eq(-1).all()
    out = linattn.windowed_decode_step(*inputs, state, window=1, feature_map=phi)
    assert_within(out, expected, 1e-6)


def test_the_state_is_like_a_state():
    inputs = tokens((3, 2, 9, 4), "cpu")
    out, state = windowed_attention_with_state(*inputs, window=5)
    from_zeros = windowed_attention_with_state(
        *inputs, WindowState.zeros(3, 2, 4, 4, window=5), window=5
    )
    assert torch.equal(from_zeros[0], out)
    assert torch.equal(state.select([2, 2]).key, inputs[1][[2, 2], :, 4:])
    file = io.BytesIO()
    torch.save(state.clone().detach().to("cpu"), file)
    assert b"linattn\nWindowState" in file.getvalue()
    assert all(map(torch.equal, torch.load(io.BytesIO(file.getvalue())), state))


def test_the_layer_starts_in_favour_of_the_window_and_learns_the_weight():
    layer, x = WindowedAttention(128, 2, window=64), torch.randn(1, 1024, 128)
    query, key, _ = layer._project(x)
    is_near = (torch.arange(1024) >= 960).float().expand(1, 2, -1)[..., None]
    share = windowed_attention(
        query, key, is_near, window=64, linear_log_weight=layer.linear_log_weight
    )
    assert 0.7 < share[0, :, -1].min() <= share[0, :, -1].max() < 0.95
    layer(x).square().sum().backward()
    assert layer.linear_log_weight.grad.all()
