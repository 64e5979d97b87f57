"""The modules and the layers' utilities of linattn.compat.fla, against plain torch."""

import itertools
import os
from functools import partial

import fla_in_torch
import fla_source
import pytest
import torch
from compat_contract import assert_same, tensors
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, short, single_and_half
from torch import ones, randn
from torch.nn.functional import linear, logsigmoid, pad, silu

from linattn.compat import fla

C, W = 12, 4
MODULES = [
    ("ShortConvolution", {"kernel_size": W}),
    ("ShortConvolution", {"kernel_size": 2, "bias": True, "activation": None, "dtype": BF16}),
    ("RMSNorm", {}),
    ("RMSNorm", {"bias": True, "zero_centered_weight": True, "eps": 0.5, "dtype": BF16}),
    ("RMSNorm", {"bias": True, "elementwise_affine": False, "zero_centered_weight": True}),
    ("FusedRMSNormGated", {"activation": "sigmoid", "eps": 0.5, "dtype": BF16}),
    ("FusedRMSNormGated", {"elementwise_affine": False}),
    ("FusedRMSNormSwishGate", {"eps": 0.5}),
    ("RMSNormGated", {}),
    ("RMSNormGated", {"eps": 0.5, "group_size": 4, "norm_before_gate": True}),
]


@pytest.fixture(scope="module")
def theirs():
    """The source of fla's classes, on our functions."""
    files = {
        "causal_conv1d/ops.py": ["ShortConvolution", "_is_one_token_per_sequence"],
        "norm/layernorm.py": ["RMSNorm"],
        "norm/fused_norm_gate.py": ["FusedRMSNormGated", "FusedRMSNormSwishGate"],
        "norm/layernorm_gated.py": ["RMSNormGated"],
    }
    scope = {name: getattr(fla, name) for name in fla.__all__}
    scope |= {"os": os, "tensor_cache": lambda function: function}
    found = [fla_source.parts(f"modules/{file}", *x, **scope) for file, x in files.items()]
    return {name: x for parts in found for name, x in vars(parts).items()}


@pytest.mark.parametrize(("name", "options"), MODULES, ids=short)
def test_a_module_has_flas_parameters_attributes_and_output(theirs, name, options):
    def made(kind, **more):
        torch.manual_seed(0)
        return kind(C, **options, **more)

    ours, original = made(getattr(fla, name)), made(theirs[name])
    torch.testing.assert_close(ours.state_dict(), original.state_dict(), rtol=0, atol=0)
    public = {key: x for key, x in vars(original).items() if not key.startswith("_")}
    assert {key: getattr(ours, key) for key in public} == public
    empty = made(getattr(fla, name), device="meta").to_empty(device="cpu")
    torch.manual_seed(0)
    empty.reset_parameters()
    torch.testing.assert_close(empty.state_dict(), original.state_dict(), rtol=0, atol=0)
    ours.load_state_dict({key: x.normal_() for key, x in original.state_dict().items()})
    inputs = randn(2, 3, 5, C)
    torch.testing.assert_close(ours(*inputs), original(*inputs), rtol=0, atol=0)


def rms(x, eps, size=C):
    groups = x.unflatten(-1, (-1, size))
    return (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)


def plain_norm(x, weight, bias, eps, prenorm, residual=None, g=None, activation="swish"):
    total = x if residual is None else x + residual
    y = rms(total, eps) * (1 if weight is None else weight) + (0 if bias is None else bias)
    y = y if g is None else y * fla_in_torch.ACT2FN[activation](g)
    return (y, total) if prenorm else y


def on(device, function):
    """The function on the device, from tensors on the CPU and to them."""

    def call(**inputs):
        moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        return [x.cpu() for x in tensors(function(**moved))]

    return call


@single_and_half
@pytest.mark.parametrize("activation", [None, "swish", "sigmoid"])
@pytest.mark.parametrize("given", ["", "weight", "bias residual", "weight bias residual prenorm"])
def test_the_rms_norms(device, dtype, activation, given):
    inputs = {"x": randn(2, C, 5).mT.to(dtype), "eps": 0.1, "prenorm": "prenorm" in given}
    inputs |= {name: randn(C) if name in given else None for name in ("weight", "bias")}
    inputs |= {"residual": randn(2, 5, C)} if "residual" in given else {}
    inputs |= {"g": randn(2, 5, C).to(dtype), "activation": activation} if activation else {}
    function = fla.rms_norm_gated if activation else fla.rms_norm
    assert_same(on(device, function), plain_norm, inputs, dtype)


@pytest.mark.parametrize(
    ("residual", "in_fp32", "dtype"),
    [(None, False, BF16), (None, True, F32), (BF16, True, BF16), (F32, False, F32)],
    ids=short,
)
def test_prenorm_returns_the_sum_in_flas_dtype_and_normalises_it_unrounded(
    residual, in_fp32, dtype
):
    x, g = randn(2, 40, C).bfloat16()
    residual = residual and randn(40, C).to(residual)
    total = x.float() if residual is None else x.float() + residual
    for norm, gates in ((fla.RMSNorm(C), ()), (fla.FusedRMSNormGated(C), (g,))):
        y, passed_on = norm(x, *gates, residual, True, in_fp32)
        torch.testing.assert_close(passed_on, total.to(dtype), rtol=0, atol=0)
        torch.testing.assert_close(y, norm(total, *gates).bfloat16(), rtol=0, atol=0)


def test_a_gate_may_have_its_rows_in_another_shape():
    norm, x, g = fla.FusedRMSNormGated(C), randn(6, C), randn(2, 3, C)
    assert torch.equal(norm(x, g), norm(x, g.view(6, C)))


@single_and_half
@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("given", ["", "z", "bias", "z bias"])
def test_mamba2s_norm(device, dtype, norm_before_gate, given):
    inputs = {"x": randn(2, 5, C).to(dtype), "weight": randn(C), "eps": 0.1, "group_size": 4}
    inputs |= {"z": randn(2, 5, C).to(dtype) if "z" in given else None}
    inputs |= {"bias": randn(C) if "bias" in given else None, "norm_before_gate": norm_before_gate}
    reference = fla_source.parts("modules/norm/layernorm_gated.py", "rms_norm_ref").rms_norm_ref
    assert_same(on(device, fla.rmsnorm_fn), reference, inputs, dtype)


@single_and_half
@pytest.mark.parametrize("gated", [False, True])
def test_a_norm_and_a_linear_layer(device, dtype, gated):
    def reference(norm_weight, norm_bias, linear_weight, linear_bias, **others):
        y, total = plain_norm(weight=norm_weight, bias=norm_bias, **others)
        return linear(y, linear_weight, linear_bias), total

    inputs = {name: randn(2, 5, C).to(dtype) for name in ["x", "residual", "g"][: 2 + gated]}
    inputs |= {"norm_weight": randn(C), "norm_bias": randn(C), "eps": 0.1, "prenorm": True}
    inputs |= {"linear_weight": randn(7, C), "linear_bias": randn(7)}
    function = fla.rms_norm_swish_gate_linear if gated else fla.rms_norm_linear
    assert_same(on(device, function), reference, inputs, dtype)


@pytest.mark.parametrize(
    ("dtype", "output_dtype"), [(F64, None), (F16, None), (BF16, F32), (F32, BF16)], ids=short
)
def test_l2norm(device, dtype, output_dtype):
    """The rows are 0, as small as eps, ordinary, and too large to square in float16."""
    x = (randn(4, C) * torch.tensor([[0], [0.02], [1], [5e3]])).to(device, dtype).requires_grad_()
    out = fla.L2Norm(1e-2, output_dtype)(x)
    expected = x.double() / (x.double().square().sum(-1, keepdim=True) + 1e-2).sqrt()
    assert out.dtype == (output_dtype or dtype)
    assert_within(out, expected, BOUNDS[out.dtype])
    upstream = torch.randn_like(out)
    actual, expected = (torch.autograd.grad(y, x, upstream.to(y))[0] for y in (out, expected))
    assert_within(actual, expected, BOUNDS[dtype])


ACTIVATIONS = {name: (fla.ACT2FN[name], x) for name, x in fla_in_torch.ACT2FN.items()} | {
    "elu_p1": (fla.elu_p1, fla_in_torch.elu_p1),
    "temperature": (partial(fla.logsigmoid, temperature=4), lambda x: logsigmoid(x) / 4),
    "swiglu": (lambda x: fla.swiglu(x, x.flip(0)), lambda x: silu(x) * x.flip(0)),
}


@single_and_half
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_activations(name, dtype):
    ours, reference = ACTIVATIONS[name]
    inputs = {"x": pad(2 * randn(50), (0, 1)).to(dtype)}
    assert_same(lambda x: ours(x), lambda x: reference(x), inputs, dtype)


def test_elu_p1_keeps_small_values():
    assert_within(fla.elu_p1(torch.tensor(-30.0)), torch.tensor(-30.0).exp(), BOUNDS[F32])


def convolved(conv, x, cache):
    """The output and the new cache."""
    inputs = torch.cat([cache.mT, x], 1)
    y = fla_in_torch.causal_conv1d(inputs, conv.weight[:, 0], conv.bias, conv.activation)[0]
    return y[:, W:], inputs[:, -W:].mT


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, F32], ids=short)
def test_the_convolutions_mask_makes_inputs_zeros(mask_dtype):
    conv, mask = fla.ShortConvolution(C, W, True), torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]])

    def ours(x, residual, cache):
        spoiled = x.masked_fill(mask[..., None] == 0, torch.nan)
        results = conv(spoiled, residual, mask.to(mask_dtype), cache, output_final_state=True)
        assert spoiled.isnan().any()
        return results

    def reference(x, residual, cache):
        y, final = convolved(conv, x * mask[..., None], cache)
        return y + residual, final

    inputs = {"x": randn(2, 5, C), "residual": randn(2, 5, C), "cache": randn(2, C, W)}
    assert_same(ours, reference, inputs)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [0, 2, 1], [5, 0, 2]], ids=short)
def test_the_convolution_overwrites_its_cache_when_flas_does(theirs, device, lengths, gradients):
    conv, original = (
        kind(C, W, True) for kind in (fla.ShortConvolution, theirs["ShortConvolution"])
    )
    original.load_state_dict(conv.state_dict())
    x, residual, before = randn(1, sum(lengths), C), randn(1, sum(lengths), C), randn(3, C, W)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    each = [convolved(conv, *y) for y in zip(x.split(lengths, 1), before[:, None], strict=True)]
    cache, their_cache = before.to(device, copy=True), before.clone()
    with torch.set_grad_enabled(gradients):
        original(x, residual, None, their_cache, True, offsets)
        arguments = (x.to(device), residual.to(device), None, cache, True, offsets.to(device))
        y, final = conv.to(device)(*arguments)
    assert_within(y, torch.cat([y for y, _ in each], 1) + residual, BOUNDS[F32])
    assert torch.equal(final.cpu(), torch.cat([state for _, state in each]))
    assert torch.equal(cache.cpu(), their_cache)
    assert torch.equal(their_cache, before) == (gradients or lengths != [1, 1, 1])


@torch.no_grad()
def test_the_convolutions_step(device):
    conv, x, cache = fla.ShortConvolution(C, W).to(device), randn(2, 6, C).to(device), None
    whole, final = conv(x, output_final_state=True)
    for t in range(6):
        y, cache = conv.step(x[:, t : t + 1], None, cache, output_final_state=True)
        assert_within(y, whole[:, t : t + 1], BOUNDS[F32])
    assert torch.equal(cache, final)
    assert cache[0].numel() == conv.state_size
    assert conv.step(x[:, :1], None, cache)[1] is None


@torch.no_grad()
def test_a_compiled_step_reads_no_offsets():
    conv, norm = fla.ShortConvolution(C, W), fla.FusedRMSNormGated(C)

    def step(x, cache, offsets):
        y, final = conv(x, cache=cache, output_final_state=True, cu_seqlens=offsets)
        return fla.l2norm(norm(y, x, residual=x)), final, cache

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    x, cache = randn(1, 2, C), randn(2, C, W)
    for offsets in torch.tensor([[0, 1, 2], [0, 0, 2]]):
        torch.testing.assert_close(*(f(x, cache.clone(), offsets) for f in (compiled, step)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, F32], ids=short)
def test_unpadding(device, dtype):
    mask = torch.tensor([[1, 0, 1, 1], [1, 0, 0, 0], [0, 1, 1, 0]]).to(device, dtype)
    indices, offsets, longest = fla.get_unpad_data(mask)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 2, 3, 4, 9, 10], [0, 3, 4, 6], 3)
    assert offsets.dtype == torch.int32
    x = randn(3, 2, 5, 7).to(device)
    packed, indices, offsets = fla.unpad_hidden_states(x, None, mask, 2)
    assert torch.equal(packed, x[mask[:, 2:] != 0][None])
    assert offsets.tolist() == [0, 2, 2, 3]
    assert torch.equal(fla.repad_hidden_states(packed, indices, 3, 2), x * mask[:, 2:, None, None])
    assert fla.unpad_hidden_states(x, offsets, mask, 2) == (x, None, offsets)


X, OFFSETS = ones(1, 2, C), torch.tensor([0, 1, 2])
CONV, NORM, GATED = fla.ShortConvolution(C, W), fla.RMSNorm(C), fla.FusedRMSNormGated(C)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: fla.ShortConvolution(C, 0), ValueError, "kernel_size must be positive"),
        (lambda _: fla.ShortConvolution(C, W, activation="relu"), NotImplementedError, "'relu'"),
        (lambda c: CONV(X[0], cache=c), ValueError, r"x must .* \[B, T, C\]"),
        (lambda c: CONV(X, cache=c), ValueError, r"cache must .* \[1, 12, 4\]"),
        (lambda c: CONV(X, X[0], None, c, True, OFFSETS), ValueError, "residual must"),
        (lambda c: CONV(X, None, ones(1, 2), c, True, OFFSETS), ValueError, "mask or cu_seqlens"),
        (lambda c: CONV(ones(2, 1, C), None, ones(1, 1), c), ValueError, r"mask must .* \[2, 1\]"),
        (lambda c: CONV(ones(2, 1, C), cache=c, cu_seqlens=OFFSETS), ValueError, "a batch of 1"),
        (
            lambda c: CONV(X, cache=c, cu_seqlens=[0, 1, 2]),
            TypeError,
            "cu_seqlens must be a tensor",
        ),
        (lambda c: CONV(X, cache=c, cu_seqlens=OFFSETS + 1), ValueError, "must start at 0"),
        (lambda c: CONV(ones(2, 1, C), cache=c, seq_idx=X), NotImplementedError, "seq_idx"),
        (lambda c: CONV.step(ones(2, 3, C), None, c), ValueError, "one token for each of 2"),
        (lambda _: fla.RMSNorm(C, eps=-1.0), ValueError, "eps must not be negative"),
        (lambda _: fla.RMSNormGated(C, group_size=5), ValueError, "group_size must divide"),
        (lambda _: fla.FusedRMSNormGated(C, activation="gelu"), ValueError, "'gelu'"),
        (lambda _: NORM(X, X[:, :1]), ValueError, "residual must"),
        (lambda _: NORM(X.long(), X), TypeError, "x must have a floating dtype"),
        (lambda _: GATED(X, X.mT), ValueError, "g must have x's shape"),
        (lambda _: GATED(X, None), TypeError, "g must be a tensor"),
        (lambda _: fla.rms_norm(X, None, ones(1)), ValueError, "bias must"),
        (lambda _: fla.l2norm(X.long(), output_dtype=F32), TypeError, "floating dtype"),
        (lambda _: fla.swiglu(X, X[0]), ValueError, "y must"),
        (
            lambda _: fla.unpad_hidden_states(X, None, ones(1, 1), 2),
            ValueError,
            "at least 2 tokens",
        ),
        (lambda _: fla.unpad_hidden_states(X, None, ones(2, 2), 2), ValueError, "have 1 rows"),
        (lambda _: fla.get_layer_cache(NORM, fla.Cache()), ValueError, "RMSNorm needs a layer_idx"),
        (lambda _: fla.Cache().update(attn_state=(X, X)), NotImplementedError, "attn_state"),
    ],
)
@torch.no_grad()
def test_a_bad_argument_is_refused_and_the_cache_is_left_alone(call, error, message):
    cache = torch.zeros(2, C, W)
    with pytest.raises(error, match=f"linattn: .*{message}"):
        call(cache)
    assert not cache.any()
