"""What RWKV-7's kernels have beyond the shared tests."""

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    assert_equal,
    assert_within,
    random_mask,
    short,
    single_and_half,
    thread_counts,
)
from descriptions import RWKV7
from descriptions.arguments import as_leaves, on_state, on_tensors, without
from layouts import LAYOUTS
from torch.nn.functional import normalize

import linattn


@single_and_half
@pytest.mark.parametrize("layout", ["token-major", "reversed"])
def test_one_decay_may_be_expanded_over_a_head(device, dtype, layout):
    inputs = RWKV7.draw(device, (2, 40), dtype)
    w = inputs["w"][..., :1].expand(-1, -1, -1, 16)
    dense = RWKV7.evaluate(inputs | {"w": w.contiguous()})
    assert_equal(RWKV7.evaluate(on_tensors(LAYOUTS[layout], inputs) | {"w": w}), dense)


@single_and_half
@pytest.mark.parametrize("gate", [0, -1e-4, -5, -20, -100])
def test_strong_and_weak_decay(device, dtype, gate):
    inputs = RWKV7.draw(device, (1, 150), dtype, heads=1)
    inputs["w"].fill_(gate)
    grad = RWKV7.check(inputs, floor=1e-30)["dw"]
    assert (grad.abs().max() < 1e-30) == (gate == -100)


@single_and_half
@pytest.mark.parametrize("gate", [-torch.inf, -1e30, -1e4])
def test_a_gate_that_leaves_only_the_rank_one_part(device, dtype, gate):
    inputs = RWKV7.draw(device, (1, 50), dtype, strength=0.1)
    inputs["w"][:, [4, 16, 32, 33]] = gate
    assert not RWKV7.check(inputs)["dw"][:, [4, 16, 32, 33]].any()


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=short)
def test_a_key_that_repeats_without_decay(device, dtype):
    """The two writes of each token all but cancel."""
    inputs = RWKV7.draw(device, (1, 600), dtype, heads=1, strength=1e-4)
    key = normalize(torch.randn(16), dim=0).to(inputs["k"]).expand(1, 600, 1, 16)
    RWKV7.check(inputs | {"k": key, "a": -key, "b": key, "v": inputs["v"] + 1})


@pytest.mark.beyond_emulation
@thread_counts(1, 2, 5)
@pytest.mark.parametrize("value_dim", [1, 32])
def test_one_long_head(device, threads, count, value_dim):
    threads(count)
    inputs = RWKV7.draw(device, (1, 3000), heads=1, key_dim=32, value_dim=value_dim, strength=0.002)
    inputs["b"] *= 0.1  # so that the first segment still matters in the last
    RWKV7.check(inputs | {"key_padding_mask": random_mask((1, 3000), 0.1, device)})


@single_and_half
@pytest.mark.parametrize("values_first", [False, True])
def test_steps_on_a_state_of_several_tiles(device, dtype, values_first):
    inputs = RWKV7.draw(device, (2, 4), dtype, key_dim=140, value_dim=70, scale=0.5)
    RWKV7.check_steps(on_state(LAYOUTS["channel-major"], inputs) if values_first else inputs)


@single_and_half
def test_a_decay_that_needs_no_gradient(device, dtype):
    inputs = RWKV7.draw(device, (1, 140), dtype, heads=1)
    expected, leaves = RWKV7.evaluate(inputs), without(as_leaves(inputs), "w")
    out, state = RWKV7.call(inputs | leaves)
    grads = torch.autograd.grad(out.sum() + state.sum(), [*leaves.values()])
    names = ["out", "state", *["d" + name for name in leaves]]
    for name, x in zip(names, (out, state, *grads), strict=True):
        assert_within(x, expected[name], BOUNDS[F32], name)


def test_it_covers_kda(device):
    r, k, v, w, a, *_ = RWKV7.draw(device, (2, 40), F64).values()
    k, beta = -a, torch.rand(2, 40, 2, 1).to(w)
    out, _ = linattn.models.rwkv7(r, k, beta * v, w, -beta * w.exp() * k, k, scale=None)
    assert_within(out, linattn.models.kda(r, k, v, w, beta[..., 0])[0], BOUNDS[F64])


@single_and_half
def test_a_given_state_need_not_be_returned(device, dtype):
    inputs = RWKV7.draw(device, (1, 70), dtype, heads=1)
    out, state = linattn.models.rwkv7(**without(inputs, "state"), initial_state=inputs["state"])
    assert state is None
    assert torch.equal(out, RWKV7.call(inputs)[0])
