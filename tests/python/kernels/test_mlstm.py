"""The mLSTM's own kernels, and its extremes. It also has the shared tests, outside the emulator."""

import math

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_equal, assert_within, random_mask, short
from descriptions import MLSTM
from descriptions.arguments import for_reference, in_form, on_state, parts, without
from serving import Request, check_step
from torch.nn.functional import logsigmoid

import linattn

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

OPS = torch.ops.linattn
REQUESTS = [
    Request(70, 0, read=5, snapshot=(37, 5)),
    Request(1, 1, read=-1),
    Request(3, -1),
    Request(0, 2, read=4, snapshot=(0, 3)),
]


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (F64, {"query_heads": 4, "key_heads": 1, "value_dim": 5}),
        (F32, {"value_dim": 40}),
        (F16, {"value_dim": 3, "wide": ["f"]}),
        (BF16, {"key_dim": 64, "value_dim": 72}),
    ],
    ids=short,
)
def test_packed_and_padded_sequences(device, dtype, sizes):
    inputs = MLSTM.draw(device, (1, 90), dtype, rows=3, **sizes)
    mask, offsets = random_mask((1, 90), 0.2, device), torch.tensor([0, 3, 3, 85], device=device)
    inputs = MLSTM.with_nans(inputs, mask | (torch.arange(90, device=device) >= 85))
    MLSTM.check(inputs | {"key_padding_mask": mask, "cu_seqlens": offsets})


@pytest.mark.parametrize("is_invariant", [False, True])
def test_serving(device, is_invariant):
    """An invariant step on the CPU widens z, as a GPU's long step does."""
    with linattn.batch_invariant() if is_invariant else torch.no_grad():
        check_serving(device)


def check_serving(device):
    inputs = MLSTM.draw(device, (1, 77), BF16, rows=6)
    check_step(MLSTM, inputs, REQUESTS)
    drafts = [Request(12, 0), Request(2, 1)]
    check_step(MLSTM, MLSTM.cut(inputs, slice(15)), drafts, dry_run=True)
    check_step(MLSTM, MLSTM.cut(inputs, slice(15)), [x._replace(accepted=2) for x in drafts])


def test_an_invariant_call_has_the_bits_of_steps_cut_at_64_tokens(device):
    inputs = MLSTM.draw(device, (1, 129), BF16, heads=1)
    inputs["f"] += 5  # so that m is carried across the cuts
    with linattn.batch_invariant():
        whole = MLSTM.results(inputs)
        outs = [MLSTM.step(MLSTM.cut(inputs, slice(t, t + 64))) for t in (0, 64, 128)]
    assert_equal({"out": torch.cat(outs, 1)} | parts(inputs["state"]), whole)


def stabilizers(i, f, m):
    """Every token's m in closed form, and the summed log forget gates."""
    total = logsigmoid(f).cumsum(1)
    return total + torch.maximum((i - total).cummax(1).values, m[:, None]), total


@pytest.mark.parametrize("dtype", [F32, F64], ids=short)
def test_the_gates_of_more_tokens_than_a_block_takes_at_once(device, dtype):
    """The second head's m is its first token's i for thousands of tokens."""
    i, f = torch.randn(2, 1, 2200, 2, dtype=dtype)
    i[0, 0, 1], f[0, :, 1] = 9, 8
    drawn = i, f, torch.randn(1, 2, dtype=dtype)
    exact = i, f, first = [x.double().requires_grad_() for x in drawn]
    m = stabilizers(i, f, first)[0]
    fall = (torch.cat([first[:, None], m[:, :-1]], 1) - m).detach()
    expected = [m, logsigmoid(f) + fall, (i - m.detach()).exp(), m[:, -1]]
    given = [x.detach().to(device).requires_grad_() for x in drawn]
    actual = list(OPS.mlstm_gates_with_state(*given))
    upstream = [torch.randn_like(x) for x in actual]
    expected += torch.autograd.grad(expected, exact, [x.cpu().double() for x in upstream])
    actual += torch.autograd.grad(actual, given, upstream)
    for n, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert_within(x, y, BOUNDS[dtype], f"result {n}")


@pytest.mark.beyond_emulation
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_100_000_tokens(device, dtype):
    """Some queries against all their keys, with memories of 8, 400 and 160,000 tokens."""
    times = torch.tensor([5000, 65_535, 65_536, 99_999])
    inputs = without(MLSTM.draw(device, (1, 100_000), dtype, heads=3, key_dim=8), "state")
    inputs["f"] += torch.tensor([0, 4, 10], device=device)
    inputs["i"][..., 2] += 100
    q, k, v, i, f = for_reference(inputs).values()
    m, total = stabilizers(i, f, i.new_zeros(1, 3))
    logs = (i - total)[0] + (total - m)[0, times, None]
    logs[torch.arange(100_000) > times[:, None]] = -math.inf
    scores = logs.exp() * torch.einsum("thk,shk->tsh", q[0, times], k[0]) / 8**0.5
    divisors = torch.maximum(scores.sum(1), (-m[0, times]).exp()) + 1e-6
    expected = torch.einsum("tsh,shv->thv", scores, v[0]) / divisors[..., None]
    out = MLSTM.call(inputs)[0][0, times]
    for head in range(3):
        assert_within(out[:, head], expected[:, head], BOUNDS[dtype], f"head {head}")


EXTREMES = {
    "nothing is written": {"i": -math.inf},
    "nothing is forgotten": {"f": math.inf},
    "all is forgotten": {"f": -math.inf},
    "the state is emptied": {"i": -math.inf, "f": -math.inf},
    "both are masked by a number": {"i": -1e30, "f": -1e30},
    "large": {"i": 100, "f": 100},
    "small": {"i": -100, "f": -100},
    "huge": {"i": 1000, "f": -1000},
}


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize(
    "dtype", [BF16, pytest.param(F32, marks=pytest.mark.beyond_emulation)], ids=short
)
def test_extreme_gates_at_some_tokens(device, dtype, name):
    inputs = in_form(MLSTM.draw(device, (1, 70), dtype), "stateless")
    for gate, value in EXTREMES[name].items():
        inputs[gate][:, [0, 30, 31, 63]] = value
    # Beside a large write the others vanish, and with them the gradients of the gates and of q.
    MLSTM.check(inputs, norm=lambda name, norm_of, *_: max(norm_of(name), norm_of("dv")))
    out, state = MLSTM.call(MLSTM.cut(inputs, slice(32)) | {"state": None})
    assert all(x.isfinite().all() for x in state)
    out = MLSTM.step(MLSTM.cut(inputs, slice(32, 36)) | {"state": state})
    expected = MLSTM.call(for_reference(inputs), MLSTM.reference)[0]
    assert_within(out, expected[:, 32:36], BOUNDS[dtype])


@pytest.mark.beyond_emulation
@pytest.mark.parametrize("level", [-50, 100, 3000])
def test_the_level_of_the_input_gate_costs_no_accuracy(device, level):
    """The state is not compared, since m's last bit at 3,000 scales it by 2e-4."""
    inputs = in_form(MLSTM.draw(device, (1, 150)), "stateless")
    inputs["i"] += level
    MLSTM.check(inputs)


@pytest.mark.beyond_emulation
def test_the_forget_gates_gradient_while_m_sinks_for_many_memories(device):
    """At xLSTM's initial biases, m takes thousands of tokens to sink from 0 to the input gates."""
    q, k, v, upstream = torch.randn(4, 1, 4096, 6, 32).to(device, BF16)
    i, f = torch.randn(2, 1, 4096, 6).to(device)
    inputs = {"q": q, "k": k, "v": v, "i": i - 10, "f": f + 6}
    actual, expected = (
        MLSTM.evaluate(x, lambda _, out: upstream.to(out))["df"]
        for x in (inputs, for_reference(inputs))
    )
    for head in range(6):
        assert_within(actual[..., head], expected[..., head], BOUNDS[BF16], f"head {head}")


@pytest.mark.beyond_emulation
def test_a_state_may_have_an_m_of_minus_infinity(device):
    inputs = MLSTM.draw(device, (2, 5))
    inputs["state"].m[0] = -math.inf
    MLSTM.check(inputs)


@pytest.mark.beyond_emulation
def test_queries_and_keys_of_either_sign(device):
    inputs = MLSTM.draw(device, (2, 70), F64)
    inputs |= {name: torch.randn_like(inputs[name]) for name in "qki"}
    MLSTM.check(inputs | {"scale": 0.7, "eps": 0.1})


@pytest.mark.beyond_emulation
def test_float16_sums_may_pass_its_range(device):
    inputs = in_form(MLSTM.draw(device, (1, 70), F16), "stateless")
    inputs |= {name: 300 * inputs[name] for name in "qk"} | {"v": 100 * inputs["v"]}
    MLSTM.check(inputs)
    wide = {name: x.float() for name, x in inputs.items()}
    with torch.autocast(device, F16):
        assert torch.equal(MLSTM.call(wide)[0], MLSTM.call(inputs)[0])


@pytest.mark.beyond_emulation
def test_xlstms_own_heads(device):
    inputs = MLSTM.draw(device, (1, 20), BF16, key_dim=256, value_dim=512)
    MLSTM.check(inputs)
    check_step(MLSTM, on_state(torch.clone, inputs), [Request(20, 0)], is_packed=False)
