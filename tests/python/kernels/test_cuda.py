"""Strides, streams, graphs and devices on CUDA."""

import pytest
import torch
from contract import (
    BF16,
    captured,
    random_mask,
    random_state,
    single_and_half,
    tokens,
)
from descriptions import CONV, window
from descriptions.arguments import as_leaves, floating, tensors
from descriptions.attention import check
from descriptions.scans import every_scan

import linattn


def attend_and_differentiate(inputs, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = linattn.linear_attention(*leaves, is_causal=True, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[2])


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


def test_a_graph_replays_the_convolution_on_new_offsets(gpu):
    leaves = [*tensors(CONV.draw(gpu, (1, 900), BF16, channels=64)).values()][:3]
    offsets = torch.tensor([0, 100, 900], device=gpu)

    def convolve():
        own = [x.detach().requires_grad_() for x in leaves]
        out = linattn.causal_conv1d(*own, activation="silu", cu_seqlens=offsets)
        return out.detach(), *torch.autograd.grad(out, own, out.detach())

    graph, results = captured(convolve)
    offsets.copy_(torch.tensor([0, 700, 811]))
    graph.replay()
    assert all(map(torch.equal, results, convolve()))


@every_scan
def test_a_graph_replays_a_scan_on_new_offsets(gpu, op):
    inputs = op.draw(gpu, (1, 900), BF16, rows=2, channels=64)
    offsets = torch.tensor([0, 100, 900], device=gpu)

    def scan():
        own = as_leaves(inputs)
        out, _ = op.call(own | {"cu_seqlens": offsets})
        return out.detach(), *torch.autograd.grad(out, [*floating(own).values()], out.detach())

    graph, results = captured(scan)
    offsets.copy_(torch.tensor([0, 700, 811]))
    graph.replay()
    assert all(map(torch.equal, results, scan()))


@single_and_half
def test_a_graph_replays_the_window_on_a_new_mask_and_offsets(gpu, dtype):
    inputs, mask = tokens((1, 2, 900, 64), gpu, dtype), random_mask((1, 900), 0.2, gpu)
    offsets = torch.tensor([0, 100, 900], device=gpu)

    def attend():
        own = [x.detach().requires_grad_() for x in inputs]
        options = {"window": 64, "sinks": 4, "key_padding_mask": mask, "cu_seqlens": offsets}
        out = linattn.windowed_attention(*own, **options)
        return out.detach(), *torch.autograd.grad(out, own, out.detach())

    graph, results = captured(attend)
    offsets.copy_(torch.tensor([0, 700, 811]))
    mask.copy_(random_mask((1, 900), 0.5, gpu))
    graph.replay()
    assert all(map(torch.equal, results, attend()))


def test_a_graph_of_windowed_steps_follows_new_slots(gpu):
    token, slots = tokens((2, 2, 1, 64), gpu, BF16), torch.tensor([0, 1], device=gpu)
    options = {"window": 8, "sinks": 2}
    pool = window.used_state(token, [0, 5, 20], **options)
    graph, out = captured(
        lambda: linattn.windowed_decode_step(*token, pool, slots=slots, **options)
    )
    eager = pool.clone()
    for rows in ([2, -1], [1, 3]):  # 3 is outside the pool
        slots.copy_(torch.tensor(rows))
        graph.replay()
        expected = linattn.windowed_decode_step(*token, eager, slots=slots, **options)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert all(map(torch.equal, pool, eager))


def test_a_graph_of_steps_follows_new_slots(gpu):
    x, weight, bias, conv_pool = tensors(CONV.draw(gpu, (2, 1), rows=3, channels=64)).values()
    pool = [conv_pool, *random_state(*tokens((3, 1, 1, 64), gpu)[1:])]
    slots = torch.tensor([0, 1], device=gpu)

    def step(conv_pool, *state):
        y = linattn.causal_conv1d_step(x, weight, bias, conv_pool, slots=slots)[:, None]
        return linattn.decode_step(y, y, y, state, slots=slots)

    graph, out = captured(lambda: step(*pool))
    eager = [x.clone() for x in pool]
    for rows in ([2, -1], [1, 3]):  # 3 is outside the pool
        slots.copy_(torch.tensor(rows))
        graph.replay()
        torch.testing.assert_close(out, step(*eager), rtol=0, atol=0, equal_nan=True)
        assert not out[1].any() if rows[1] < 0 else out[1].isnan().all()
    assert all(map(torch.equal, pool, eager))


def test_a_wrong_float_mask_gives_nan_in_its_row(gpu):
    layer = linattn.nn.MultiheadLinearAttention(8, 2, batch_first=True, device=gpu)
    x, mask = torch.randn(2, 5, 8, device=gpu), torch.zeros(2, 5, device=gpu)
    mask[0, 0], mask[1, 0] = -torch.inf, 1
    out, _ = layer(x, x, x, key_padding_mask=mask)
    assert torch.equal(out[0], layer(x, x, x, key_padding_mask=mask != 0)[0][0])
    assert out[1].isnan().all()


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
