"""torch.vmap and torch.func, against the same transforms of the reference or a plain loop."""

import pytest
import torch
from contract import BF16, F64, GATES, assert_within, gates, random_state, tokens
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap

import linattn


def assert_all_close(actual, expected):
    leaves = torch.utils._pytree.tree_leaves
    for x, y in zip(leaves(actual), leaves(expected), strict=True):
        assert_within(x, y, 1e-10)


def looped(call, *stacks):
    results = [call(*slices) for slices in zip(*stacks, strict=True)]
    return torch.utils._pytree.tree_map(lambda *xs: torch.stack(xs), *results)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("packed", [False, True])
def test_vmap_of_grad(device, normalize, packed):
    query, key, value = tokens((1 if packed else 2, 2, 9, 4), device, F64, heads=(4, 1))
    state = random_state(key, value, rows=2, normalize=normalize)
    options = {
        "normalize": normalize,
        "cu_seqlens": torch.tensor([0, 4, 9], device=device) if packed else None,
    }

    def per_sample(library):
        def loss(key, state, mask):
            out, final = library.linear_attention_with_state(
                query, key, value, state, key_padding_mask=mask, **options
            )
            other = library.linear_attention(out, key, value, **options)
            return other.square().sum() + final.kv.sin().sum() + final.z.sin().sum(), (out, final)

        return lambda key, mask: grad(loss, (0, 1), has_aux=True)(key, state, mask)

    keys = torch.randn(3, *key.shape, dtype=F64, device=device)
    masks = torch.rand(3, key.size(0), 9, device=device) < 0.3
    actual = vmap(per_sample(linattn), in_dims=(2, 0))(keys.movedim(0, 2), masks)
    assert_all_close(actual, looped(per_sample(linattn.reference), keys, masks))


@pytest.mark.parametrize("rule", ["constant", "token", "delta+channel"])
@pytest.mark.parametrize("mapped", [False, True])
def test_vmap_of_the_gates_gradients(device, rule, mapped):
    query, key, value = tokens((2, 2, 9, 4), device, F64)
    options = gates(rule, (query, key, value))
    drawn = {name: options.pop(name) for name in GATES if name in options}
    values = torch.randn(3, *value.shape, dtype=F64, device=device)
    factors = torch.rand(3, dtype=F64, device=device)

    def per_sample(library):
        def loss(given, value):
            out = library.linear_attention(query, key, value, is_causal=True, **given, **options)
            return out.square().sum()

        return lambda factor, value: grad(loss)(
            {name: x * factor if mapped else x for name, x in drawn.items()}, value
        )

    actual = vmap(per_sample(linattn))(factors, values)
    assert_all_close(actual, looped(per_sample(linattn.reference), factors, values))


def test_ordinary_backward_through_vmap_and_jacrev():
    stack = torch.randn(3, 1, 2, 5, 4, dtype=F64, requires_grad=True)

    def derivatives(library):
        def attend(x):
            return library.linear_attention(x, x, x, is_causal=True)

        return torch.autograd.grad(vmap(attend)(stack).sin().sum(), stack), jacrev(attend)(stack[0])

    assert_all_close(derivatives(linattn), derivatives(linattn.reference))


@pytest.mark.parametrize("kind", ["self", "multihead"])
def test_per_sample_gradients_of_a_layer(kind):
    xs = torch.randn(3, 1, 6, 8, dtype=F64)
    if kind == "self":
        layer, call = linattn.nn.LinearAttention(8, 2, is_causal=True), lambda x: (x,)
    else:
        layer = linattn.nn.MultiheadLinearAttention(8, 2, batch_first=True)
        later = torch.ones(6, 6, dtype=torch.bool).triu(1)
        call = lambda x: (x, x, x, torch.zeros_like(x[..., 0]), False, later)  # noqa: E731
    parameters = dict(layer.double().named_parameters())

    def loss(parameters, x):
        return functional_call(layer, parameters, call(x))[0].square().sum()

    expected = looped(
        lambda x: torch.autograd.grad(loss(parameters, x), list(parameters.values())), xs
    )
    assert_all_close(vmap(grad(loss), in_dims=(None, 0))(parameters, xs), expected)


def test_vmap_of_decode_step():
    stacks = [x.unflatten(0, (3, 2)) for x in tokens((6, 2, 1, 4), "cpu", F64)]
    state = linattn.State(
        *(x.unflatten(0, (3, 2)) for x in random_state(*(x.flatten(0, 1) for x in stacks[1:])))
    )
    expected = vmap(linattn.linear_attention_with_state)(*stacks, state)
    assert_all_close((vmap(linattn.decode_step)(*stacks, state), state), expected)
    with pytest.raises(ValueError, match="a state that is mapped over too"):
        vmap(linattn.decode_step, in_dims=(0, 0, 0, None))(*stacks, (state.kv[0], state.z[0]))


def test_autocast_under_vmap():
    x = torch.randn(3, 1, 2, 5, 8)
    with torch.autocast("cpu", BF16):
        assert torch.equal(
            vmap(linattn.linear_attention)(x, x, x), looped(linattn.linear_attention, x, x, x)
        )


def test_autocast_of_gates_under_grad():
    query, key, value = tokens((1, 2, 5, 8), "cpu")
    drawn = [-torch.rand(1, 2, 5).half(), torch.rand(1, 2, 5).bfloat16()]

    @torch.autocast("cpu", BF16)
    def loss(query, log_decay, beta):
        out, state = linattn.linear_attention_with_state(
            query, key, value, normalize=False, log_decay=log_decay, beta=beta
        )
        return out.float().sum() + state.kv.sum()

    leaves = [x.clone().requires_grad_() for x in (query, *drawn)]
    expected = torch.autograd.grad(loss(*leaves), leaves)
    assert all(map(torch.equal, grad(loss, (0, 1, 2))(query, *drawn), expected))


def plain(x):
    return linattn.linear_attention(x, x, x)


def with_state(x):
    return linattn.linear_attention_with_state(x, x, x)[1].kv


def packed(x):
    return linattn.linear_attention(x, x, x, cu_seqlens=torch.tensor([0, 2, x.size(2)]))


def constant_decay(x):
    return linattn.linear_attention(x, x, x, is_causal=True, log_decay=-x[0, :, 0, 0].square())


def step(x):
    token = x[:, :, :1]
    return linattn.decode_step(token, token, token, (x[:, :, :4].clone(), x[:, :, 0].abs()))


def summed(call):
    return lambda x: call(x).square().sum()


@pytest.mark.parametrize("call", [plain, with_state, packed, constant_decay, step])
def test_vmap_over_no_slices(call):
    x = torch.randn(1, 2, 5, 4)
    none = x.new_empty(0, *x.shape)
    out = vmap(call)(none)
    assert (out.shape, out.dtype) == ((0, *call(x).shape), x.dtype)
    if call is not step:
        assert vmap(grad(summed(call)))(none).shape == none.shape
        none.requires_grad_()
        assert torch.autograd.grad(vmap(call)(none).sum(), none)[0].shape == none.shape


@pytest.mark.parametrize("call", [plain, with_state, packed])
def test_functionalize(call):
    xs = torch.randn(3, 1, 2, 5, 4, dtype=F64, requires_grad=True)

    def mutating(x):
        return call(x.clone().mul_(2)).add_(1)

    def results(function):
        out = function(xs)
        return out, torch.autograd.grad(out.square().sum(), xs)

    expected = results(lambda xs: looped(mutating, xs))
    assert_all_close(results(lambda xs: looped(functionalize(mutating), xs)), expected)
    assert_all_close(results(vmap(functionalize(mutating))), expected)
    assert_all_close(results(functionalize(vmap(mutating))), expected)
    for combined in (grad(functionalize(summed(call))), functionalize(grad(summed(call)))):
        with pytest.raises(NotImplementedError, match=r"linattn: func\.functionalize cannot be"):
            combined(xs[0])


def test_functionalize_refuses_decode_step():
    with pytest.raises(NotImplementedError, match="cannot rewrite decode_step, which updates"):
        functionalize(step)(torch.randn(1, 2, 5, 4))


@pytest.mark.parametrize("call", [plain, with_state, step])
def test_forward_mode_is_refused(call):
    x = torch.randn(1, 2, 5, 4)
    attempts = [
        lambda: jvp(call, (x,), (x,)),
        lambda: jvp(functionalize(plain), (x,), (x,)),
        lambda: jacfwd(call)(x),
    ]
    if call is not step:
        attempts.append(lambda: hessian(summed(call))(x))
        attempts.append(lambda: jvp(torch.func.vjp(call, x)[1], (call(x),), (call(x),)))
    for attempt in attempts:
        with pytest.raises(NotImplementedError, match=r"linattn: forward-mode \w+ (is|are) not"):
            attempt()


def test_second_derivatives_are_refused():
    with pytest.raises(NotImplementedError, match="second derivatives are not supported"):
        grad(summed(grad(summed(plain))))(torch.randn(1, 1, 5, 4))
