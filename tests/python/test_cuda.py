"""Streams, graphs and devices, and the small calls that compute-sanitizer watches."""

import pytest
import torch
from contract import (
    BF16,
    F16,
    F32,
    check,
    check_decode,
    gates,
    random_mask,
    random_state,
    short,
    tokens,
)

import linattn

single_and_half = pytest.mark.parametrize("dtype", [F32, BF16], ids=short)


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    return device


def attend_and_differentiate(inputs, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = linattn.linear_attention(*leaves, is_causal=True, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[2])


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(F32, 20), (BF16, 48), (BF16, 128), (F16, 64), (F16, 72), (BF16, 153)],
    ids=short,
)
def test_every_kernel(device, dtype, size):
    inputs = tokens((1, 1, 800, size), device, dtype)
    options = {
        "key_padding_mask": random_mask((1, 800), 0.2, device),
        "cu_seqlens": torch.tensor([0, 9, 790], device=device),
    }
    check(inputs, random_state(*inputs[1:], rows=2), **options)
    check([x[:, :, :70] for x in inputs], is_causal=False)
    check_decode([x[:, :, :2] for x in inputs], random_state(*inputs[1:]))


@pytest.mark.parametrize(
    ("rule", "dtype", "size"),
    [
        ("token", BF16, 48),
        ("token", F16, 128),
        ("channel", F32, 20),
        ("delta+token", BF16, 20),
        ("channel", BF16, 72),
        ("delta+channel", F16, 40),
        ("delta+token", F32, 24),
    ],
    ids=short,
)
def test_every_kernel_with_gates(device, rule, dtype, size):
    inputs = tokens((1, 1, 600, size), device, dtype)
    options = gates(rule, inputs, strength=0.01)
    state = random_state(*inputs[1:], rows=2, normalize="beta" not in options)
    check(inputs, state, cu_seqlens=torch.tensor([0, 9, 590], device=device), **options)
    few = [x[:, :, :2] for x in inputs]
    check_decode(few, state.select([0]), **gates(rule, few))


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 256), (F16, 264), (F32, 200)], ids=short)
def test_every_kernel_on_wide_heads(device, dtype, size):
    inputs = tokens((1, 1, 70, size), device, dtype)
    check(inputs, is_causal=True, normalize=False)
    check(inputs, is_causal=True, **gates("delta+channel", inputs))


def test_a_single_token_may_have_any_stride(device):
    inputs = tokens((1, 2, 1, 64), device, BF16)
    odd = [x.as_strided(x.shape, (128, 64, 3, 1)) for x in inputs]
    assert all(map(torch.equal, attend_and_differentiate(odd), attend_and_differentiate(inputs)))


@single_and_half
def test_a_side_stream(gpu, dtype):
    inputs = tokens((1, 2, 700, 64), gpu, dtype)
    expected = attend_and_differentiate(inputs)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
        results = attend_and_differentiate(
            [to.copy_(x) for to, x in zip(late, inputs, strict=True)]
        )
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


@single_and_half
def test_a_graph_replays_on_new_inputs_and_offsets(gpu, dtype):
    inputs = tokens((1, 2, 900, 64), gpu, dtype)
    offsets = torch.tensor([0, 100, 900], device=gpu)
    graph, results = captured(lambda: attend_and_differentiate(inputs, cu_seqlens=offsets))
    for x in inputs:
        x.normal_()
    offsets.copy_(torch.tensor([0, 700, 811]))
    graph.replay()
    assert all(map(torch.equal, results, attend_and_differentiate(inputs, cu_seqlens=offsets)))


@single_and_half
def test_a_graph_of_decode_steps(gpu, dtype):
    token = tokens((2, 2, 1, 64), gpu, dtype)
    state = random_state(*token[1:])
    graph, out = captured(lambda: linattn.decode_step(*token, state))
    eager = state.clone()
    for _ in range(3):
        for x in token:
            x.normal_()
        graph.replay()
        assert torch.equal(out, linattn.decode_step(*token, eager))
    assert all(map(torch.equal, state, eager))


def test_nothing_waits_for_the_gpu(gpu):
    inputs = tokens((1, 2, 700, 64), gpu, BF16, heads=(2, 1))
    offsets = torch.tensor([0, 5, 700], device=gpu)
    attend_and_differentiate(inputs, cu_seqlens=offsets)  # loads the kernels
    torch.cuda._sleep(1_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    attend_and_differentiate(inputs, cu_seqlens=offsets)
    assert not slept.query()


def test_a_device_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(tokens((1, 2, 70, 64), "cuda:1", BF16), is_causal=True)
