"""What the diagonal scans have beyond the shared tests."""

import math

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    assert_within,
    random_mask,
    short,
    single_and_half,
    thread_counts,
)
from descriptions import GATED_SCAN, SELECTIVE_SCAN
from descriptions.arguments import as_leaves, floating, for_reference, tensors, without
from descriptions.scans import SPLIT, every_scan, rescaled

import linattn


def test_a_gated_scan_by_hand(device):
    x = torch.tensor([4.0, 1, 9, 2, 3], device=device).view(1, 5, 1)
    g = torch.tensor([0.5, 0.5, 0.1, 1, 0], device=device).log().view(1, 5, 1)
    out, state = linattn.models.gated_scan(
        x, g, x.new_full((1, 1), 8), True, key_padding_mask=x[..., 0] == 9
    )
    assert out.flatten().tolist() == pytest.approx([8, 5, 0, 7, 3])
    assert state.tolist() == [[3]]


@every_scan
@pytest.mark.parametrize(
    ("dtype", "other"), [(BF16, F32), (F32, F16), (F16, BF16), (F32, F64), (F64, BF16)], ids=short
)
def test_any_one_tensor_in_another_dtype(device, op, dtype, other):
    inputs = op.draw(device, (2, 20), dtype, channels=5)
    for key, x in tensors(inputs).items():
        mixed = inputs | {key: x.to(other)}
        results = op.check(mixed)
        assert results["d" + key].dtype == other
        mixed["state"] = mixed["state"].to(results["state"].dtype, copy=True)
        op.assert_agree({"out": op.decode(mixed)}, results, op.dtype(mixed))


@every_scan
@single_and_half
def test_channels(device, op, dtype):
    for *shape, channels in ((2, 5, 0), (3, 5, 1), (1, 5, 100), (2, 5, 259), (1, 2, 1030)):
        op.check(op.draw(device, shape, dtype, channels=channels), floor=1)


@pytest.mark.parametrize("dtype", [F32, F64], ids=short)
@pytest.mark.parametrize(
    ("channels", "planes", "groups"),
    [(5, 1, 5), (32, 16, 1), (6, 17, 2), (48, 35, 3), (280, 3, 2), (3, 128, 1), (4, 257, 2)],
)
def test_state_sizes_and_groups(device, dtype, channels, planes, groups):
    sizes = {"channels": channels, "planes": planes, "groups": groups}
    inputs = SELECTIVE_SCAN.draw(device, (2, 19), dtype, **sizes)
    results = SELECTIVE_SCAN.check(inputs)
    stepped = {"out": SELECTIVE_SCAN.decode(inputs), "state": inputs["state"]}
    SELECTIVE_SCAN.assert_agree(stepped, results, dtype)


@single_and_half
def test_a_state_larger_than_a_kernel_holds(device, dtype):
    """It runs in parts, and each must skip the same tokens and the same rows of a pool."""
    op = SELECTIVE_SCAN
    inputs = op.draw(device, (1, 20), dtype, channels=3, planes=256, rows=2)
    mask = random_mask((1, 20), 0.3, device)
    packed = {"key_padding_mask": mask, "cu_seqlens": torch.tensor([0, 7, 18], device=device)}
    op.check(op.with_nans(inputs, mask) | packed)

    token, pool = op.cut(inputs, slice(1)), inputs["state"].clone()
    out, row = op.call(token | {"state": pool[1:]})
    assert torch.equal(op.step(token | {"slots": torch.tensor([1], device=device)}), out)
    assert torch.equal(inputs["state"], torch.cat([pool[:1], row]))


@pytest.mark.parametrize("absent", [["D"], ["z"], ["dt_bias"], ["D", "z", "dt_bias"]], ids=short)
def test_the_selective_scans_options(device, absent):
    inputs = SELECTIVE_SCAN.draw(device, (2, 40), channels=5, absent=absent)
    SELECTIVE_SCAN.check(inputs)
    SELECTIVE_SCAN.check(inputs | {"dt_limit": (0.2, 0.7)})
    SELECTIVE_SCAN.check(inputs | {"dt_softplus": False})
    SELECTIVE_SCAN.check(inputs | {"dt_softplus": False, "dt_limit": (-0.1, math.inf)})


@pytest.mark.parametrize("dtype", [F32, F64], ids=short)
def test_softplus_and_silu_far_from_zero(device, dtype):
    p = torch.tensor(
        [-1e30, -1e4, -60, -20, -1, -1e-9, 0, 1e-9, 0.5, 20, 90, 1e4, 1e30], dtype=dtype
    )
    one, far = p.new_ones(1, 1, len(p), device=device), p.view(1, 1, -1).to(device)
    fixed = {"x": one, "A": -one.view(-1, 1), "B": one[..., None, :1], "C": one[..., None, :1]}
    for key in ("dt", "z"):
        results = []
        for library, cast in ((linattn.models, dtype), (linattn.reference, F64)):
            leaf = far.to(cast, copy=True).requires_grad_()
            given = {name: x.to(cast) for name, x in (fixed | {"dt": one}).items()} | {key: leaf}
            out = SELECTIVE_SCAN.call(given | {"dt_softplus": True}, library)[0]
            results.append(torch.cat([out, *torch.autograd.grad(out.sum(), leaf)]).double())
        assert torch.allclose(*results, rtol=BOUNDS[dtype], atol=0)


@every_scan
def test_a_loss_on_the_final_state_alone(device, op):
    def gradients(inputs, library):
        inputs = as_leaves(inputs)
        leaves = without(floating(inputs), "C", "D", "z", "u")
        return torch.autograd.grad(op.call(inputs, library)[1].square().sum(), [*leaves.values()])

    inputs = op.draw(device, (2, 90), F64, channels=5)
    exact = gradients(for_reference(inputs), op.reference)
    for ours, expected in zip(gradients(inputs, op.library), exact, strict=True):
        assert_within(ours, expected, BOUNDS[F64])


@every_scan
def test_nan_reaches_only_its_own_channel_of_its_own_sequence(device, op):
    inputs = op.draw(device, (1, 200), channels=4, rows=2)
    inputs["cu_seqlens"] = torch.tensor([0, 130, 200], device=device)
    clean = op.call(inputs)[0]
    gate = next(key for key in ("dt", "g", "k") if key in inputs)
    inputs[op.lowered[0]][0, 20, 1] = inputs[gate][0, 70, 2] = math.nan
    out = op.call(inputs)[0]
    clean[0, 20:130, 1] = clean[0, 70:130, 2] = math.nan
    assert torch.allclose(out, clean, rtol=0, atol=0, equal_nan=True)


def with_log_decay(op, inputs, log_decay):
    """The same for every token. Mamba's step size is then about 1."""
    return inputs | {op.log_decay: torch.full_like(inputs[op.log_decay], log_decay)}


@every_scan
@pytest.mark.parametrize("log_decay", [0, -0.03, -0.04, -5, -20])
def test_strong_and_weak_decay(device, op, log_decay):
    op.check(with_log_decay(op, op.draw(device, (1, 300), channels=8), log_decay))


@every_scan
@pytest.mark.parametrize("log_decay", [-100, -1e30, -math.inf])
def test_a_decay_that_leaves_nothing(device, op, log_decay):
    inputs = op.draw(device, (1, 150), channels=4)
    if op.name == "selective_scan":
        inputs["dt"] = inputs["dt"].abs() + 6
    inputs = with_log_decay(op, inputs, log_decay)
    results = op.evaluate(inputs, lambda name, x: torch.full_like(x, name == "out"))
    assert_within(results["out"], op.call(for_reference(inputs), op.reference)[0], BOUNDS[F32])
    assert all(results["d" + name].isfinite().all() for name in floating(inputs))
    assert results["d" + op.log_decay].abs().max() < 1e-30


@every_scan
@thread_counts(5)
def test_ignored_segments_keep_the_state_under_an_infinite_decay(device, op, threads, count):
    inputs = with_log_decay(op, op.draw(device, **SPLIT), -math.inf)
    mask = torch.ones(SPLIT["shape"], dtype=torch.bool, device=device)
    threads(count)
    assert torch.equal(op.call(inputs | {"key_padding_mask": mask})[1], inputs["state"])


@pytest.mark.parametrize("reset", [-math.inf, -1e30, -1e4])
def test_a_hard_reset_forgets_even_a_spike(device, reset):
    inputs = GATED_SCAN.draw(device, (1, 300), channels=4)
    inputs["g"][:, [4, 128, 150]] = reset
    inputs["x"][:, 3] = 1e20
    results = GATED_SCAN.check(inputs)
    rest = GATED_SCAN.cut(without(inputs, "state"), slice(4, None))
    assert_within(results["out"][:, 4:], GATED_SCAN.call(rest)[0], BOUNDS[F32])


@every_scan
@thread_counts(5)
@pytest.mark.parametrize("log_decay", [pytest.param(-2e-8, marks=pytest.mark.extended), -1e-4])
def test_a_long_memory_keeps_the_bounds(device, op, threads, count, log_decay):
    """With five threads, the CPU splits the sequence too."""
    inputs = with_log_decay(op, op.draw(device, **SPLIT, planes=1), log_decay)
    threads(count)
    op.check(inputs)


@every_scan
@pytest.mark.parametrize("log_decay", [-1e-6, -1e-4])
@thread_counts(1, 2)
def test_a_state_that_only_decays(device, op, log_decay, threads, count):
    """With nothing added to it, its roundings all fall the same way."""
    threads(count)
    inputs = without(op.draw(device, (1, 4096), channels=16, planes=1), "state", "D")
    inputs = with_log_decay(op, inputs, log_decay)
    if op.name == "rwkv4":
        inputs["k"][:, 0] += 30
    else:
        inputs["x"][:, 1:] = 0
    x = inputs[op.lowered[0]].requires_grad_()
    exact = op.call(for_reference(inputs), op.reference)
    outs = op.call(inputs)[0][:, -1], exact[0][:, -1]
    assert_within(*outs, BOUNDS[F32])
    assert_within(*(torch.autograd.grad(out.sum(), x)[0] for out in outs), BOUNDS[F32])


def test_intermediates_are_wider_than_float16(device):
    op, absent = SELECTIVE_SCAN, ("D", "z", "dt_bias", "state")
    for x, dt, basis in ((1e-2, 1e-4, 30), (2e3, 50, 1e-2)):
        inputs = op.draw(device, (1, 70), channels=4, absent=absent, dt_softplus=False)
        inputs |= {"x": x * inputs["x"], "dt": torch.full_like(inputs["dt"], dt)}
        inputs |= {key: basis * inputs[key] for key in "BC"}
        half = op.on_tokens(torch.Tensor.half, inputs)
        exact = op.call(for_reference(half), op.reference)[0]
        assert_within(op.call(half)[0], exact, BOUNDS[F16])
    v = torch.full((1, 2048, 4), 1e3, device=device, dtype=F16)
    zeros = torch.zeros(4, device=device)
    assert (linattn.models.rwkv4(torch.full_like(v, 20), v, zeros, zeros)[0] == 1e3).all()


@every_scan
def test_later_values_change_no_earlier_gradient(device, op):
    inputs, runs = without(op.draw(device, (1, 200), channels=4), "state"), []
    for factor in (1, 1e6):
        inputs[op.lowered[0]][:, 100:] *= factor
        leaves = as_leaves(inputs)
        out = op.call(leaves)[0][:, :100]
        runs.append([out, *torch.autograd.grad(out.sum(), [*floating(leaves).values()])])
    assert all(map(torch.equal, *runs))


@every_scan
@thread_counts(2, 7)
def test_a_split_sequence_gives_the_same_bits_on_every_run(device, op, threads, count):
    inputs = op.draw(device, **SPLIT, rows=3, planes=2)
    inputs["cu_seqlens"] = torch.tensor([0, 70, 70, 8100], device=device)
    inputs["key_padding_mask"] = random_mask(SPLIT["shape"], 0.1, device)
    leaves = as_leaves(inputs)

    def evaluate(count):
        threads(count)
        out, state = op.call(leaves)
        state = rescaled(state, torch.zeros(())) if op.name == "rwkv4" else state
        return (
            out,
            state,
            *torch.autograd.grad(out.sum() + state.sum(), [*floating(leaves).values()]),
        )

    first, second, alone = evaluate(count), evaluate(count), evaluate(1)
    assert all(map(torch.equal, first, second))
    for ours, expected in zip(first, alone, strict=True):
        assert_within(ours, expected, BOUNDS[F32])
