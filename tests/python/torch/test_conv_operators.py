"""The short convolution as PyTorch sees it, and what it refuses."""

import io
import re

import pytest
import torch
from contract import BF16, F32, F64, assert_within, random_mask, random_state, script, tokens
from conv_contract import operands
from torch._dynamo.testing import CompileCounterWithBackend

import linattn

OPS = torch.ops.linattn


def test_opcheck(device):
    inputs = [x.requires_grad_() for x in operands((1, 9, 4), 3, device, rows=2)]
    options = {"activation": "silu", "key_padding_mask": random_mask((1, 9), 0.3, device)}
    offsets, slots = torch.tensor([0, 4, 9], device=device), torch.tensor([1], device=device)
    token = [inputs[0].detach()[:, :1], *(x.detach().clone() for x in inputs[1:])]
    for op, arguments, keywords in (
        (OPS.causal_conv1d, inputs[:2], options),
        (OPS.causal_conv1d_with_state, inputs, options | {"cu_seqlens": offsets}),
        (OPS.causal_conv1d_step, token, {"slots": slots}),
    ):
        report = torch.library.opcheck(op.default, tuple(arguments), keywords)
        assert set(report.values()) == {"SUCCESS"}


def test_one_compilation_serves_every_length(device):
    def convolve(x, weight):
        return linattn.causal_conv1d(x.mT, weight, activation="silu")

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(convolve, backend=counter, fullgraph=True)
    for length in (64, 65, 200):
        leaves = [torch.randn(size, device=device) for size in ((2, 8, length), (8, 4))]
        leaves = [x.requires_grad_() for x in leaves]
        outs = compiled(*leaves), convolve(*leaves)
        results = [(out, *torch.autograd.grad(out.sum(), leaves)) for out in outs]
        assert all(map(torch.equal, *results))
    assert 1 <= counter.frame_count <= 2  # torch compiles the first length as a constant


def test_compiled_steps_update_the_pool(device):
    x, weight, bias, conv_pool = operands((2, 1, 8), 4, device, rows=3)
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


def test_export_with_a_dynamic_length():
    length = {1: torch.export.Dim("length", min=2)}
    example = tuple(operands((2, 9, 4), 3, "cpu"))
    file = io.BytesIO()
    program = torch.export.export(Convolve(), example, dynamic_shapes=(length, {}, {}, {}))
    torch.export.save(program, file)
    inputs = operands((2, 300, 4), 3, "cpu")
    assert all(map(torch.equal, torch.export.load(file).module()(*inputs), Convolve()(*inputs)))


def test_torchscript():
    inputs = operands((2, 9, 4), 3, "cpu")
    assert all(map(torch.equal, script(Convolve())(*inputs), Convolve()(*inputs)))


def test_vmap_and_per_sample_gradients(device):
    x, weight, bias, state = operands((3, 9, 4), 3, device, F64)

    def gradients(library):
        def loss(weight, x, state):
            results = library.causal_conv1d_with_state(
                x[None], weight, bias, state[None], activation="silu"
            )
            return sum(y.square().sum() for y in results)

        return torch.func.grad(loss, (0, 1, 2))

    together = torch.vmap(gradients(linattn), (None, 0, 0))(weight, x, state)
    alone = [gradients(linattn.reference)(weight, *row) for row in zip(x, state, strict=True)]
    for ours, expected in zip(together, zip(*alone, strict=True), strict=True):
        assert_within(ours, torch.stack(expected), 1e-10)

    mapped, plain = state.clone(), state.clone()
    step = torch.vmap(linattn.causal_conv1d_step, (0, None, None, 0))
    out = step(x[:, None, :1], weight, bias, mapped[:, None])
    assert torch.equal(out[:, 0], linattn.causal_conv1d_step(x[:, :1], weight, bias, plain))
    assert torch.equal(mapped, plain)


def test_autocast_lowers_x_and_a_step_still_updates_a_float32_state(device):
    x, weight, bias, state = operands((2, 1, 4), 3, device)
    with torch.autocast(device, BF16):
        out, final = linattn.causal_conv1d_with_state(x, weight, bias, state)
        assert torch.equal(linattn.causal_conv1d_step(x, weight, bias, state), out)
        assert linattn.causal_conv1d(x, weight.half()).dtype == BF16
        with pytest.raises(TypeError, match="state must be bfloat16 or float32, got float16"):
            linattn.causal_conv1d_step(x, weight, bias, state.half())
    assert (out.dtype, final.dtype, state.dtype) == (BF16, BF16, F32)
    assert torch.equal(state.to(BF16), final)


X, WEIGHT, BIAS, STATE = operands((2, 1, 4), 3, "cpu")
BAD_ARGUMENTS = [
    ({"x": X[0]}, ValueError, "x must have 3 dimensions, [B, T, C], got shape [1, 4]"),
    ({"x": X.int()}, TypeError, "x must be float32, bfloat16, float16 or float64, got int32"),
    ({"weight": None}, TypeError, "x and weight must be tensors, got None"),
    ({"weight": WEIGHT[:, None]}, ValueError, "weight must have 2 dimensions, [C, W]"),
    ({"weight": WEIGHT.T}, ValueError, "weight must have shape [C, W] = [4, 4], got [3, 4]"),
    ({"weight": WEIGHT[:, :0]}, ValueError, "weight's last size must be from 1 to 8, got 0"),
    ({"weight": WEIGHT.repeat(1, 3)}, ValueError, "must be from 1 to 8, got 9"),
    ({"weight": WEIGHT.half()}, TypeError, "weight must be float32, got float16"),
    ({"weight": WEIGHT.to("meta")}, ValueError, "weight must be on x's device, cpu, got meta"),
    ({"bias": BIAS[:1]}, ValueError, "bias must have shape [C] = [4], got [1]"),
    ({"bias": BIAS.double()}, TypeError, "bias must be float32, got float64"),
    ({"state": STATE.mT}, ValueError, "[N, C, W - 1] = [2, 4, 2], got [2, 2, 4]"),
    ({"state": STATE.half()}, TypeError, "state must be float32, got float16"),
    ({"activation": "gelu"}, ValueError, "activation must be None or 'silu', got 'gelu'"),
    ({"key_padding_mask": X[..., 0]}, TypeError, "(True = ignore) must be bool, got float32"),
    ({"key_padding_mask": X[0] > 0}, ValueError, "key_padding_mask must have shape [B, T]"),
]
WHOLE = [({"cu_seqlens": torch.tensor([0, 1])}, ValueError, "cu_seqlens needs a batch of 1")]
IN_PLACE = [
    ({"x": X.repeat(1, 2, 1)}, ValueError, "causal_conv1d_step takes one token, got x of length 2"),
    ({"state": None}, ValueError, "state must be a tensor, got None"),
    ({"state": STATE[:1].expand_as(STATE)}, ValueError, "must not overlap itself"),
    ({"bias": STATE.flatten()[:4]}, ValueError, "must not share memory with bias"),
    ({"weight": WEIGHT.clone().requires_grad_()}, RuntimeError, "but weight requires a gradient"),
]


@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [(linattn.causal_conv1d_with_state, *row) for row in BAD_ARGUMENTS + WHOLE]
    + [(linattn.causal_conv1d_step, *row) for row in BAD_ARGUMENTS + IN_PLACE],
)
def test_bad_arguments_are_refused_and_change_nothing(call, changes, error, message):
    before = STATE.clone()
    with pytest.raises(error, match=re.escape(message)):
        call(**{"x": X, "weight": WEIGHT, "bias": BIAS, "state": STATE} | changes)
    assert torch.equal(STATE, before)
