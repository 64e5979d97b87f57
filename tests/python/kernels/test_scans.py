"""The diagonal scans' results, on every back end."""

import math
from random import Random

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
    single_and_half,
    thread_counts,
)
from conv_contract import inside_nans
from scan_contract import (
    SCANS,
    SPLIT,
    TOKENS,
    assert_agree,
    call,
    check,
    decode,
    every_scan,
    on_tokens,
    operands,
    rescaled,
    step,
    values_of,
    without,
)

import linattn

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)


def test_the_selective_reference_is_ssd_with_heads_of_one_channel():
    inputs = operands("selective_scan", (2, 9, 6), "cpu", F64, groups=2)
    inputs["A"] = inputs["A"][:, :1].expand(6, 4)
    out, state = call("selective_scan", inputs, linattn.reference, dt_limit=(0.2, 0.6))
    heads = {key: inputs[key][..., None] for key in ("x", "z")} | {"A": inputs["A"][:, 0]}
    expected = linattn.models.ssd(
        **without(inputs, "state") | heads, dt_softplus=True, dt_limit=(0.2, 0.6),
        initial_states=inputs["state"][:, :, None], return_final_states=True,
    )  # fmt: skip
    assert_within(out, expected[0][..., 0], 1e-13)
    assert_within(state, expected[1][:, :, 0], 1e-13)


def test_a_gated_scan_by_hand(device):
    x = torch.tensor([4.0, 1, 9, 2, 3], device=device).view(1, 5, 1)
    g = torch.tensor([0.5, 0.5, 0.1, 1, 0], device=device).log().view(1, 5, 1)
    out, state = linattn.models.gated_scan(
        x, g, x.new_full((1, 1), 8), True, key_padding_mask=x[..., 0] == 9
    )
    assert out.flatten().tolist() == pytest.approx([8, 5, 0, 7, 3])
    assert state.tolist() == [[3]]


@every_scan
@every_dtype
def test_dtypes_with_and_without_states(device, name, dtype):
    inputs = operands(name, (2, 150, 12), device, dtype)
    assert check(name, inputs)["state"].dtype == (F64 if dtype == F64 else F32)
    check(name, inputs | {"state": None})
    check(name, without(inputs, "state"))


@every_scan
@pytest.mark.parametrize(
    ("dtype", "other"), [(BF16, F32), (F32, F16), (F16, BF16), (F32, F64), (F64, BF16)], ids=short
)
def test_any_one_tensor_in_another_dtype(device, name, dtype, other):
    inputs = operands(name, (2, 20, 5), device, dtype)
    for key, x in inputs.items():
        mixed = inputs | {key: x.to(other)}
        results = check(name, mixed)
        wide = any(mixed[x].dtype == F64 for x in ("x", "B", "C", "k", "v") if x in mixed)
        assert results["state"].dtype == (F64 if wide else F32)
        assert results["d" + key].dtype == other
        mixed["state"] = mixed["state"].to(results["state"].dtype, copy=True)
        assert_agree(decode(name, mixed), results["out"])


@every_scan
@single_and_half
def test_lengths_and_channels(device, name, dtype):
    for length in (*range(10), 15, 16, 17, 63, 64, 65, 129):
        check(name, operands(name, (1, length, 4), device, dtype), floor=1)
    for shape in ((0, 5, 4), (2, 5, 0), (3, 5, 1), (1, 5, 100), (2, 5, 259), (1, 2, 1030)):
        check(name, operands(name, shape, device, dtype), floor=1)


@pytest.mark.parametrize("dtype", [F32, F64], ids=short)
@pytest.mark.parametrize(
    ("channels", "planes", "groups"),
    [(5, 1, 5), (32, 16, 1), (6, 17, 2), (48, 35, 3), (280, 3, 2), (3, 128, 1)],
)
def test_state_sizes_and_groups(device, dtype, channels, planes, groups):
    shape = (2, 19, channels)
    inputs = operands("selective_scan", shape, device, dtype, planes=planes, groups=groups)
    results = check("selective_scan", inputs)
    assert_agree(decode("selective_scan", inputs), results["out"])
    assert_agree(inputs["state"], results["state"])


@pytest.mark.parametrize("absent", [["D"], ["z"], ["dt_bias"], ["D", "z", "dt_bias"]], ids=short)
def test_the_selective_scans_options(device, absent):
    inputs = without(operands("selective_scan", (2, 40, 5), device), *absent)
    check("selective_scan", inputs)
    check("selective_scan", inputs, dt_limit=(0.2, 0.7))
    check("selective_scan", inputs, dt_softplus=False)
    check("selective_scan", inputs, dt_softplus=False, dt_limit=(-0.1, math.inf))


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
            out = call("selective_scan", given, library)[0]
            results.append(torch.cat([out, *torch.autograd.grad(out.sum(), leaf)]).double())
        assert torch.allclose(*results, rtol=BOUNDS[dtype], atol=0)


@every_scan
@every_dtype
def test_whole_continued_and_stepwise_agree(device, name, dtype):
    inputs = operands(name, (2, 40, 8), device, dtype)
    mask = random_mask((2, 40), 0.3, device)
    whole, final = call(name, inputs, key_padding_mask=mask)
    outs, state = [], inputs["state"]
    for part in (slice(1), slice(0), slice(1, 3), slice(3, 40)):
        own = on_tokens(lambda x, part=part: x[:, part], inputs) | {"state": state}
        out, state = call(name, own, key_padding_mask=mask[:, part])
        outs.append(out)
    assert_agree(torch.cat(outs, 1), whole)
    assert_agree(state, final)
    assert_agree(decode(name, inputs, mask), whole)
    assert_agree(inputs["state"], final)


@every_scan
def test_gradients_pass_from_one_call_to_the_one_before(device, name):
    leaves = without(operands(name, (2, 100, 5), device), "state")
    leaves = {key: x.requires_grad_() for key, x in leaves.items()}
    state = None
    for part in (slice(0), slice(30), slice(30, 100)):
        own = on_tokens(lambda x, part=part: x[:, part], leaves)
        out, state = call(name, own | {"state": state})
    whole = call(name, leaves)[0][:, 30:]
    grads = [torch.autograd.grad(y.square().sum(), list(leaves.values())) for y in (out, whole)]
    for key, ours, expected in zip(leaves, *grads, strict=True):
        assert_within(ours, expected, BOUNDS[F32], key)


@every_scan
def test_a_loss_on_the_final_state_alone(device, name):
    inputs = {key: x.requires_grad_() for key, x in operands(name, (2, 90, 5), device, F64).items()}
    leaves = list(without(inputs, "C", "D", "z", "u").values())
    grads = [
        torch.autograd.grad(call(name, inputs, library)[1].square().sum(), leaves)
        for library in (linattn.models, linattn.reference)
    ]
    for ours, expected in zip(*grads, strict=True):
        assert_within(ours, expected, BOUNDS[F64])


def with_nans(inputs, ignored):
    return on_tokens(lambda x: x.index_put((ignored,), x.new_tensor(math.nan)), inputs)


@every_scan
@single_and_half
def test_an_ignored_token_is_absent_whatever_it_holds(device, name, dtype):
    t = torch.arange(200, device=device)
    rows = [t < 170, t > 20, (t > 1) & (t < 198), t % 3 == 0, t % 90 != 5, t >= 0]
    mask = torch.stack(rows).T.contiguous().T
    inputs = with_nans(operands(name, (6, 200, 4), device, dtype), mask)
    for given in (inputs | {"state": None}, inputs):
        results = check(name, given, key_padding_mask=mask)
        for key in ("out", *("d" + key for key in inputs if key in TOKENS)):
            assert not results[key][mask].any()
    assert torch.equal(results["state"][-1], inputs["state"][-1])


@every_scan
@single_and_half
@pytest.mark.parametrize(
    "offsets", [[0], [0, 5, 5, 9], [0, 50, 100], [0, 1, 2, 200, 201, 300]], ids=short
)
def test_packed_sequences(device, name, dtype, offsets):
    inputs = operands(name, (1, 300, 8), device, dtype, rows=len(offsets) - 1)
    inputs = with_nans(inputs, torch.arange(300, device=device)[None] >= offsets[-1])
    cu_seqlens = torch.tensor(offsets, device=device)
    mask = random_mask((1, 300), 0.2, device)
    results = check(name, inputs, cu_seqlens=cu_seqlens, key_padding_mask=mask)
    assert not results["out"][:, offsets[-1] :].any()
    check(name, without(inputs, "state"), cu_seqlens=cu_seqlens.int().repeat_interleave(2)[::2])


@every_scan
def test_nan_reaches_only_its_own_channel_of_its_own_sequence(device, name):
    inputs = operands(name, (1, 200, 4), device, rows=2)
    offsets = torch.tensor([0, 130, 200], device=device)
    clean = call(name, inputs, cu_seqlens=offsets)[0]
    gate = next(key for key in ("dt", "g", "k") if key in inputs)
    values_of(inputs)[0, 20, 1] = inputs[gate][0, 70, 2] = math.nan
    out = call(name, inputs, cu_seqlens=offsets)[0]
    clean[0, 20:130, 1] = clean[0, 70:130, 2] = math.nan
    assert torch.allclose(out, clean, rtol=0, atol=0, equal_nan=True)


@every_scan
@single_and_half
def test_any_strides_give_the_same_result(device, name, dtype):
    inputs = operands(name, (2, 20, 32), device, dtype, planes=16, groups=2)
    expected = call(name, inputs)
    for layout in (
        lambda x: inside_nans(x, 1),
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ):
        odd = {key: layout(x.clone()) for key, x in inputs.items()}
        assert torch.equal(check(name, odd)["out"], expected[0])
        assert_agree(decode(name, odd), expected[0])
        assert_agree(odd["state"], expected[1])
    check(name, {key: x[:1].expand_as(x) for key, x in inputs.items()})
    x = values_of(inputs).requires_grad_()
    ours, exact = (
        torch.autograd.grad(call(name, inputs, library)[0].sum(), x)[0]
        for library in (linattn.models, linattn.reference)
    )
    assert_within(ours, exact, BOUNDS[dtype])


@every_scan
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=short)
def test_a_step_on_a_pool(device, name, index):
    inputs = operands(name, (4, 1, 32), device, rows=6, planes=16)
    inputs = with_nans(inputs, torch.tensor([[False], [True], [True], [False]], device=device))
    slots = torch.tensor([5, -1, 2, 0], device=device, dtype=index)
    mask = (slots == 2)[:, None]
    pool = inputs["state"].clone()
    live = on_tokens(lambda x: x[[0, 3]], inputs) | {"state": pool[[5, 0]]}
    expected, pool[[5, 0]] = call(name, live)
    out = step(name, inputs, key_padding_mask=mask, slots=slots)
    assert torch.equal(out[[0, 3]], expected)
    assert not out[1:3].any()
    assert torch.equal(inputs["state"], pool)


def with_log_decay(name, inputs, log_decay):
    """The same for every token. Mamba's step size is then about 1."""
    key = {"selective_scan": "A", "gated_scan": "g", "rwkv4": "w"}[name]
    return inputs | {key: torch.full_like(inputs[key], log_decay)}, "d" + key


@every_scan
@pytest.mark.parametrize("log_decay", [0, -0.03, -0.04, -5, -20])
def test_strong_and_weak_decay(device, name, log_decay):
    check(name, with_log_decay(name, operands(name, (1, 300, 8), device), log_decay)[0])


@every_scan
@pytest.mark.parametrize("log_decay", [-100, -1e30, -math.inf])
def test_a_decay_that_leaves_nothing(device, name, log_decay):
    inputs = operands(name, (1, 150, 4), device)
    if name == "selective_scan":
        inputs["dt"] = inputs["dt"].abs() + 6
    inputs, key = with_log_decay(name, inputs, log_decay)
    leaves = {key: x.requires_grad_() for key, x in inputs.items()}
    out = call(name, leaves)[0]
    assert_within(out, call(name, leaves, linattn.reference)[0], BOUNDS[F32])
    grads = dict(zip(leaves, torch.autograd.grad(out.sum(), list(leaves.values())), strict=True))
    assert all(x.isfinite().all() for x in grads.values())
    assert grads[key[1:]].abs().max() < 1e-30


@every_scan
@thread_counts(5)
def test_ignored_segments_keep_the_state_under_an_infinite_decay(device, name, threads, count):
    inputs = with_log_decay(name, operands(name, SPLIT, device), -math.inf)[0]
    mask = torch.ones(SPLIT[:2], dtype=torch.bool, device=device)
    threads(count)
    assert torch.equal(call(name, inputs, key_padding_mask=mask)[1], inputs["state"])


@pytest.mark.parametrize("reset", [-math.inf, -1e30, -1e4])
def test_a_hard_reset_forgets_even_a_spike(device, reset):
    inputs = operands("gated_scan", (1, 300, 4), device)
    inputs["g"][:, [4, 128, 150]] = reset
    inputs["x"][:, 3] = 1e20
    results = check("gated_scan", inputs)
    rest = on_tokens(lambda x: x[:, 4:], without(inputs, "state"))
    assert_within(results["out"][:, 4:], call("gated_scan", rest)[0], BOUNDS[F32])


@every_scan
@thread_counts(5)
@pytest.mark.parametrize("log_decay", [-2e-8, -1e-4])
def test_a_long_memory_keeps_the_bounds(device, name, threads, count, log_decay):
    """With five threads, the CPU splits the sequence too."""
    inputs = with_log_decay(name, operands(name, SPLIT, device, planes=1), log_decay)[0]
    threads(count)
    check(name, inputs)


@every_scan
@pytest.mark.parametrize("log_decay", [-1e-6, -1e-4])
def test_a_state_that_only_decays(device, name, log_decay):
    """With nothing added to it, its roundings all fall the same way."""
    inputs = without(operands(name, (1, 4096, 16), device, planes=1), "state", "D")
    inputs = with_log_decay(name, inputs, log_decay)[0]
    if name == "rwkv4":
        inputs["k"][:, 0] += 30
    else:
        inputs["x"][:, 1:] = 0
    x = values_of(inputs).requires_grad_()
    exact = call(name, {key: x.double() for key, x in inputs.items()}, linattn.reference)
    outs = call(name, inputs)[0][:, -1], exact[0][:, -1]
    assert_within(*outs, BOUNDS[F32])
    assert_within(*(torch.autograd.grad(out.sum(), x)[0] for out in outs), BOUNDS[F32])


@every_scan
def test_a_step_may_come_before_the_backward_pass(device, name):
    inputs = operands(name, (2, 20, 4), device)
    x = values_of(inputs).requires_grad_()
    expected = torch.autograd.grad(call(name, inputs)[0].sum(), x)
    out, state = call(name, inputs)
    with torch.no_grad():
        step(name, on_tokens(lambda x: x[:, :1], inputs) | {"state": state.detach()})
    assert torch.equal(*torch.autograd.grad(out.sum(), x), *expected)


def test_intermediates_are_wider_than_float16(device):
    for x, dt, basis in ((1e-2, 1e-4, 30), (2e3, 50, 1e-2)):
        inputs = without(
            operands("selective_scan", (1, 70, 4), device), "D", "z", "dt_bias", "state"
        )
        inputs |= {"x": x * inputs["x"], "dt": torch.full_like(inputs["dt"], dt)}
        inputs |= {key: basis * inputs[key] for key in "BC"}
        half = on_tokens(torch.Tensor.half, inputs)
        exact = call("selective_scan", half, linattn.reference, dt_softplus=False)[0]
        assert_within(call("selective_scan", half, dt_softplus=False)[0], exact, BOUNDS[F16])
    v, zeros = (
        torch.full((1, 2048, 4), 1e3, device=device, dtype=F16),
        torch.zeros(4, device=device),
    )
    assert (linattn.models.rwkv4(torch.full_like(v, 20), v, zeros, zeros)[0] == 1e3).all()


@every_scan
def test_later_tokens_change_nothing_earlier(device, name):
    inputs, runs = without(operands(name, (1, 200, 4), device), "state"), []
    for factor in (1, 1e6):
        values_of(inputs)[:, 100:] *= factor
        leaves = {key: x.clone().requires_grad_() for key, x in inputs.items()}
        out = call(name, leaves)[0][:, :100]
        runs.append([out, *torch.autograd.grad(out.sum(), list(leaves.values()))])
    assert all(map(torch.equal, *runs))


@every_scan
@pytest.mark.beyond_emulation
def test_a_large_batch(device, name):
    inputs = operands(name, (65_538, 2, 2), device, planes=1)
    last = {key: x[-2:] if key in (*TOKENS, "state") else x for key, x in inputs.items()}
    for whole, alone in zip(call(name, inputs), call(name, last), strict=True):
        assert torch.equal(whole[-2:], alone)


@every_scan
def test_offsets_beyond_32_bits(device, name):
    inputs = operands(name, (2, 5, 8), device, F16)
    memory, far = torch.empty(2**31 + 2048, device=device, dtype=F16), dict(inputs)
    for i, key in enumerate(key for key in inputs if key in TOKENS):
        x = inputs[key]
        far[key] = memory.as_strided(x.shape, (2**31 + 8, *x.stride()[1:]), 100 * i).copy_(x)
    assert torch.equal(check(name, far)["out"], call(name, inputs)[0])


@every_scan
@thread_counts(2, 7)
def test_a_split_sequence_gives_the_same_bits_on_every_run(device, name, threads, count):
    inputs = operands(name, SPLIT, device, rows=3, planes=2)
    options = {"cu_seqlens": torch.tensor([0, 70, 70, 8100], device=device)}
    options["key_padding_mask"] = random_mask(SPLIT[:2], 0.1, device)
    leaves = {key: x.requires_grad_() for key, x in inputs.items()}

    def evaluate(count):
        threads(count)
        out, state = call(name, leaves, **options)
        state = rescaled(state, torch.zeros(())) if name == "rwkv4" else state
        return out, state, *torch.autograd.grad(out.sum() + state.sum(), list(leaves.values()))

    first, second, alone = evaluate(count), evaluate(count), evaluate(1)
    assert all(map(torch.equal, first, second))
    for ours, expected in zip(first, alone, strict=True):
        assert_within(ours, expected, BOUNDS[F32])


def check_a_random_case(random, device):
    torch.manual_seed(random.getrandbits(32))
    name, packed = random.choice(SCANS), random.random() < 0.4
    length = random.choice([random.randrange(20), random.randrange(200)])
    groups, options = random.choice([1, 1, 3]), {}
    shape = (1 if packed else random.randrange(3), length, groups * random.choice([1, 7, 16, 36]))
    rows = random.randrange(5) if packed else None
    if packed:
        cuts = sorted(random.randint(0, length) for _ in range(rows))
        options["cu_seqlens"] = torch.tensor([0, *cuts], device=device)
    if random.random() < 0.6:
        share = random.choice([0.1, 0.9, 0.99])
        options["key_padding_mask"] = random_mask(shape[:2], share, device)
    dtype, planes = random.choice(DTYPES), random.choice([1, 3, 8])
    inputs = operands(name, shape, device, dtype, rows=rows, planes=planes, groups=groups)
    absent = [key for key in ("D", "z", "dt_bias", "state") if random.random() < 0.4]
    check(name, without(inputs, *absent), floor=3, **options)


def test_random_cases(device):
    """LINATTN_CASES and LINATTN_SEED choose the draws."""
    for case in range(CASES):
        check_a_random_case(Random(f"{SEED},{case}"), device)
