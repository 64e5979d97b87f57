"""The operators as PyTorch sees them."""

import pytest
import torch
from contract import BF16, F32, GATES, assert_within, gates, random_state, tokens
from torch._dynamo.testing import CompileCounterWithBackend

import linattn

OPS = torch.ops.linattn


def test_the_public_schemas_stay_as_released():
    tensors = "Tensor query, Tensor key, Tensor value"
    options = (
        'str feature_map="elu", bool normalize=True, float eps=9.9999999999999995e-07, '
        "float? scale=None, Tensor? key_padding_mask=None"
    )
    gates = "Tensor? log_decay=None, Tensor? beta=None"
    rest = f"{options}, Tensor? cu_seqlens=None, {gates}"
    for name, schema in {
        "linear_attention": f"({tensors}, bool is_causal=False, {rest}) -> Tensor",
        "linear_attention_with_state": (
            f"({tensors}, Tensor? kv=None, Tensor? z=None, {rest}) -> (Tensor, Tensor, Tensor)"
        ),
        "decode_step": (
            f"({tensors}, Tensor(a!) kv, Tensor(b!) z, {options}, {gates}, Tensor? slots=None) "
            "-> Tensor"
        ),
    }.items():
        assert str(getattr(OPS, name).default._schema) == f"linattn::{name}{schema}"


@pytest.mark.parametrize("rule", ["plain", "constant", "delta+channel"])
def test_opcheck(device, rule):
    normalize = not rule.startswith("delta")
    inputs = tokens((1, 2, 9, 4), device, heads=(4, 1), value_dim=3)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs]
    state = [x.requires_grad_() for x in random_state(*inputs[1:], rows=2, normalize=normalize)]
    options = {"normalize": normalize, "key_padding_mask": torch.rand(1, 9, device=device) < 0.3}
    options |= gates(rule, inputs)
    for name in GATES & options.keys():
        options[name].requires_grad_()
    packed = options | {"cu_seqlens": torch.tensor([0, 4, 9], device=device)}
    token = [x.detach()[:, :, :1] for x in inputs] + [x.detach()[:1].clone() for x in state]
    for op, arguments, keywords in (
        (OPS.linear_attention, [*inputs, rule != "plain"], options),
        (OPS.linear_attention_with_state, inputs + state, packed),
        (OPS.decode_step, token, gates(rule, token[:3])),
    ):
        report = torch.library.opcheck(op.default, tuple(arguments), keywords)
        assert set(report.values()) == {"SUCCESS"}


def test_one_compilation_serves_every_length(device):
    def attend(qkv):
        return linattn.linear_attention(*(x.transpose(1, 2) for x in qkv.unbind(2)), is_causal=True)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in (64, 65, 200):
        qkv = torch.randn(2, length, 3, 2, 16, device=device, requires_grad=True)
        results = [
            (out, *torch.autograd.grad(out.sum(), qkv)) for out in (compiled(qkv), attend(qkv))
        ]
        assert all(map(torch.equal, *results))
    assert 1 <= counter.frame_count <= 2  # torch compiles the first length as a constant


def test_decode_step_bumps_both_versions(device):
    for normalize in (True, False):
        state = linattn.State.zeros(1, 2, 8, 8, normalize=normalize, device=device)
        versions = [x._version for x in state]
        linattn.decode_step(*tokens((1, 2, 1, 8), device), state, normalize=normalize)
        assert all(x._version > version for x, version in zip(state, versions, strict=True))


def allocated_bytes(call):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        result = call()
    return result, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def test_only_the_output_is_allocated():
    inputs = [x.transpose(1, 2) for x in tokens((2, 50, 4, 16), "cpu")]
    out, size = allocated_bytes(lambda: linattn.linear_attention(*inputs, is_causal=True))
    assert size == out.nbytes
    state = random_state(*inputs[1:])
    out, size = allocated_bytes(lambda: linattn.decode_step(*(x[:, :, :1] for x in inputs), state))
    assert size == out.nbytes


def test_a_gradient_through_the_state_alone(device):
    def key_grad(library):
        torch.manual_seed(0)
        inputs = [x.requires_grad_() for x in tokens((1, 2, 9, 4), device)]
        state = library.linear_attention_with_state(*inputs)[1]
        return torch.autograd.grad(state.z.square().sum(), inputs[1])[0]

    assert_within(key_grad(linattn), key_grad(linattn.reference), 1e-5)


def test_autocast_lowers_the_tokens_but_not_the_state(device):
    inputs = tokens((1, 2, 1, 16), device)
    with torch.autocast(device, BF16):
        out, state = linattn.linear_attention_with_state(*inputs)
        assert linattn.decode_step(*inputs, state).dtype == BF16
    assert (out.dtype, state.kv.dtype, state.z.dtype) == (BF16, F32, F32)
