"""A step turns the window's rows as a ring, and every call reads a state wherever that stands."""

import pytest
import torch
from contract import BF16, F32, assert_within, short, single_and_half, tokens
from descriptions import WINDOW
from descriptions.arguments import attention_call
from descriptions.window import check_decode, squares, used_state

from linattn import WindowState, reference, windowed_attention_with_state, windowed_decode_step

SIZES = {"window": 5, "sinks": 2}


def turned_state(inputs, **options):
    """Of four sequences: two turned full rings, a turned one that is not full, and one sink."""
    state = used_state(inputs, [20, 7, 0, 0], **options)
    for t in range(4):
        mask = (torch.tensor([4, 1, 4, 1]) <= t)[:, None].to(state.key.device)
        token = [torch.randn_like(x[:, :, :1]) for x in inputs]
        windowed_decode_step(*token, state, key_padding_mask=mask, **options)
    return state


def bare_step(token, state, ring, **arguments):
    return torch.ops.linattn.windowed_decode_step(*token, *state, **SIZES, ring=ring, **arguments)


def test_a_step_writes_one_row_and_the_length_counts_the_turns(device):
    state = WindowState.zeros(1, 1, 1, 1, window=3, sinks=1, device=device)
    found = []
    for number in range(1, 6):
        token = [torch.full((1, 1, 1, 1), float(number), device=device)] * 3
        windowed_decode_step(*token, state, window=3, sinks=1)
        found.append((state.key.flatten().tolist(), *divmod(state.length.item(), 5)))
        assert torch.equal(state.key, state.value)
    assert found == [
        ([1, 0, 0, 0], 0, 1),
        ([1, 2, 0, 0], -1, 2),
        ([1, 2, 3, 0], -2, 3),
        ([1, 2, 3, 4], 0, 4),
        ([1, 5, 3, 4], -1, 4),
    ]
    ordered = state.in_order()
    assert (ordered.key.flatten().tolist(), ordered.length.item()) == ([1, 3, 4, 5], 4)


@single_and_half
@pytest.mark.parametrize("feature_map", ["elu", squares])
def test_a_whole_call_and_its_gradients_from_a_turned_state(device, dtype, feature_map):
    inputs, options = tokens((4, 2, 9, 8), device, dtype), SIZES | {"feature_map": feature_map}
    state = turned_state(inputs, **options)
    assert (state.length // 8).tolist() == [-4, -1, -2, 0]
    WINDOW.check(attention_call(inputs, state, **options))
    for length in (0, 1, 9):
        part = [x[:, :, :length] for x in inputs]
        (out, after), (same_out, same_after) = (
            windowed_attention_with_state(*part, x, **options) for x in (state, state.in_order())
        )
        assert all(map(torch.equal, (out, *after), (same_out, *same_after)))


@pytest.mark.parametrize("feature_map", ["elu", squares, None])
def test_each_row_of_a_pool_has_its_own_ring(device, feature_map):
    inputs, options = tokens((4, 2, 7, 8), device), SIZES | {"feature_map": feature_map}
    state = turned_state(inputs, **options)
    expected, after = reference.windowed_attention_with_state(*inputs, state, **options)
    slots = torch.tensor([3, 0, 4, 1], device=device)
    pool = state.select([0] * 5).assign_(slots, state)
    out = WINDOW.decode(attention_call(inputs, pool, slots=slots, **options))
    assert_within(out, expected, 1e-5)
    assert all(map(torch.equal, pool.select(slots)[2:], after[2:]))


def test_a_step_without_the_ring_keeps_order_and_goes_on_with_a_turned_one(device):
    token = tokens((4, 2, 1, 8), device)
    turned = turned_state(token, **SIZES)
    ordered, ring = turned.in_order(), turned.clone()
    expected = bare_step(token, ring, True)
    assert torch.equal(bare_step(token, ordered, False), expected)
    assert all(map(torch.equal, ordered, ring.in_order()))
    assert torch.equal(bare_step(token, turned, False), expected)
    assert all(map(torch.equal, turned.in_order(), ordered))


@pytest.mark.parametrize("feature_map", ["elu", squares])
@pytest.mark.parametrize("length", [2, 8])
def test_several_tokens_turn_a_ring_as_single_ones_do(device, feature_map, length):
    inputs, options = tokens((4, 1, length, 8), device), SIZES | {"feature_map": feature_map}
    state = turned_state(inputs, **options)
    pool, expected = state.select([3, 2, 1, 0, 0, 0, 0, 0]), []
    for t in range(length):
        if t == 1:
            snapshot = state.clone()
        expected.append(windowed_decode_step(*[x[:, :, t, None] for x in inputs], state, **options))
    options |= {"slots": [3, 4, 1, 5], "read_slots": [3, 2, 1, 0]}
    options |= {"snapshot_at": [1] * 4, "snapshot_slots": [6, 2, 7, 0]}
    assert_within(windowed_decode_step(*inputs, pool, **options), torch.cat(expected, 2), 1e-5)
    for rows, same in ((options["slots"], state), (options["snapshot_slots"], snapshot)):
        assert all(map(torch.equal, pool.select(rows)[2:], same[2:]))


@pytest.mark.parametrize("length", [3, 9])
def test_several_tokens_without_the_ring_keep_order(device, length):
    inputs = tokens((4, 1, length, 8), device)
    state = used_state(inputs, [20, 5, 1, 0], **SIZES)
    expected, after = windowed_attention_with_state(*inputs, state, **SIZES)
    assert_within(bare_step(inputs, state, False), expected, 1e-5)
    assert all(map(torch.equal, state[2:], after[2:]))


def test_features_from_a_fixed_row_of_a_turned_ring_are_refused_or_nan(device, pytestconfig):
    token = tokens((4, 2, 1, 8), device)
    state = turned_state(token, **SIZES)
    slots = torch.tensor([3, -1, -1, -1], device=device)
    features = {"key_features": state.key[:, :, 2:3].clone()}
    assert bare_step(token, state, False, slots=slots, **features).isfinite().all()
    slots[1] = 0
    if device != "cpu" or pytestconfig.getoption("emulator"):
        out = bare_step(token, state, False, slots=slots, **features)
        assert out.isnan().flatten(1).all(1).tolist() == [False, True, False, False]
    else:
        with pytest.raises(ValueError, match="needs a state that is in order"):
            bare_step(token, state, False, slots=slots, **features)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize(
    ("query_heads", "key_heads", "size"),
    [(2, 2, 64), (4, 1, 88), (6, 2, 7), (8, 2, 80), (14, 1, 16)],
)
def test_steps_of_shared_heads_on_several_blocks_of_keys(
    device, dtype, query_heads, key_heads, size
):
    """The CPU takes up to four query heads, and 64 keys, at a time."""
    inputs = tokens((2, 2, 3, size), device, dtype, heads=(query_heads, key_heads))
    options = {"window": 130, "sinks": 3, "linear_log_weight": -5.0}
    check_decode(inputs, used_state(inputs, [140, 62], **options), **options)


def test_a_length_beyond_the_rows_is_a_full_state_in_order(device):
    """As in a state that was built from a softmax layer's cache and its number of tokens."""
    token = tokens((2, 2, 1, 8), device)
    state = used_state(token, [9, 30], **SIZES)
    counted = state.clone()._replace(length=torch.tensor([9, 30], device=device))
    for feature_map in ("elu", torch.square):
        options = SIZES | {"feature_map": feature_map}
        states = (state.clone(), counted.clone())
        assert torch.equal(*(windowed_decode_step(*token, x, **options) for x in states))
        assert all(map(torch.equal, *states))


def test_in_order_needs_the_sinks():
    state = WindowState.zeros(1, 1, 2, 2, **SIZES)
    bare = state._replace(length=state.length.clone())
    assert all(map(torch.equal, bare.in_order(2), state))
    for call, message in (
        (bare.in_order, "does not remember its sinks"),
        (lambda: bare.in_order(8), "sinks must be from 0 to 7"),
        (lambda: state.in_order(1), "made with sinks=2"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
