"""Bad arguments raise an error that names the cause, and change nothing."""

import re

import pytest
import torch
from contract import random_state, tokens

import linattn

X = torch.zeros(1, 4, 6, 8)
BAD_ARGUMENTS = [
    (
        {"query": X[0]},
        ValueError,
        "query must have 4 dimensions, [B, Hq, Tq, K], got shape [4, 6, 8]",
    ),
    ({"value": X[0]}, ValueError, "value must have 4 dimensions"),
    (
        {"query": X.int()},
        TypeError,
        "query must be float32, bfloat16, float16 or float64, got int32",
    ),
    ({"key": X.double()}, TypeError, "key must be float32, got float64"),
    ({"value": X.half()}, TypeError, "value must be float32, got float16"),
    (
        {"key": X[..., :5]},
        ValueError,
        "key must have shape [B, Hk, T, K] = [1, 4, 6, 8], got [1, 4, 6, 5]",
    ),
    ({"value": X[:, :, :5]}, ValueError, "value must have shape [B, H, T, V] = [1, 4, 6, 8]"),
    ({"value": X.expand(2, -1, -1, -1)}, ValueError, "value must have shape"),
    ({"key": X[:, :3]}, ValueError, "key's heads must divide value's 4, got 3"),
    ({"query": X[:, :3]}, ValueError, "query's heads must divide value's 4 or be a multiple"),
    ({"key": X[:, :0]}, ValueError, "key must have at least one head"),
    ({"value": X[..., :0]}, ValueError, "value's last size must be from 1 to 1024, got 0"),
    ({"value": torch.zeros(1, 4, 6, 1025)}, ValueError, "from 1 to 1024, got 1025"),
    (
        {"query": X[:, :, :5], "is_causal": True},
        ValueError,
        "key's length, 6, in a causal call, got 5",
    ),
    ({"key": X.to("meta")}, ValueError, "key must be on query's device, cpu, got meta"),
    ({"key": [1.0]}, TypeError, "key must be a tensor, got list"),
    ({"key": None}, TypeError, "must be tensors, got None"),
    ({"feature_map": "gelu"}, ValueError, "feature_map must be 'elu', 'relu', 'identity' or"),
    ({"feature_map": 3}, TypeError, "feature_map must be a name or a callable, got 3"),
    ({"feature_map": "l2norm"}, ValueError, "pass normalize=False"),
    ({"eps": -1.0}, ValueError, "eps must be finite and not negative, got -1"),
    ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
    ({"key_padding_mask": torch.zeros(1, 6)}, TypeError, "must be bool, got float32"),
    ({"key_padding_mask": torch.zeros(6).bool()}, ValueError, "[B, T] = [1, 6], got [6]"),
    (
        {"key_padding_mask": torch.zeros(1, 5).bool(), "feature_map": torch.exp},
        ValueError,
        "[B, T] = [1, 6], got [1, 5]",
    ),
    ({"cu_seqlens": torch.tensor([0.0, 6.0])}, TypeError, "int32 or int64, got float32"),
    ({"cu_seqlens": torch.tensor([[0, 6]])}, ValueError, "must have shape [N + 1], got [1, 2]"),
    ({"cu_seqlens": torch.zeros(0).long()}, ValueError, "must have shape [N + 1], got [0]"),
    ({"cu_seqlens": torch.tensor([1, 6])}, ValueError, "must start at 0, got 1"),
    ({"cu_seqlens": torch.tensor([0, 4, 3])}, ValueError, "must not decrease, got 3 after 4"),
    ({"cu_seqlens": torch.tensor([0, 7])}, ValueError, "before the length, 6, got 7"),
    ({"cu_seqlens": torch.tensor([0, 5]), "query": X[:, :, :5]}, ValueError, "in a packed call"),
    ({"log_decay": X}, ValueError, "log_decay needs is_causal=True, got False"),
    ({"beta": X[..., 0], "normalize": False}, ValueError, "beta needs is_causal=True"),
    ({"beta": X[..., 0], "is_causal": True}, ValueError, "needs normalize=False, got True"),
    (
        {"log_decay": X.double(), "is_causal": True},
        TypeError,
        "log_decay must be float32, got float64",
    ),
    (
        {"log_decay": X[0, 0], "is_causal": True},
        ValueError,
        "[B, H, T] or [B, H, T, K], got [6, 8]",
    ),
    ({"log_decay": X[0, 0, 0], "is_causal": True}, ValueError, "shape [H] = [4], got [8]"),
    ({"log_decay": X[..., :1], "is_causal": True}, ValueError, "[1, 4, 6, 8], got [1, 4, 6, 1]"),
    (
        {"beta": X, "is_causal": True, "normalize": False},
        ValueError,
        "beta must have shape [B, H, T] = [1, 4, 6], got [1, 4, 6, 8]",
    ),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_arguments(changes, error, message, requires_grad):
    good = X.clone().requires_grad_(requires_grad)
    with pytest.raises(error, match=re.escape(message)):
        linattn.linear_attention(**({"query": good, "key": good, "value": good} | changes))


def test_packing_needs_a_batch_of_one():
    with pytest.raises(ValueError, match="needs a batch of 1, got 2"):
        linattn.linear_attention(*tokens((2, 1, 6, 8), "cpu"), cu_seqlens=torch.tensor([0, 6]))


BAD_STATES = [
    (lambda kv, z: kv, TypeError, "state must be a (kv, z) pair, got Tensor"),
    (lambda kv, z: (kv, None), ValueError, "got None for z"),
    (lambda kv, z: (kv.double(), z), TypeError, "state.kv must be float32"),
    (lambda kv, z: (kv[:1], z), ValueError, "[N, H, K, V] = [2, 2, 8, 8], got [1, 2, 8, 8]"),
    (lambda kv, z: (kv, z[..., :0]), ValueError, "state.z must have shape [N, H, K] = [2, 2, 8]"),
]
BAD_TO_CONTINUE = [
    (lambda kv, z: (kv.half(), z.half()), TypeError, "state.kv must be float32, got float16"),
]
BAD_IN_PLACE = [
    (lambda kv, z: (kv.half(), z), TypeError, "state.z must be float16, got float32"),
    (
        lambda kv, z: (kv[:1].expand_as(kv), z),
        ValueError,
        "state.kv is updated in place and must not overlap",
    ),
    (lambda kv, z: (kv, z.as_strided(z.shape, (2, 3, 1))), ValueError, "must not overlap itself"),
    (lambda kv, z: (kv, kv.flatten()[:32].view_as(z)), ValueError, "share memory with z"),
    (lambda kv, z: (kv, z.requires_grad_()), RuntimeError, "but z requires a gradient"),
    (torch.inference_mode()(lambda kv, z: (kv, z.clone())), ValueError, "made in inference mode"),
]


@pytest.mark.parametrize(
    ("call", "spoil", "error", "message"),
    [(linattn.linear_attention_with_state, *row) for row in BAD_STATES + BAD_TO_CONTINUE]
    + [(linattn.decode_step, *row) for row in BAD_STATES + BAD_IN_PLACE],
)
def test_bad_states_are_refused_and_left_alone(device, call, spoil, error, message):
    inputs = tokens((2, 2, 1, 8), device)
    state = random_state(*inputs[1:])
    before, version = state.clone(), state.kv._version
    with pytest.raises(error, match=re.escape(message)):
        call(*inputs, spoil(*state))
    assert all(map(torch.equal, state, before))
    assert state.kv._version == version


def test_decode_step_takes_no_gradient(device):
    query, key, value = tokens((1, 2, 2, 8), device)
    state = linattn.State.zeros(1, 2, 8, 8, device=device)
    token = [query[:, :, :1], key[:, :, :1].requires_grad_(), value[:, :, :1]]
    with pytest.raises(RuntimeError, match="but key requires a gradient"):
        linattn.decode_step(*token, state)
    assert not state.kv.any()
    with torch.no_grad():
        linattn.decode_step(*token, state)
    assert state.kv.any()


def test_other_derivatives_raise_rather_than_give_zero():
    query, key, value = (x.requires_grad_() for x in tokens((1, 1, 4, 8), "cpu"))
    out = linattn.linear_attention(query, key, value)
    (grad,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives are not supported"):
        (grad.sum() + key.sum()).backward()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(X, X)
        with pytest.raises(RuntimeError, match="but value has a tangent"):
            linattn.linear_attention(X, X, dual)


def three_calls():
    query, key, value = tokens((1, 2, 1, 8), "cpu")
    state = random_state(key, value)
    return [
        lambda **options: linattn.linear_attention(query, key, value, **options),
        lambda **options: linattn.linear_attention_with_state(query, key, value, **options)[0],
        lambda **options: linattn.decode_step(query, key, value, state.clone(), **options),
    ]


@pytest.mark.parametrize("name", ["scale", "eps"])
@pytest.mark.parametrize("which", range(3))
def test_a_tensor_for_a_float_is_refused_if_its_derivative_would_be_lost(name, which):
    attend = three_calls()[which]

    def loss(number):
        return attend(**{name: number}).sum()

    half = torch.tensor(0.5)
    parameter = torch.nn.Parameter(half.clone())
    for attempt in (
        lambda: loss(parameter),
        lambda: torch.func.grad(loss)(half),
        lambda: torch.func.grad(lambda x: torch.func.grad(lambda y: y * loss(x * 1))(half))(half),
        lambda: torch.func.jvp(loss, (half,), (half,)),
    ):
        with pytest.raises(TypeError, match=f"{name} is a constant, but got a tensor that needs"):
            attempt()
    for call in (loss, torch.vmap(loss)):
        with pytest.raises(TypeError, match=f"{name} must be one number"):
            call(torch.ones(3))
    assert loss(half) == loss(parameter.detach()) == torch.no_grad()(loss)(parameter) == loss(0.5)
    assert torch.func.grad(lambda y: y * loss(half * 1))(half) == loss(0.5)
