import itertools

import pytest
import torch
from contract import BF16, F16, F64, assert_within, decode, script, short, tokens
from torch.nn.functional import scaled_dot_product_attention

import linattn
from linattn.feature_maps import Learned, RandomFeatures, Taylor

MAPS = {
    "random": lambda: RandomFeatures(16, 40),
    "taylor": lambda: Taylor(16, 5),
    "learned": lambda: Learned(2, 16, 24),
}
every_map = pytest.mark.parametrize("name", MAPS)


@every_map
def test_prefill_agrees_with_decode_on_shared_heads(device, name):
    phi, inputs = MAPS[name]().to(device), tokens((2, 2, 30, 16), device, heads=(4, 2))
    out = linattn.linear_attention(*inputs, is_causal=True, feature_map=phi)
    state = linattn.State.zeros(2, 2, phi.num_features, 16, device=device)
    with torch.no_grad():
        assert_within(decode(inputs, state, feature_map=phi), out, 1e-5)


@every_map
def test_it_is_saved_and_scripted_with_its_layer(name):
    first, second = (
        linattn.nn.LinearAttention(32, 2, is_causal=True, feature_map=MAPS[name]())
        for _ in range(2)
    )
    x = torch.randn(1, 9, 32)
    assert not torch.equal(
        first.feature_map(x.view(1, 2, 9, 16)), second.feature_map(x.view(1, 2, 9, 16))
    )
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(x), first(x))
    assert_within(script(second)(x), first(x), 1e-6)


@every_map
@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
@pytest.mark.parametrize("size", [1, 4, 30, 1000])
def test_half_precision(device, name, dtype, size):
    phi = MAPS[name]().to(device, dtype)
    query, key, value = tokens((1, 2, 1000, 16), device, dtype)
    leaves = [x.requires_grad_() for x in (query * size, key * size, value)]
    out = linattn.linear_attention(*leaves, is_causal=True, feature_map=phi)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))
    if size == 1:
        exact = linattn.linear_attention(
            *(x.double() for x in leaves), is_causal=True, feature_map=phi
        )
        assert_within(out, exact, 1e-2)


def test_random_features_approach_softmax():
    inputs = [
        x * size for x, size in zip(tokens((4, 1, 64, 16), "cpu"), (0.6, 0.6, 1), strict=True)
    ]
    exact = scaled_dot_product_attention(*inputs)

    def error(features):
        outs = [
            linattn.linear_attention(*inputs, feature_map=RandomFeatures(16, features))
            for _ in range(8)
        ]
        return (torch.stack(outs) - exact).norm() / exact.norm() / 8**0.5

    errors = [error(features) for features in (16, 64, 256, 1024)]
    assert all(more < 0.8 * fewer for fewer, more in itertools.pairwise(errors))
    assert errors[-1] < errors[0] / 3


def test_random_features_are_orthogonal_unbiased_and_change_only_when_redrawn():
    phi, x = RandomFeatures(8, 1000), torch.randn(1, 1, 6, 8) * 0.5
    gram = phi.projection[8:16] @ phi.projection[8:16].T
    assert_within(gram, gram.diag().diag(), 1e-6)
    assert torch.equal(phi(x), phi.eval()(x))
    estimates = []
    for _ in range(100):
        phi.redraw()
        estimates.append(phi(x) @ phi(x).mT)
    assert not torch.equal(*estimates[:2])
    assert_within(torch.stack(estimates).mean(0), (x @ x.mT / 8**0.5).exp(), 0.03)


@pytest.mark.parametrize(
    ("head_dim", "feature_dim"), [(1, None), (2, None), (8, None), (43, None), (64, 16)]
)
def test_taylor_is_exp_to_second_order(head_dim, feature_dim):
    phi = Taylor(head_dim, feature_dim).double()
    query, key, _ = tokens((1, 2, 7, head_dim), "cpu", F64)
    q, k = (x @ phi.projection.T if feature_dim else x for x in (query, key))
    s = q @ k.mT / q.size(3) ** 0.5
    assert phi(query).size(3) == phi.num_features
    assert_within(phi(query) @ phi(key).mT, 1 + s + s * s / 2, 1e-12)


def test_learned_fits_a_softmax_teacher():
    phi = Learned(1, 8, 32)
    optimizer = torch.optim.Adam(phi.parameters(), 0.03)
    held_out = tokens((16, 1, 24, 8), "cpu")

    def error(inputs, feature_map):
        return (
            linattn.linear_attention(*inputs, feature_map=feature_map)
            - scaled_dot_product_attention(*inputs)
        ).norm()

    before = error(held_out, phi)
    for _ in range(200):
        optimizer.zero_grad()
        error(tokens((16, 1, 24, 8), "cpu"), phi).backward()
        optimizer.step()
    assert error(held_out, phi) < 0.8 * min(before, error(held_out, "elu"))


def test_learned_gives_a_query_head_the_map_of_its_key():
    phi, x = Learned(2, 8, 5), torch.randn(1, 2, 3, 8)
    assert_within(phi(x.repeat_interleave(3, 1)), phi(x).repeat_interleave(3, 1), 1e-6)
    assert phi(x[:, :1]).shape == (1, 1, 3, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Taylor(44, None), "head_dim must be at most 43, got 44"),
        (lambda: Taylor(64, 0), "feature_dim must be from 1 to 1024, got 0"),
        (lambda: RandomFeatures(8, 1025), "num_features must be from 1 to 1024, got 1025"),
        (lambda: RandomFeatures(8, 4)(torch.zeros(1, 1, 1, 7)), "must be head_dim, 8, got 7"),
        (
            lambda: Learned(2, 8, 4)(torch.zeros(1, 3, 1, 8)),
            "must divide 2 or be a multiple, got 3",
        ),
    ],
)
def test_bad_sizes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
