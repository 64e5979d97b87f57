"""Each named entry point against its model's own recurrence, token by token."""

from itertools import pairwise

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, short
from named_models import NAMES, B, H, K, T, V, delta, draw, loop, on, ssd

from linattn import models


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [F64, BF16], ids=short)
@pytest.mark.parametrize("offsets", [None, [0, 20, 20, 21, T]], ids=["dense", "packed"])
@pytest.mark.parametrize("has_state", [False, True], ids=["stateless", "state"])
def test_a_model_matches_its_recurrence(device, name, dtype, offsets, has_state):
    call, step, per_token, parameters, shape = draw(name, 1 if offsets else B)
    start = has_state * torch.randn(len(offsets) - 1 if offsets else B, *shape)
    exact = [x.to(dtype).double().requires_grad_() for x in (*per_token, *parameters, start)]
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in exact]

    out, state = call(
        *leaves[:-1],
        initial_state=leaves[-1] if has_state else None,
        output_final_state=has_state,
        cu_seqlens=offsets and torch.tensor(offsets, device=device),
    )
    tokens, parameters, start = exact[: len(per_token)], exact[len(per_token) : -1], exact[-1]
    runs = [
        loop(step, [x[:, a:b] for x in tokens], parameters, start[n : n + 1] if offsets else start)
        for n, (a, b) in enumerate(pairwise(offsets or [0, T]))
    ]
    expected = [
        torch.stack([x for outs, _ in runs for x in outs], 1),
        torch.cat([s for _, s in runs]),
    ]
    assert out.dtype == dtype
    assert (state is not None) == has_state
    count = 1 + has_state
    upstream = [torch.randn_like(x).to(dtype).double() for x in expected]

    def with_grads(results, inputs):
        loss = sum((x.cpu() * y).sum() for x, y in zip(results[:count], upstream, strict=False))
        return *results[:count], *torch.autograd.grad(loss, inputs if has_state else inputs[:-1])

    pairs = zip(with_grads([out, state], leaves), with_grads(expected, exact), strict=True)
    for i, (actual, wanted) in enumerate(pairs):
        assert_within(actual, wanted, BOUNDS[dtype] * (2 if dtype == BF16 else 1), f"result {i}")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("offsets", [[0, 20], [0, 20, 30]], ids=["tail", "next"])
def test_nan_after_a_packed_sequence_stays_out_of_it(name, offsets):
    call, _, per_token, parameters, _ = draw(name, 1)

    def results(tokens, offsets):
        leaves = [x.double().requires_grad_() for x in (*tokens, *parameters)]
        options = {"initial_state": None, "output_final_state": False, "cu_seqlens": offsets}
        out, _ = call(*leaves, **options)
        return out, *torch.autograd.grad(out.sum(), leaves)

    alone = results([x[:, :20] for x in per_token], None)
    for x in per_token:
        x[:, 20:] = torch.nan
    packed = results(per_token, torch.tensor(offsets))
    for x, expected in zip(packed, alone, strict=True):
        if x.dim() > 2:
            assert_within(x[:, :20], expected, 1e-10)
            assert not x[:, offsets[-1] :].any()
        elif len(offsets) == 2:  # a parameter, which all sequences share
            assert_within(x, expected, 1e-10)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("offsets", [[0, T], [0, 9, 9, 20, 30]], ids=["dense", "packed"])
def test_a_masked_token_is_absent_whatever_it_holds(device, name, offsets):
    call, _, per_token, parameters, shape = draw(name, 1)
    start, upstream = torch.randn(len(offsets) - 1, *shape), torch.randn(1, T, H, V).to(device)
    mask = torch.rand(T) < 0.3
    mask[[0, 1, 8, 9, 19, T - 1]], mask[20:30] = True, len(offsets) > 2  # both ends, and everything
    kept = (~mask & (torch.arange(T) < offsets[-1])).to(device)

    def results(tokens, upstream, offsets, **options):
        leaves = [x.to(device, F64).requires_grad_() for x in (*tokens, *parameters, start)]
        cu_seqlens = torch.tensor(offsets, device=device) if len(offsets) > 2 else None
        out, state = call(
            *leaves[:-1],
            initial_state=leaves[-1],
            output_final_state=True,
            cu_seqlens=cu_seqlens,
            **options,
        )
        grads = torch.autograd.grad((out * upstream).sum() + state.square().sum(), leaves)
        return [out, *grads[: len(tokens)]], [state, *grads[len(tokens) :]]

    shorter = [int(kept[:x].sum()) for x in offsets]
    expected = results([x.to(device)[:, kept] for x in per_token], upstream[:, kept], shorter)
    for x in per_token:
        x[:, mask] = torch.nan
    upstream[:, mask] = torch.nan
    actual = results(per_token, upstream, offsets, key_padding_mask=mask[None].to(device))
    for x, wanted in zip(actual[0], expected[0], strict=True):
        assert_within(x[:, kept], wanted, 1e-10)
        assert not x[:, ~kept].any()
    for x, wanted in zip(actual[1], expected[1], strict=True):
        assert_within(x, wanted, 1e-10)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("own", "others"), [(BF16, F32), (F16, BF16), (F32, F16), (F32, F64)], ids=short
)
def test_floating_dtypes_may_be_mixed(device, name, own, others):
    call, _, per_token, parameters, _ = draw(name, B)
    values = (0, 4) if name == "ssd" else (2,)  # x and z, or v
    inputs = [
        x.to(device, own if i in values else others) for i, x in enumerate(per_token + parameters)
    ]
    out, state = call(*inputs, output_final_state=True)
    expected = call(*on("cpu", F64, inputs), output_final_state=True)
    assert (out.dtype, state.dtype) == (own, F64 if others == F64 else F32)
    assert_within(out, expected[0], BOUNDS[own])
    assert_within(state, expected[1], BOUNDS[F32])


@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (BF16, F32), (F16, F16)], ids=short)
def test_ssd_gives_the_same_without_gradients_and_keeps_its_inputs(device, dtypes):
    _, _, per_token, parameters, _ = draw("ssd", B)
    inputs = on(device, dtypes[0], per_token[:4]) + on(
        device, dtypes[1], per_token[4:] + parameters
    )
    before = [x.clone() for x in inputs]
    with torch.no_grad():
        out = ssd(*inputs)[0]
    assert all(map(torch.equal, inputs, before))
    expected = ssd(*inputs)[0]
    assert out.dtype == expected.dtype
    assert_within(out, expected, BOUNDS[dtypes[0]] / 10)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("grad_mode", [True, False])
def test_ssd_returns_y_in_the_order_of_x(groups, grad_mode):
    x, b = torch.randn(B, T, H, V), torch.randn(B, T, groups, K)
    with torch.set_grad_enabled(grad_mode):
        assert models.ssd(x, x[..., 0].abs(), -torch.rand(H), b, b, D=torch.ones(H)).is_contiguous()


def test_wrong_layouts_are_named():
    x = torch.zeros(B, T, H, K)
    with pytest.raises(ValueError, match=r"g must be \[B, T, heads, D\], got \[2, 37, 4\]"):
        models.gla(x, x, x, x[..., 0])
    with pytest.raises(ValueError, match=r"u must have shape \[H, K\] = \[4, 8\], got \[8\]"):
        models.rwkv6(x, x, x, x, x[0, 0, 0])
    with pytest.raises(ValueError, match="dt and A must have shapes"):
        models.ssd(x, x[..., 0], torch.zeros(K), x, x)


def assert_as_in_float64(call, inputs, bound):
    """The output and the gradients."""
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    leaves = [x.detach().requires_grad_() for x in inputs]
    out, expected = call(*leaves), call(*exact)
    assert out.dtype == inputs[0].dtype
    assert_within(out, expected, bound, "out")
    upstream = torch.randn(out.shape).to(out)
    grads = torch.autograd.grad(out, leaves, upstream)
    wanted = torch.autograd.grad(expected, exact, upstream.cpu().double())
    for i, (x, y) in enumerate(zip(grads, wanted, strict=True)):
        assert_within(x, y, bound, f"gradient {i}")


@pytest.mark.parametrize(
    ("x_size", "dt", "bc_size", "z_size"),
    [(1e-2, 1e-4, 30, None), (2e3, 20, 1e-2, None), (100, 1, 10, 1e-2)],
    ids=["small", "large", "gated"],
)
@pytest.mark.parametrize("how", ["float16", "autocast"])
def test_ssd_rounds_no_intermediate_to_float16(device, x_size, dt, bc_size, z_size, how):
    x, z = x_size * torch.randn(B, T, H, V), z_size and z_size * torch.randn(B, T, H, V)
    b, c = bc_size * torch.randn(2, B, T, 2, K)
    tokens = [y.half() for y in (x, torch.full((B, T, H), dt), b, c, z) if y is not None]
    a = -0.01 * torch.rand(H)

    def call(x, dt, b, c, z=None):
        return models.ssd(x, dt, a.to(x.device, torch.promote_types(x.dtype, F32)), b, c, z=z)

    with torch.autocast(device, F16, enabled=how == "autocast"):
        out = call(*on(device, F32 if how == "autocast" else F16, tokens))
    assert out.dtype == (F32 if how == "autocast" and z_size else F16)
    assert_within(out, call(*on("cpu", F64, tokens)), BOUNDS[F16])


@pytest.mark.parametrize("name", NAMES)
def test_float16_outputs_and_gradients(device, name):
    call, _, per_token, parameters, _ = draw(name, B)
    options = {"initial_state": None, "output_final_state": False, "cu_seqlens": None}
    inputs = on(device, F16, [*per_token, *parameters])
    assert_as_in_float64(lambda *x: call(*x, **options)[0], inputs, BOUNDS[F16])


@pytest.mark.parametrize(("rk_size", "v_size"), [(300, 1e-3), (3e-4, 1e4)], ids=["large", "small"])
def test_rwkv6_rounds_no_intermediate_to_float16(device, rk_size, v_size):
    _, _, (r, k, v, w), (u,), _ = draw("rwkv6", B)
    inputs = on(device, F16, [r * rk_size, k * rk_size, v * v_size, w - 3, u])
    expected = models.rwkv6(*on("cpu", F64, inputs))[0]
    assert_within(models.rwkv6(*inputs)[0], expected, BOUNDS[F16])


@pytest.mark.parametrize("has_decay", [True, False])
def test_no_beta_is_a_beta_of_one(device, has_decay):
    _, step, (q, k, v, g, beta), _, shape = draw("delta", B)
    tokens = on("cpu", F64, [q, k, v, g * has_decay, torch.ones_like(beta)])
    outs, state = loop(step, tokens, [], torch.zeros(B, *shape, dtype=F64))
    q, k, v, g = on(device, F32, [q, k, v, g])
    out, final = delta(q, k, v, g if has_decay else None, None, output_final_state=True)
    assert_within(out, torch.stack(outs, 1), BOUNDS[F32])
    assert_within(final, state, BOUNDS[F32])


@pytest.mark.parametrize("gamma", [0, 0.9, 1, 1 - 1e-6])
@pytest.mark.parametrize("form", ["float", "scalar", "vector"])
def test_retention_takes_any_form_of_gamma_unrounded(device, gamma, form):
    length = 4096 if 0.9 < gamma < 1 else 50
    first = torch.zeros(1, length, 2, 1, device=device).index_fill(1, torch.tensor(0).to(device), 1)
    given = torch.full([2] if form == "vector" else [], gamma, dtype=F64, device=device)
    out, _ = models.retention(
        torch.ones_like(first), first, first, gamma=gamma if form == "float" else given
    )
    assert_within(out[0, :, 1, 0], gamma ** torch.arange(length, dtype=F64), BOUNDS[F32])


@pytest.mark.parametrize("name", NAMES[:-1])
def test_a_scale_is_refused_if_it_would_lose_its_gradient(name):
    call, _, per_token, parameters, _ = draw(name, 1)
    scale = torch.nn.Parameter(torch.tensor(0.5))
    with pytest.raises(TypeError, match="scale is a constant, but got a tensor"):
        call(*per_token, *parameters, scale=scale)
    outs = (call(*per_token, *parameters, scale=x)[0] for x in (scale.detach(), 0.5))
    assert torch.equal(*outs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (torch.tensor([0, 99, 100]), "must end at or before the length"),
        (torch.tensor([-99, 5]), "must start at 0"),
        (torch.tensor([0, 99, 100, 5]), "must not decrease"),
        (torch.tensor([0.0, 5.0]), "must be int32 or int64"),
        (torch.tensor([[0, 5]]), r"shape \[N \+ 1\]"),
        (torch.tensor(5), r"shape \[N \+ 1\]"),
        (torch.zeros(0).long(), r"shape \[N \+ 1\]"),
        (torch.tensor([0, 5], device="meta"), "cpu, got .*meta"),
    ],
    ids=["long", "negative", "decreasing", "float", "matrix", "scalar", "empty", "device"],
)
def test_bad_offsets_are_named(name, offsets, message):
    call, _, per_token, parameters, _ = draw(name, 1)
    options = {"initial_state": None, "output_final_state": False, "cu_seqlens": offsets}
    with pytest.raises((TypeError, ValueError), match=f"linattn: cu_seqlens .*{message}"):
        call(*per_token, *parameters, **options)


X = torch.zeros(B, T, H, K)
SSD = (X, X[..., 0], torch.zeros(H), X, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.retention(X, X, X, gamma=-0.5), "gamma must not be negative, got -0.5"),
        (lambda: models.retention(X, X, X, gamma=[0.9] * H), "gamma must be a float or a tensor"),
        (lambda: models.retention(X, X, X, gamma=torch.ones(3)), r"gamma must have shape \[4\]"),
        (lambda: models.gla(X, X, X, None), "g must be a tensor, got NoneType"),
        (lambda: models.gla(X, X, X, X, initial_state=(X, X)), "initial_state must be a tensor"),
        (lambda: models.gated_delta_rule(X, X, X, None, 0.5), "beta must be a tensor or None"),
        (
            lambda: models.rwkv6(X, X[:, :, :2], X, X, X[0, 0]),
            "r, k and v must have the same number",
        ),
        (lambda: models.rwkv6(X, X[:, :5], X, X, X[0, 0]), "k must have shape"),
        (lambda: models.ssd(*SSD, D=torch.zeros(K)), r"D must broadcast to \[4\], got \[8\]"),
        (lambda: models.kda(X, X, X, X[..., 0], None), r"g must be \[B, T, heads, D\]"),
        (lambda: models.gla(X.long(), X, X, X), "q must have a floating dtype, got torch.int64"),
        (lambda: models.gla(X, X, X, X.long()), "g must have a floating dtype, got torch.int64"),
        (lambda: models.gla(X, X, X, X, key_padding_mask=X[..., 0, 0]), "key_padding_mask .* bool"),
        (lambda: models.ssd(*SSD, key_padding_mask=X[0, 0] > 0), r"key_padding_mask .* \[2, 37\]"),
        (lambda: models.ssd(*SSD, z=X[:, :5]), "z must broadcast to"),
        (lambda: models.ssd(*SSD, dt_bias=torch.zeros(K)), "dt_bias must broadcast to"),
        (
            lambda: models.ssd(*SSD, initial_states=X[0, 0, 0]),
            "initial_states must be a tensor of 4",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=f"linattn: {message}"):
        call()
