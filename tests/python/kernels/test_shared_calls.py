"""What every operator's call promises, whatever its sizes, dtypes and strides."""

from random import Random

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, CASES, DTYPES, F16, F32, RULES, SEED, assert_equal, random_mask
from descriptions.arguments import FORMS, floating, in_form, on_state, on_tensors, parts, replace
from descriptions.base import upstream_of_sum
from layouts import LAYOUTS, in_odd_rows, inside_nans

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

GIVEN = ("given",)
GATED = ["token", "delta+channel"]
beyond_emulation = pytest.mark.beyond_emulation


@every_operator(
    {"dtype": DTYPES, "shape": (2, 20), "forms": FORMS, "stateless": {}},
    attention=grid(marks=beyond_emulation)
    + grid(
        rule=RULES,
        shape=(2, 70),
        key_dim=24,
        value_dim=40,
        forms=("stateless", "given"),
        stateless={"normalize": False},
    ),
    rwkv7=grid(shape=(2, 45), value_dim=24, scale=[1.0, 0.25, None], forms=GIVEN)
    + grid(marks=beyond_emulation),
    scans=grid(shape=(2, 150), channels=12),
    window=grid(marks=beyond_emulation),
)
def test_calls_and_steps_in_every_dtype(device, op, draw, forms, stateless):
    inputs = draw(device)
    before = on_state(torch.clone, inputs)
    for form in forms:
        op.check(in_form(inputs, form) | (stateless if form == "stateless" else {}))
    assert_equal(parts(inputs["state"]), parts(before["state"]))
    op.check_steps(op.cut(inputs, slice(4)))


EDGES = (*range(10), 15, 16, 17, 63, 64, 65, 129)


@every_operator(
    {"dtype": [F32, BF16], "batch": 1, "lengths": EDGES, "forms": GIVEN, "floor": 1},
    attention=grid(batch=2, forms=("empty", "given"), floor=0)
    # With one head, the gates of two tokens have so few gradients that they can vanish by chance.
    + grid(rule=GATED, lengths=(0, 1, 2), floor=0)
    + grid(rule=GATED, heads=1, lengths=(15, 16, 17, 31, 32, 33, 65), floor=0),
    rwkv6=grid(heads=1, lengths=(0, 1, 2, 8, 9, 15, 16, 17, 31, 32, 33, 65)),
    rwkv7=grid(heads=1, lengths=(0, 1, 2, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65, 129), floor=0),
    conv=grid(channels=4, taps=[2, 4, 6], lengths=(*range(10), 47, 48, 49, 255, 256, 257, 513)),
    scans=grid(channels=4),
    window=grid(
        batch=4,
        heads=1,
        window=4,
        held=(0, 1, 4, 9),
        lengths=(0, 1, 2, 5, 6, 7, 15, 16, 17, 63, 64, 65, 129),
        forms=FORMS,
    ),
)
def test_lengths_at_the_edges_of_chunks(device, op, draw, batch, lengths, forms, floor):
    for length in lengths:
        inputs = draw(device, (batch, length))
        for form in forms:
            op.check(in_form(inputs, form), floor=floor)


@every_operator(
    {"dtype": [F32, BF16]},
    attention=grid(rule=["plain", *GATED]),
    conv=grid(channels=4, taps=[2, 4, 6]),
    scans=grid(channels=4),
    window=grid(sinks=[0, 2]),
)
def test_no_sequence_and_no_token(device, op, draw):
    for shape in ((2, 0), (0, 5)):
        inputs = draw(device, shape)
        for form in FORMS:
            out = op.check(in_form(inputs, form))["out"]
    assert op.decode(inputs).shape == out.shape


ODD_HEADS = [(3, 1), (60, 17), (100, 33), (32, 64)]
ODD_RWKV7_HEADS = [(1, 5), (3, 1), (60, 100), (100, 17), (270, 9)]


def head_sizes(pairs, **others):
    return [row for k, v in pairs for row in grid(key_dim=k, value_dim=v, **others)]


@every_operator(
    {"dtype": [F32, BF16], "shape": (2, 20), "layout": inside_nans(1, 3)},
    attention=head_sizes(ODD_HEADS, shape=(2, 37), layout=in_odd_rows, dtype=DTYPES),
    rwkv7=head_sizes(ODD_RWKV7_HEADS, shape=(1, 35), layout=inside_nans(1, 2), dtype=[F32, F16]),
    ssd=head_sizes(ODD_HEADS, shape=(1, 35), layout=inside_nans(1, 2), skip_per_channel=True),
    conv=grid(shape=(2, 60), layout=[inside_nans(1, 3), inside_nans(4, 0)]),
    scans=grid(channels=32, planes=16, groups=2),
)
def test_nothing_beside_a_view_is_read_or_written(device, op, draw, layout):
    inputs = draw(device)
    inputs = replace(inputs, {name: layout(x) for name, x in floating(inputs).items()})
    op.check(inputs)
    op.check_steps(op.cut(inputs, slice(3)))
    for x in parts(inputs["state"]).values():
        if x.is_floating_point():
            assert x._base.isnan().sum() == x._base.numel() - x.numel()


ORDERS = ["reversed", "every-other", "expanded-batch"]


@every_operator(
    {"dtype": [F32, BF16], "shape": (2, 20), "layout": ORDERS},
    attention=grid(
        shape=(2, 37),
        heads=3,
        layout=["token-major", "time-first", "channel-major", "expanded-heads", *ORDERS],
    ),
    rwkv6=grid(marks=beyond_emulation),
    rwkv7=grid(shape=(2, 40), layout=["token-major", *ORDERS], marks=beyond_emulation),
    conv=grid(shape=(2, 60), layout=["offset-1", "offset-4", *ORDERS])
    + grid(shape=(2, 60), layout="expanded-batch", activation=None),
    scans=grid(channels=32, planes=16, groups=2, layout=["offset-1", "channel-major", *ORDERS]),
    window=grid(marks=beyond_emulation),
)
def test_strides_change_no_bit(device, op, draw, layout):
    odd = on_tensors(LAYOUTS[layout], draw(device))
    dense = on_tensors(lambda x: x.clone(memory_format=torch.contiguous_format), odd)
    loss = op.random_loss(odd)
    whole = op.check(odd, **loss)
    assert_equal(whole, op.evaluate(dense, **loss))
    summed = op.check(in_form(odd, "stateless"), upstream=upstream_of_sum)
    assert_equal(summed, op.evaluate(in_form(dense, "stateless")))
    if not layout.startswith("expanded"):  # which no step may update
        stepped = {"out": op.decode(odd)} | parts(odd["state"])
        op.assert_agree(stepped, whole, op.dtype(odd))


@every_operator(
    {"dtype": F16, "shape": (2, 5), "stride": 2**31 + 64, "spacing": 640},
    attention=grid(dtype=BF16, shape=(2, 20)),
    conv=grid(stride=2**31 + 8, spacing=64, activation=None),
    scans=grid(stride=2**31 + 8, spacing=100),
)
def test_offsets_beyond_32_bits(device, op, draw, stride, spacing):
    near = draw(device)
    dtype = op.dtype(near)
    untouched = torch.UntypedStorage((stride + 8 * spacing) * dtype.itemsize, device=device)
    memory = torch.empty(0, dtype=dtype, device=device).set_(untouched)
    batched = op.per_token(near) | parts(near["state"])
    moved = {
        name: memory.as_strided(x.shape, (stride, *x.stride()[1:]), spacing * i).copy_(x)
        for i, (name, x) in enumerate(batched.items())
        if x.dtype == dtype
    }
    far = on_state(lambda x: x if x.dtype == dtype else x.clone(), replace(near, moved))
    for form in ("stateless", "given"):
        op.check(in_form(far, form))
        both = op.evaluate(in_form(far, form))
        assert torch.equal(both["out"], op.call(in_form(near, form))[0])
        alone = op.evaluate(in_form(op.pick(far, [1]), form))
        for name in op.token_results(far):
            assert torch.equal(both[name][1:], alone[name]), name
    assert torch.equal(op.decode(far), op.decode(near))
    assert_equal(parts(far["state"]), parts(near["state"]))


@beyond_emulation
@every_operator(
    {"shape": (65_538, 2), "rows": 0, "form": "empty"},
    attention=grid(heads=1, key_dim=4),
    rwkv6=grid(heads=1, key_dim=4),
    rwkv7=grid(heads=1, key_dim=4),
    ssd=grid(heads=1, key_dim=4, value_dim=4),
    scans=grid(channels=2, planes=1, rows=None, form="given"),
    window=grid(heads=1, key_dim=4),
)
def test_more_sequences_than_a_grid_axis_holds(device, op, draw, form):
    inputs = in_form(draw(device), form)
    last = {name: x[-2:] for name, x in op.results(inputs).items()}
    assert_equal(last, op.results(op.pick(inputs, [-2, -1])))


@every_operator(
    {"dtype": [F32, BF16], "shape": (1, 100), "form": "given", "counts": (2, 2)},
    attention=grid(shape=(1, 700), shared=(2, 1), key_dim=32, form="stateless", counts=(4,) * 10),
    conv=grid(dtype=F32, shape=(2, 700), channels=600, counts=(1, 2, 5)),
    window=grid(
        shape=(1, 300),
        shared=(4, 1),
        key_dim=16,
        window=70,
        sinks=4,
        weighted_heads=4,
        form="empty",
    ),
)
def test_every_run_gives_the_same_bits(device, op, draw, form, counts, threads):
    """`counts` has the threads of each run."""
    inputs = in_form(draw(device), form)
    loss = op.random_loss(inputs)
    threads(counts[0])
    first = op.check(inputs, **loss)
    for count in counts[1:]:
        threads(count)
        assert_equal(op.evaluate(inputs, **loss), first)


def scaled(factor):
    def scale(x):
        return x * factor

    scale.__name__ = f"times{factor:g}"
    return scale


def huge(x):
    return (torch.rand_like(x) - 0.5) * torch.finfo(x.dtype).max


@every_operator(
    {
        "dtype": [F32, BF16],
        "shape": (1, 70),
        "start": 43,
        "change": scaled(1.7),
        "only": None,
        "form": "stateless",
    },
    attention=grid(
        dtype=DTYPES, shape=(1, 600), heads=1, key_dim=64, start=[1, 17, 64, 599], change=huge
    )
    + grid(rule=RULES, shape=(1, 50), heads=1, start=21),
    rwkv7=grid(heads=1, change=scaled(-1.5), only=("r", "k", "v", "a", "b"), form="given"),
    window=grid(
        shape=(1, 100), window=20, sinks=0, linear_log_weight=0.0, start=50, change=scaled(9)
    ),
)
def test_later_tokens_change_no_earlier_bit(device, op, draw, start, change, only, form):
    inputs = in_form(draw(device), form)
    before = op.call(inputs)[0]
    for name in only or op.per_token(inputs):
        later = op.at(inputs[name], slice(start, None))
        later.copy_(change(later))
    after = op.call(inputs)[0]
    assert torch.equal(op.at(before, slice(start)), op.at(after, slice(start)))
    assert not torch.equal(before, after)


@every_operator(
    {"count": CASES // 4, "longest": 200, "batches": (0, 1, 2), "floor": 3, "forms": FORMS},
    attention=grid(floor=1, marks=beyond_emulation),
    rwkv6=grid(marks=beyond_emulation),
    rwkv7=grid(longest=400, batches=(1, 2), floor=1, marks=beyond_emulation),
    conv=grid(count=CASES, longest=700, batches=(0, 1, 2, 3)),
    scans=grid(count=CASES // 3 + 1),
    window=grid(count=CASES // 2, longest=141, batches=(0, 1, 2, 2), floor=1),
)
def test_random_cases(device, op, draw, count, longest, batches, floor, forms, threads):
    """LINATTN_CASES and LINATTN_SEED choose the draws."""
    for case in range(count):
        random = Random(f"{op.name},{SEED},{case}")
        torch.manual_seed(random.getrandbits(32))
        threads(random.choice([1, 2, 3]))
        is_packed = random.random() < 0.4
        length = random.randrange(random.choice([12, longest]))
        shape = (1 if is_packed else random.choice(batches), length)
        rows = random.randrange(5) if is_packed else None
        inputs = draw(device, shape, random.choice(DTYPES), rows=rows, **op.vary(random))
        if is_packed:
            cuts = sorted(random.randint(0, length) for _ in range(rows))
            inputs["cu_seqlens"] = torch.tensor([0, *cuts], device=device)
        if random.random() < 0.6:
            share = random.choice([0.1, 0.9, 0.99, random.random()])
            inputs["key_padding_mask"] = random_mask(shape, share, device)
        op.check(in_form(inputs, random.choice(forms)), floor=floor)
        if length > 0 and not is_packed:
            op.check_steps(op.cut(inputs, slice(3)), floor)
