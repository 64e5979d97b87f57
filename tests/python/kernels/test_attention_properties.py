"""Drawn shapes, strides, dtypes and options. LINATTN_CASES and LINATTN_SEED choose the draws."""

from dataclasses import dataclass, replace

import pytest
import torch
from contract import (
    BOUNDS,
    CASES,
    DTYPES,
    RULES,
    SEED,
    assert_within,
    gates,
    random_mask,
    random_state,
    tokens,
)
from descriptions import ATTENTION
from descriptions.attention import check, check_decode
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import linattn

pytestmark = pytest.mark.beyond_emulation


def drawn(test):
    profile = settings(
        max_examples=CASES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return seed(SEED)(profile(given(case=cases())(test)))


LAYOUTS = {
    "dense": lambda x: x,
    "tokens first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "reversed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


@dataclass
class Case:
    seed: int
    dtype: torch.dtype
    shape: tuple[int, int, int, int]
    value_dim: int
    heads: tuple[int, int]
    layouts: list[str]
    rule: str
    strength: float
    options: dict
    masked: float
    cuts: list[int]
    has_state: bool
    threads: int

    def build(self, device, rows=None, query_length=None):
        """The inputs, the state and the options."""
        torch.manual_seed(self.seed)
        sizes = {"heads": self.heads, "value_dim": self.value_dim, "query_length": query_length}
        inputs = tokens(self.shape, device, self.dtype, **sizes)
        options = self.options | gates(self.rule, inputs, strength=self.strength)
        layouts = [LAYOUTS[name] for name in self.layouts]
        inputs = [lay_out(x) for lay_out, x in zip(layouts, inputs, strict=False)]
        options |= {name: layouts[3](x) for name, x in ATTENTION.per_token(options).items()}
        if self.masked:
            options["key_padding_mask"] = random_mask(self.shape[::2], self.masked, device)
        state = random_state(*inputs[1:], rows=rows, normalize=options["normalize"])
        return inputs, state if self.has_state else linattn.State(*(0 * x for x in state)), options


@st.composite
def cases(draw):
    length = draw(st.integers(0, 40) | st.sampled_from([63, 64, 65, 129, 300]))
    size = st.integers(2, 40) | st.sampled_from([16, 32, 64, 72, 128, 130])
    query_heads, key_heads, heads = draw(
        st.sampled_from([(1, 1, 1), (2, 2, 2), (4, 1, 2), (1, 1, 2), (3, 1, 3), (2, 2, 4)])
    )
    feature_map = draw(st.sampled_from(["elu", "relu", "identity", "l2norm"]))
    options = {
        "feature_map": feature_map,
        "normalize": feature_map in ("elu", "relu") and draw(st.booleans()),
        # With few relu channels a denominator can be tiny, which no rounding survives.
        "eps": draw(st.sampled_from([0.5, 4.0] if feature_map == "relu" else [0.0, 1e-6, 0.5])),
        "scale": draw(st.sampled_from([None, 0.25, 1.0])),
    }
    return Case(
        seed=draw(st.integers(0, 1000)),
        dtype=draw(st.sampled_from(DTYPES)),
        shape=(draw(st.sampled_from([1, 2, 1, 3, 0])), heads, length, draw(size)),
        value_dim=draw(size),
        heads=(query_heads, key_heads),
        layouts=draw(st.lists(st.sampled_from(list(LAYOUTS)), min_size=4, max_size=4)),
        rule=draw(st.sampled_from(["plain"]) | st.sampled_from(RULES)),
        strength=draw(st.sampled_from([0.01, 0.3, 2.0])),
        options=options,
        masked=draw(st.sampled_from([0, 0, 0.3, 0.95])),
        cuts=sorted(draw(st.lists(st.integers(0, length), min_size=1, max_size=4))),
        has_state=draw(st.booleans()),
        threads=draw(st.sampled_from([1, 2, 5])),
    )


def select(inputs, options, index):
    """The call on some of its tokens."""
    return [x[:, :, index] for x in inputs], ATTENTION.cut(options, index)


def attend(inputs, options, state):
    out, final = linattn.linear_attention_with_state(*inputs, state, **options)
    return out, *final


def assert_same(actual, expected, case):
    for x, y in zip(actual, expected, strict=True):
        assert_within(x, y, 2 * BOUNDS[case.dtype], norm=y.double().norm().clamp(min=1))


@drawn
def test_every_call_matches_the_reference(device, threads, case):
    threads(case.threads)
    form = ["dense", "packed", "stateless", "steps"][case.seed % 4]
    causal = case.rule != "plain" or form != "stateless" or case.has_state
    if form == "packed":
        case = replace(case, shape=(1, *case.shape[1:]))
    rows = len(case.cuts) if form == "packed" else None
    inputs, state, options = case.build(device, rows, None if causal else case.cuts[-1] + 3)
    if form == "packed":
        options["cu_seqlens"] = torch.tensor([0, *case.cuts], device=device)
    if form == "steps" and case.shape[2] > 0:
        inputs, options = select(inputs, options, slice(5))
        check_decode(inputs, state, floor=1, **options)
    elif form == "stateless":
        check(inputs, is_causal=causal, floor=1, **options)
    else:
        check(inputs, state if case.has_state else None, floor=1, **options)


@drawn
def test_splitting_a_sequence_changes_nothing(device, threads, case):
    threads(case.threads)
    inputs, state, options = case.build(device)
    whole, outs = attend(inputs, options, state), []
    for begin, end in zip([0, *case.cuts], [*case.cuts, None], strict=True):
        out, *state = attend(*select(inputs, options, slice(begin, end)), state)
        outs.append(out)
    assert_same((torch.cat(outs, 2), *state), whole, case)


@drawn
def test_packing_changes_nothing(device, threads, case):
    threads(case.threads)
    inputs, state, options = replace(case, shape=(1, *case.shape[1:])).build(device, len(case.cuts))
    offsets = [0, *case.cuts]
    out, kv, z = attend(
        inputs, options | {"cu_seqlens": torch.tensor(offsets, device=device)}, state
    )
    for n, index in enumerate(map(slice, offsets, case.cuts)):
        alone = attend(*select(inputs, options, index), state.select([n]))
        assert_same((out[:, :, index], kv[n : n + 1], z[n : n + 1]), alone, case)
    assert not out[:, :, offsets[-1] :].any()


@drawn
def test_padding_changes_nothing(device, threads, case):
    threads(case.threads)
    inputs, state, options = replace(case, masked=0).build(device)
    ignored = random_mask(case.shape[2], 0.4, device)
    expected = attend(*select(inputs, options, ~ignored), state)

    def spoil(x):
        return x.masked_fill(ignored.view(-1, *[1] * (x.dim() - 3)), torch.nan)

    options |= {name: spoil(x) for name, x in ATTENTION.per_token(options).items()}
    options["key_padding_mask"] = ignored.expand(case.shape[0], -1)
    out, *final = attend([inputs[0], *map(spoil, inputs[1:])], options, state)
    assert_same((out[:, :, ~ignored], *final), expected, case)
