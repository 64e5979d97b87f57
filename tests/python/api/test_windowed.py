"""Windowed attention against its definition, softmax attention and linear attention."""

import io
import math

import pytest
import torch
from contract import BF16, BOUNDS, DTYPES, F16, F32, F64, assert_within, script, short, tokens
from torch.nn.functional import elu, scaled_dot_product_attention

import linattn
from linattn import WindowState, windowed_attention, windowed_attention_with_state
from linattn.feature_maps import Learned, Taylor
from linattn.nn import WindowedAttention


def by_definition(
    query,
    key,
    value,
    log_weight,
    *,
    window,
    key_padding_mask,
    feature_map=None,
    softmax_scale=None,
    eps=1e-6,
):
    phi, heads = feature_map or (lambda x: elu(x) + 1), max(query.size(1), value.size(1))
    key, value = (x.masked_fill(key_padding_mask[:, None, :, None], 0) for x in (key, value))
    q, k, v, phi_q, phi_k = (
        x.repeat_interleave(heads // x.size(1), 1)
        for x in (query, key, value, phi(query), phi(key))
    )
    count = (~key_padding_mask).cumsum(1)[:, None]
    near = (q @ k.mT * (softmax_scale or q.size(3) ** -0.5)).exp()
    far = (
        log_weight.repeat_interleave(heads // len(log_weight)).exp()[:, None, None]
        * phi_q
        @ phi_k.mT
    )
    weights = torch.where(count[..., None] - count[:, :, None] < window, near, far).tril()
    weights = weights * ~key_padding_mask[:, None, None]
    return weights @ v / (weights.sum(-1, keepdim=True) + (eps if window == 0 else 1e-150))


def assert_same(actual, expected, inputs, bound=None):
    """Outputs and gradients; `expected` runs in float64."""
    results = []
    for call, dtype in ((actual, None), (expected, F64)):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        out = call(*leaves)
        assert out.dtype == leaves[0].dtype
        upstream = (
            torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(inputs[0].dtype)
        )
        results.append(
            (out, *torch.autograd.grad(out, leaves, upstream.to(out), materialize_grads=True))
        )
    for i, (x, exact) in enumerate(zip(*results, strict=True)):
        assert_within(x, exact, bound or BOUNDS[inputs[0].dtype], f"result {i}")


def masked_inputs(length, device, dtype=F64, heads=None):
    """The samples are unmasked, masked at random, in long runs, and throughout."""
    inputs = tokens((4, 2, length, 8), device, dtype, heads=heads, value_dim=5)
    position = torch.arange(length)
    rows = [position < 0, torch.rand(length) < 0.3, position % 90 < 70, position >= 0]
    mask = torch.stack(rows).to(device)
    inputs[1:] = [x.masked_fill(mask[:, None, :, None], math.nan) for x in inputs[1:]]
    return inputs, mask


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("window", [150, 151, 10**9, 10**30, math.inf])
def test_a_whole_window_is_softmax_attention(device, dtype, window):
    assert_same(
        lambda *qkv: windowed_attention(*qkv, window=window),
        lambda *qkv: scaled_dot_product_attention(*qkv, is_causal=True),
        tokens((2, 2, 150, 16), device, dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize(
    "options", [{}, {"eps": 30.0}, {"feature_map": "relu", "eps": 0.0}], ids=short
)
def test_no_window_is_linear_attention(device, dtype, options):
    assert_same(
        lambda *qkv: windowed_attention(*qkv, window=0, **options),
        lambda *qkv: linattn.reference.linear_attention(*qkv, is_causal=True, **options),
        tokens((2, 2, 150, 16), device, dtype),
    )


@pytest.mark.parametrize("window", [0, 1, 5, 64, 70])
@pytest.mark.parametrize(
    ("heads", "options"),
    [((2, 2), {}), ((4, 1), {"softmax_scale": 0.7}), ((1, 2), {"feature_map": Taylor(8, None)})],
    ids=["plain", "shared-keys", "shared-queries"],
)
def test_the_definition(device, window, heads, options):
    inputs, mask = masked_inputs(200, device, heads=heads)
    options = options | {"window": window, "key_padding_mask": mask, "eps": 3.0}
    assert_same(
        lambda q, k, v, w: windowed_attention(q, k, v, linear_log_weight=w, **options),
        lambda *given: by_definition(*given, **options),
        [*inputs, torch.tensor([-3.0, 0.5], dtype=F64, device=device)],
    )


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


def test_extreme_scores_and_weights_stay_finite_and_right(device):
    query, key, value = tokens((1, 2, 90, 16), device)
    band = torch.ones(90, 90, dtype=torch.bool, device=device).tril().triu(-7)
    assert_same(
        lambda *qkv: windowed_attention(*qkv, window=8, linear_log_weight=-math.inf),
        lambda *qkv: scaled_dot_product_attention(*qkv, attn_mask=band),
        [query * 10 - 30, key + 3, value],  # scores far below what exp can hold
        1e-3,
    )
    far_only = linattn.linear_attention(
        query[:, :, 8:], key[:, :, :-8], value[:, :, :-8], is_causal=True
    )
    out = windowed_attention(query, key, value, window=8, linear_log_weight=200.0)
    assert_within(out[:, :, 8:], far_only, 1e-5)
    assert_within(
        out[:, :, :8],
        scaled_dot_product_attention(query, key, value, is_causal=True)[:, :, :8],
        1e-5,
    )


def test_a_tensor_as_softmax_scale_gets_its_gradient(device):
    inputs, mask = masked_inputs(20, device)
    options = {"window": 5, "key_padding_mask": mask, "linear_log_weight": 0.0}
    weight = torch.zeros(2, dtype=F64, device=device)
    assert_same(
        lambda scale: windowed_attention(*inputs, softmax_scale=scale, **options),
        lambda scale: by_definition(
            *inputs, weight, softmax_scale=scale, window=5, key_padding_mask=mask
        ),
        [torch.tensor(0.3, dtype=F64, device=device)],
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


def test_float16_does_not_overflow(device):
    x = torch.full((1, 1, 4096, 64), 2, dtype=F16, device=device)
    assert torch.equal(windowed_attention(x, x, x, window=64), x)


def test_later_tokens_change_no_earlier_bit(device):
    inputs = tokens((1, 2, 100, 8), device)
    before = windowed_attention(*inputs, window=20)
    after = windowed_attention(
        *(torch.cat([x[:, :, :50], x[:, :, 50:] * 9], 2) for x in inputs), window=20
    )
    assert torch.equal(before[:, :, :50], after[:, :, :50])


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (2, 2, 0, 8)])
def test_empty_input(shape):
    assert windowed_attention(*tokens(shape, "cpu"), window=3).shape == shape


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


X = torch.zeros(1, 2, 6, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": -1}, "window must not be negative, got -1"),
        ({"window": 2.5}, "window must be an int, got 2.5"),
        ({"eps": torch.ones((), requires_grad=True)}, "eps is a constant, but got a tensor"),
        ({"query": X[:, :, :5]}, "query must have key's length"),
        ({"key": X[0]}, "key must have 4 dimensions"),
        ({"key": X.to("meta")}, "key must be on query's device"),
        ({"feature_map": "l2norm"}, "needs non-negative features"),
        ({"linear_log_weight": torch.zeros(3)}, r"must have shape \[2\], got \[3\]"),
        ({"key_padding_mask": torch.zeros(1, 6)}, "must be bool"),
        (
            {"state": WindowState.zeros(1, 2, 8, 8, window=3)},
            r"state.key must have shape \[1, 2, 4, 8\]",
        ),
        (
            {"state": WindowState.zeros(1, 2, 8, 8, window=4, num_features=3)},
            "state.kv must have shape",
        ),
        (
            {"state": WindowState.zeros(1, 2, 8, 8, window=4, dtype=F64)},
            "state must be float32 for these inputs, got float64",
        ),
        ({"state": linattn.State.zeros(1, 2, 8, 8)}, "state must be a WindowState, got State"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        windowed_attention_with_state(**({"query": X, "key": X, "value": X, "window": 4} | changes))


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


@pytest.mark.parametrize("how", ["eager", "script", "compile", "export", "vmap", "autocast"])
def test_the_layer(how, tmp_path):
    layer = WindowedAttention(16, 2, window=5, num_kv_heads=1, feature_map=Learned(1, 8, 6))
    x, mask = torch.randn(2, 40, 16), torch.rand(2, 40) < 0.2
    heads = by_definition(
        *layer._project(x),
        layer.linear_log_weight,
        window=5,
        key_padding_mask=mask,
        feature_map=layer.feature_map,
    )
    expected, call = layer._merge(heads.nan_to_num()), layer
    if how == "script":
        script(layer).save(path := tmp_path / "layer.pt")
        call = torch.jit.load(path)
    elif how == "compile":
        call = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    elif how == "export":
        dynamic = {1: torch.export.Dim.DYNAMIC}
        call = torch.export.export(
            layer, (x[:, :20].clone(), mask[:, :20].clone()), dynamic_shapes=(dynamic, dynamic)
        ).module()
    elif how == "vmap":
        call = torch.vmap(lambda x, mask: layer(x[None], mask[None])[0])
    elif how == "autocast":
        call = torch.autocast("cpu", BF16)(layer)
        assert torch.autocast("cpu", BF16)(layer.step)(x)[1].kv.dtype == F32
    assert_within(call(x, mask), expected, 0.02 if how == "autocast" else 1e-5)
    if how in ("eager", "script"):
        _, state = call.step(x[:, :39], None, mask[:, :39])
        assert_within(call.step(x[:, 39:], state, mask[:, 39:])[0], expected[:, 39:], 1e-5)


def test_the_functions_in_torchscript():
    inputs = tokens((1, 2, 30, 8), "cpu")

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out, state = windowed_attention_with_state(q, k, v, window=4, linear_log_weight=-1.0)
        return windowed_attention(out, k, v, window=3, linear_log_weight=state.z[0, :, 0] / 50)

    assert_within(script(attend)(*inputs), attend(*inputs), 1e-6)
