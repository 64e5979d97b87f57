"""RWKV-7's kernels against the reference. test_models.py has what all named models share."""

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    CASES,
    DTYPES,
    F16,
    F32,
    F64,
    SEED,
    assert_within,
    random_mask,
    short,
    thread_counts,
)
from rwkv7_contract import TOKENS, check, evaluate, operands
from torch.nn.functional import normalize

import linattn
from linattn.models import rwkv7, rwkv7_step


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("scale", [1.0, 0.25, None])
def test_dtypes_and_scales(device, dtype, scale):
    check(operands((2, 45, 2, 16), device, dtype, value_dim=24), scale=scale)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_chunk_edges(device, dtype):
    for length in (0, 1, 2, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65, 129):
        check(operands((1, length, 1, 16), device, dtype))
    check(operands((0, 5, 2, 16), device, dtype))


@pytest.mark.parametrize("dtype", [F32, F16], ids=short)
@pytest.mark.parametrize(("key_dim", "value_dim"), [(1, 5), (3, 1), (60, 100), (100, 17), (270, 9)])
def test_odd_sizes_in_a_buffer_of_nan(device, dtype, key_dim, value_dim):
    inputs = operands((1, 35, 2, key_dim), device, dtype, value_dim=value_dim)
    for name, x in inputs.items():
        buffer = x.new_full([size + 3 for size in x.shape], torch.nan)
        inputs[name] = buffer[1:-2, 1:-2, 1:-2, 1:-2].copy_(x)
    check(inputs)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_any_strides_give_the_same_bits(device, dtype):
    inputs = operands((2, 40, 2, 16), device, dtype)
    inputs["w"] = inputs["w"][..., :1].expand(-1, -1, -1, 16)
    upstream = torch.ones(2, 1)
    dense = evaluate(rwkv7, {n: x.contiguous() for n, x in inputs.items()}, upstream)
    for order in [(0, 2, 1, 3), (3, 1, 2, 0)]:
        moved = {n: x.permute(order).contiguous().permute(order) for n, x in inputs.items()}
        actual = evaluate(rwkv7, moved | {"w": inputs["w"]}, upstream)
        assert all(torch.equal(actual[name], dense[name]) for name in dense)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize("gate", [0, -1e-4, -5, -20, -100])
def test_strong_and_weak_decay(device, dtype, gate):
    inputs = operands((1, 150, 1, 16), device, dtype)
    inputs["w"].fill_(gate)
    grad = check(inputs, floor=1e-30)["dw"]
    assert (grad.abs().max() < 1e-30) == (gate == -100)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize("gate", [-torch.inf, -1e30, -1e4])
def test_a_gate_that_leaves_only_the_rank_one_part(device, dtype, gate):
    inputs = operands((1, 50, 2, 16), device, dtype, strength=0.1)
    inputs["w"][:, [4, 16, 32, 33]] = gate
    assert not check(inputs)["dw"][:, [4, 16, 32, 33]].any()


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=short)
def test_a_key_that_repeats_without_decay(device, dtype):
    """The two writes of each token all but cancel."""
    inputs = operands((1, 600, 1, 16), device, dtype, strength=1e-4)
    key = normalize(torch.randn(16), dim=0).to(inputs["k"]).expand(1, 600, 1, 16)
    check(inputs | {"k": key, "a": -key, "b": key, "v": inputs["v"] + 1})


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize("offsets", [[0, 5, 5, 9], [0, 50, 100], [0, 1, 33, 41, 128]], ids=short)
def test_packed_sequences_with_nan_in_ignored_tokens(device, dtype, offsets):
    inputs = operands((1, 128, 2, 16), device, dtype, rows=len(offsets) - 1)
    mask = random_mask((1, 128), 0.2, device)
    for name in TOKENS:
        inputs[name][mask] = torch.nan
        inputs[name][:, offsets[-1] :] = torch.nan
    results = check(inputs, key_padding_mask=mask, cu_seqlens=torch.tensor(offsets, device=device))
    assert not any(results[name][mask].any() for name in ["out", *("d" + x for x in TOKENS)])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_nan_in_one_packed_sequence_stays_in_it(device, dtype):
    inputs = operands((1, 60, 1, 16), device, dtype, rows=3)
    options = {"cu_seqlens": torch.tensor([0, 21, 40, 60], device=device)}
    clean = evaluate(rwkv7, inputs, torch.ones(2, 1), **options)
    for name in TOKENS:
        inputs[name][:, 21:40] = torch.nan
    for name, x in evaluate(rwkv7, inputs, torch.ones(2, 1), **options).items():
        others = [0, 2] if "state" in name else (slice(None), [*range(21), *range(40, 60)])
        assert torch.equal(x[others], clean[name][others]), name


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_later_tokens_leave_earlier_outputs_alone(device, dtype):
    inputs = operands((1, 70, 1, 16), device, dtype)
    before = rwkv7(**inputs)[0]
    for name in ("r", "k", "v", "a", "b"):
        inputs[name][:, 43:] *= -1.5
    assert torch.equal(rwkv7(**inputs)[0][:, :43], before[:, :43])


@pytest.mark.beyond_emulation
@thread_counts(1, 2, 5)
@pytest.mark.parametrize("value_dim", [1, 32])
def test_one_long_head(device, threads, count, value_dim):
    threads(count)
    inputs = operands((1, 3000, 1, 32), device, value_dim=value_dim, strength=0.002)
    inputs["b"] *= 0.1  # so that the first segment still matters in the last
    check(inputs, key_padding_mask=random_mask((1, 3000), 0.1, device))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize("values_first", [False, True])
def test_steps(device, dtype, values_first):
    inputs = operands((2, 4, 2, 140), device, dtype, value_dim=70)
    out, final = linattn.reference.rwkv7(
        **{name: x.double() for name, x in inputs.items()}, scale=0.5, output_final_state=True
    )
    state = inputs.pop("initial_state")
    state = state.mT.contiguous().mT if values_first else state
    outs = [rwkv7_step(*(x[:, [t]] for x in inputs.values()), state, 0.5) for t in range(4)]
    assert_within(torch.cat(outs, 1), out, BOUNDS[dtype])
    assert_within(state, final, BOUNDS[F32])


def test_a_decay_that_needs_no_gradient(device):
    for dtype in (F32, BF16):
        inputs = operands((1, 140, 1, 16), device, dtype)
        w = inputs.pop("w")
        without = evaluate(rwkv7, inputs, torch.ones(2, 1), w=w)
        expected = evaluate(rwkv7, inputs | {"w": w}, torch.ones(2, 1))
        for name, x in without.items():
            assert_within(x, expected[name], BOUNDS[F32], name)


def test_it_covers_kda(device):
    r, k, v, w, a, *_ = operands((2, 40, 2, 16), device, F64).values()
    k, beta = -a, torch.rand(2, 40, 2, 1).to(w)
    out, _ = rwkv7(r, k, beta * v, w, -beta * w.exp() * k, k, scale=None)
    assert_within(out, linattn.models.kda(r, k, v, w, beta[..., 0])[0], BOUNDS[F64])


@pytest.mark.beyond_emulation
def test_random_cases(device, threads):
    for case in range(CASES // 4):
        torch.manual_seed(SEED + case)

        def pick(*choices):
            return choices[torch.randint(len(choices), ())]

        threads(pick(1, 2, 3))
        batch, length = pick(1, 1, 2), int(torch.randint(pick(10, 70, 400), ()))
        options = {"scale": pick(1.0, None, -0.5)}
        rows = batch
        if batch == 1 and pick(True, False):
            ends = torch.randint(length + 1, (rows := pick(1, 2, 4),)).sort().values
            options["cu_seqlens"] = torch.cat([ends[:1] * 0, ends]).to(device)
        if pick(True, False):
            options["key_padding_mask"] = random_mask((batch, length), pick(0.1, 0.9), device)
        inputs = operands(
            (batch, length, pick(1, 3), pick(2, 7, 16, 33)), device, pick(*DTYPES),
            value_dim=pick(1, 16, 40), rows=rows, strength=pick(0.01, 0.6, 3.0),
        )  # fmt: skip
        check(inputs, floor=1, **options)


@pytest.mark.beyond_emulation
def test_the_operators_pass_torchs_checks():
    *tokens, state = operands((2, 9, 2, 8), "cpu").values()
    ops = torch.ops.linattn
    torch.library.opcheck(ops.rwkv7_step, (*(x[:, :1] for x in tokens), state.clone()))
    for x in (*tokens, state):
        x.requires_grad_()
    torch.library.opcheck(ops.rwkv7, tokens)
    torch.library.opcheck(ops.rwkv7_with_state, (*tokens, state))


@pytest.mark.beyond_emulation
def test_compile_export_and_vmap():
    class Model(torch.nn.Module):
        def forward(self, r, k, v, w, a, b, state):
            return rwkv7(r, k, v, w, a, b, 0.5, state, True)

    def draw(length):
        return tuple(operands((2, length, 2, 8), "cpu").values())

    length = torch.export.Dim("length")
    exported = torch.export.export(Model(), draw(9), dynamic_shapes=[{1: length}] * 6 + [None])
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (draw(20), draw(65)):
        expected = Model()(*inputs)
        mapped = torch.vmap(Model())(*(x[:, None] for x in inputs))
        for results in (exported.module()(*inputs), compiled(*inputs), [x[:, 0] for x in mapped]):
            assert all(map(torch.equal, results, expected))
    grads = torch.func.grad(lambda *x: Model()(*x)[0].sum(), tuple(range(7)))(*inputs)
    leaves = [x.requires_grad_() for x in inputs]
    assert all(map(torch.equal, grads, torch.autograd.grad(compiled(*leaves)[0].sum(), leaves)))


X = torch.zeros(2, 5, 3, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": X[:, :, :1]}, r"a must have shape \[B, T, H, K\] = \[2, 5, 3, 4\]"),
        ({"b": X[..., :2]}, r"b must have shape \[B, T, H, K\]"),
        ({"v": X[:, :4]}, r"v must have shape \[B, T, H, V\]"),
        ({"w": X[..., :1]}, r"w must have shape \[B, T, H, K\]"),
        ({"w": X[..., 0]}, r"w must be \[B, T, heads, D\]"),
        ({"w": X.long()}, "w must have a floating dtype"),
        ({"initial_state": X.long()}, "initial_state must have a floating dtype"),
        ({"a": None}, "a must be a tensor"),
        ({"b": X.to("meta")}, "b must be on r's device"),
        ({"v": X[..., :0]}, "v's last size must be from 1 to 1024"),
        ({"scale": torch.inf}, "scale must be finite"),
        ({"initial_state": X}, r"state must have shape \[N, H, K, V\] = \[2, 3, 4, 4\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"linattn: {message}"):
        rwkv7(**dict.fromkeys(TOKENS, X) | changes)


def test_a_refused_step_changes_nothing():
    state = torch.ones(2, 3, 4, 4)
    with pytest.raises(ValueError, match="rwkv7_step takes one token, got r of length 5"):
        rwkv7_step(*[X + 1] * 6, state)
    assert (state == 1).all()
