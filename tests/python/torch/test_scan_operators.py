"""The diagonal scans as PyTorch sees them, and what they refuse."""

import io
import re

import pytest
import torch
from contract import BF16, F32, F64, assert_within, random_mask
from scan_contract import SCANS, call, every_scan, on_tokens, operands, step, values_of, without
from torch._dynamo.testing import CompileCounterWithBackend

import linattn


def first_token(inputs):
    return on_tokens(lambda x: x[:, :1], {key: x.detach().clone() for key, x in inputs.items()})


@every_scan
def test_opcheck(device, name):
    drawn = operands(name, (1, 9, 4), device, rows=2)
    inputs = {key: x.requires_grad_() for key, x in drawn.items()}
    offsets, slots = torch.tensor([0, 4, 9], device=device), torch.tensor([1], device=device)
    for suffix, given in {
        "": without(inputs, "state") | {"key_padding_mask": random_mask((1, 9), 0.3, device)},
        "_with_state": inputs | {"cu_seqlens": offsets},
        "_step": first_token(inputs) | {"slots": slots},
    }.items():
        op = getattr(torch.ops.linattn, name + suffix).default
        positional = [x.name for x in op._schema.arguments if x.name in inputs and x.name in given]
        arguments = tuple(given[key] for key in positional)
        report = torch.library.opcheck(op, arguments, without(given, *positional))
        assert set(report.values()) == {"SUCCESS"}


@every_scan
def test_one_compilation_serves_every_length(device, name):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, backend=counter, fullgraph=True)
    for length in (64, 65, 200):
        leaves = {k: x.requires_grad_() for k, x in operands(name, (2, length, 8), device).items()}
        results = [
            (out, state, *torch.autograd.grad(out.sum() + state.sum(), list(leaves.values())))
            for out, state in (compiled(name, leaves), call(name, leaves))
        ]
        assert all(map(torch.equal, *results))
    assert 1 <= counter.frame_count <= 2  # torch compiles the first length as a constant


@every_scan
def test_a_compiled_step_updates_the_pool(device, name):
    inputs = operands(name, (2, 1, 8), device, rows=3)
    eager, before = first_token(inputs), inputs["state"].clone()
    slots = torch.tensor([2, 0], device=device)
    out = torch.compile(step, backend="aot_eager", fullgraph=True)(name, inputs, slots=slots)
    assert torch.equal(out, step(name, eager, slots=slots))
    assert torch.equal(inputs["state"], eager["state"])
    assert not torch.equal(inputs["state"], before)


@every_scan
def test_export_with_a_dynamic_length(name):
    class Scan(torch.nn.Module):
        def forward(self, inputs):
            return call(name, inputs)

    example, length = operands(name, (2, 9, 4), "cpu"), torch.export.Dim("length", min=2)
    shapes = on_tokens(lambda _: {1: length}, {key: {} for key in example})
    file = io.BytesIO()
    torch.export.save(torch.export.export(Scan(), (example,), dynamic_shapes=(shapes,)), file)
    inputs = operands(name, (2, 300, 4), "cpu")
    assert all(map(torch.equal, torch.export.load(file).module()(inputs), call(name, inputs)))


@every_scan
def test_vmap_and_per_sample_gradients(device, name):
    inputs = operands(name, (3, 9, 4), device, F64)
    samples = {key: x[:, None] for key, x in inputs.items() if key == "state" or x.dim() > 2}
    weights = without(inputs, *samples)

    def gradients(library):
        def loss(weights, sample):
            return sum(x.square().sum() for x in call(name, weights | sample, library))

        both = torch.func.grad(loss, (0, 1))
        return lambda sample: dict.__or__(*both(weights, sample))

    together = torch.vmap(gradients(linattn.models))(samples)
    for row in range(3):
        alone = gradients(linattn.reference)({key: x[row] for key, x in samples.items()})
        for key, expected in alone.items():
            assert_within(together[key][row], expected, 1e-10, key)

    mapped, plain = first_token(inputs), first_token(inputs)
    out = torch.vmap(lambda x: step(name, weights | x))({k: mapped[k][:, None] for k in samples})
    assert torch.equal(out[:, 0], step(name, plain))
    assert torch.equal(mapped["state"], plain["state"])


@every_scan
def test_autocast_lowers_only_the_values(device, name):
    inputs = operands(name, (2, 1, 4), device)
    lowered = {key: x.to(BF16) if x is values_of(inputs) else x for key, x in inputs.items()}
    expected = call(name, lowered)
    with torch.autocast(device, BF16):
        results = call(name, inputs)
        assert torch.equal(step(name, inputs), expected[0])
    assert [x.dtype for x in results] == [BF16, F32]
    assert all(map(torch.equal, results, expected))
    assert torch.equal(inputs["state"], expected[1])


def test_a_second_derivative_is_refused():
    x, g = (x.requires_grad_() for x in torch.randn(2, 1, 5, 3))
    out = linattn.models.gated_scan(x, g)[0]
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(out.square().sum(), g, create_graph=True)[0].sum().backward()


GOOD = {name: operands(name, (2, 1, 6), "cpu") for name in SCANS}
X, A, B, STATE = (GOOD["selective_scan"][key] for key in ("x", "A", "B", "state"))
BAD_ARGUMENTS = {
    "selective_scan": [
        ({"x": X[0]}, ValueError, "x must have 3 dimensions, [B, T, C], got shape [1, 6]"),
        ({"x": X.int()}, TypeError, "x must be float32, bfloat16, float16 or float64, got int32"),
        ({"dt": X[..., :1]}, ValueError, "dt must have shape [B, T, C] = [2, 1, 6]"),
        ({"z": X[:1]}, ValueError, "z must have shape [B, T, C] = [2, 1, 6]"),
        ({"A": A[:, 0]}, ValueError, "A must have 2 dimensions, [C, S]"),
        ({"A": A.repeat(1, 33)}, ValueError, "A's last size must be from 1 to 128, got 132"),
        ({"A": A.cfloat()}, TypeError, "A must be float32, bfloat16, float16 or float64"),
        ({"A": A.to("meta")}, ValueError, "A must be on x's device, cpu, got meta"),
        ({"B": B[:, :, 0]}, ValueError, "B must have 4 dimensions, [B, T, groups, S]"),
        ({"C": B[..., :2]}, ValueError, "C must have shape [B, T, groups, S] = [2, 1, 1, 4]"),
        (dict.fromkeys("BC", B.repeat(1, 1, 4, 1)), ValueError, "divide x's 6 channels, got 4"),
        ({"D": A}, ValueError, "D must have shape [C] = [6]"),
        ({"dt_limit": (1.0, 0.5)}, ValueError, "dt's limits must be in order, got 1 and 0.5"),
        ({"dt_limit": 1.0}, TypeError, "dt_limit must be two numbers, got 1.0"),
        ({"state": STATE.mT}, ValueError, "[N, C, S] = [2, 6, 4], got [2, 4, 6]"),
    ],
    "gated_scan": [
        ({"g": X[0, 0]}, ValueError, "g must have shape [B, T, C] = [2, 1, 6], got [6]"),
        ({"g": None}, TypeError, "x and g must be tensors, got None"),
        ({"state": STATE}, ValueError, "state must have shape [N, C] = [2, 6]"),
        ({"key_padding_mask": X[..., 0]}, TypeError, "(True = ignore) must be bool, got float32"),
    ],
    "rwkv4": [
        ({"k": X[:1]}, ValueError, "k must have shape [B, T, C] = [2, 1, 6]"),
        ({"w": X}, ValueError, "w must have shape [C] = [6]"),
        ({"state": STATE}, ValueError, "state must have shape [N, 3, C] = [2, 3, 6]"),
    ],
}
IN_PLACE = [
    (
        {"x": X.repeat(1, 2, 1)},
        ValueError,
        "selective_scan_step takes one token, got x of length 2",
    ),
    ({"state": STATE.half()}, TypeError, "state must be float32, got float16"),
    ({"state": STATE[:1].expand_as(STATE)}, ValueError, "must not overlap itself"),
    ({"A": STATE[0]}, ValueError, "must not share memory with A"),
    ({"A": A.clone().requires_grad_()}, RuntimeError, "but A requires a gradient"),
    ({"slots": torch.tensor([1, 1])}, ValueError, "slots"),
    ({"slots": torch.tensor([0, 2])}, ValueError, "slots"),
]


@pytest.mark.parametrize(
    ("run", "name", "changes", "error", "message"),
    [(run, n, *row) for run in (call, step) for n, rows in BAD_ARGUMENTS.items() for row in rows]
    + [(step, "selective_scan", *row) for row in IN_PLACE],
)
def test_bad_arguments_are_refused_and_change_nothing(run, name, changes, error, message):
    before = GOOD[name]["state"].clone()
    with pytest.raises(error, match=re.escape(message)):
        run(name, GOOD[name] | changes)
    assert torch.equal(GOOD[name]["state"], before)
