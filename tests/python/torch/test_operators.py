"""What attention and the convolution have under PyTorch, beyond the shared tests."""

import pytest
import torch
from contract import BF16, random_state, script, tokens
from descriptions import CONV
from descriptions.arguments import tensors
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
            f"({tensors}, Tensor(a!) kv, Tensor(b!) z, {options}, {gates}, Tensor? slots=None, "
            "Tensor? cu_seqlens=None, Tensor? read_slots=None, Tensor? snapshot_at=None, "
            "Tensor? snapshot_slots=None, Tensor? accepted=None, bool dry_run=False) -> Tensor"
        ),
    }.items():
        assert str(getattr(OPS, name).default._schema) == f"linattn::{name}{schema}"


@pytest.mark.extended
def test_inductor_takes_the_slices_of_one_projection_at_every_length(device):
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


@pytest.mark.extended
def test_inductor_updates_the_pools_of_two_operators(device):
    x, weight, bias, conv_pool = tensors(CONV.draw(device, (2, 1), rows=3)).values()
    state = random_state(*tokens((3, 1, 1, 8), device)[1:])
    slots = torch.tensor([2, 0], device=device)

    def step(conv_pool, kv, z):
        y = linattn.causal_conv1d_step(x, weight, bias, conv_pool, slots=slots)[:, None]
        return linattn.decode_step(y, y, y, (kv.mT, z), slots=slots)

    pools = [[x.clone() for x in (conv_pool, *state)] for _ in range(2)]
    assert torch.equal(torch.compile(step, fullgraph=True)(*pools[0]), step(*pools[1]))
    assert all(map(torch.equal, *pools))
    assert not torch.equal(pools[0][0], conv_pool)


class Convolve(torch.nn.Module):
    def forward(self, x, weight, bias, state):
        out, state = linattn.causal_conv1d_with_state(x, weight, bias, state, activation="silu")
        last = linattn.causal_conv1d_step(x[:, :1], weight, None, state)
        return out + last + linattn.causal_conv1d(x, weight), state


def test_the_convolution_in_torchscript():
    inputs = tensors(CONV.draw("cpu", (2, 9), channels=4, taps=3)).values()
    assert all(map(torch.equal, script(Convolve())(*inputs), Convolve()(*inputs)))


def test_autocast_converts_the_convolutions_weight_but_not_its_state(device):
    x, weight, bias, state = tensors(CONV.draw(device, (2, 1), channels=4, taps=3)).values()
    with torch.autocast(device, BF16):
        assert linattn.causal_conv1d(x, weight.half()).dtype == BF16
        linattn.causal_conv1d_step(x, weight, bias, pool := state.half())
    assert torch.equal(pool[:, :, -1], x[:, 0].to(BF16).half())  # and not a copy's
