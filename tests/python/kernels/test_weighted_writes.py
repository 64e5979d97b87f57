"""weighted_attention, the operator behind mamba3 and mlstm, which get the shared tests."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from contract import BF16, F16, F32, F64, FLOAT32_DECAY_GRAD, random_mask, short
from descriptions.base import NamedModel

from linattn.models._attend import attend, attend_step


def on_kernels(q, k, v, g, initial_state, output_final_state, **options):
    options = {"key_padding_mask": None, "cu_seqlens": None} | options
    return attend(q, k, v, g, initial_state, output_final_state, **options)


def step_on_kernels(q, k, v, g, state, **options):
    return attend_step(q, k, v, g, state, key_padding_mask=None, slots=None, **options)


def token_by_token(q, k, v, g, weight, scale, initial_state, output_final_state, **options):
    own, mask = options.get("own_weight", weight), options.get("key_padding_mask")
    offsets = options.get("cu_seqlens")
    spans = [(b, 0, v.size(1)) for b in range(len(v))]
    if offsets is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(offsets.tolist())]
    heads = max(q.size(2), v.size(2))
    out, states = v.new_zeros(*v.shape[:2], heads, v.size(3)), []

    def for_each(x, count):
        return x.repeat_interleave(count // len(x), 0)

    for n, (b, first, end) in enumerate(spans):
        state = initial_state[n]
        for t in range(first, end):
            if mask is not None and mask[b, t]:
                continue
            write = for_each(k[b, t], v.size(2))[:, :, None] * v[b, t, :, None]
            state = g[b, t, :, None, None].exp() * state
            seen = for_each(state + own[b, t, :, None, None] * write, heads)
            out[b, t] = scale * (for_each(q[b, t], heads)[:, :, None] * seen).sum(1)
            state = state + weight[b, t, :, None, None] * write
        states.append(state)
    return out, torch.stack(states) if output_final_state else None


class Weighted(NamedModel):
    name = "weighted"
    tokens = ("q", "k", "v", "g", "weight", "own_weight")
    lowered = ("v", "q", "k")
    library = SimpleNamespace(weighted=on_kernels, weighted_step=step_on_kernels)
    reference = SimpleNamespace(weighted=token_by_token)

    def draw(
        self, device, shape, dtype=F32, *, rows=None, heads=(1, 1, 1), sizes=(16, 8), own=True
    ):
        """`heads` are those of q, k and v, and `sizes` are K and V. The weights have both signs."""
        widths = (sizes[0], *sizes)
        drawn = {
            x: torch.randn(*shape, *each) for x, *each in zip("qkv", heads, widths, strict=True)
        }
        drawn["g"] = -0.3 * torch.rand(*shape, heads[2])
        drawn |= {name: torch.randn(*shape, heads[2]) for name in self.tokens[4 : 5 + own]}
        drawn["state"] = torch.randn(shape[0] if rows is None else rows, heads[2], *sizes)
        return self.in_dtypes(drawn, device, dtype, "g", "weight") | {"scale": 0.4}

    def bound(self, name, result, dtype):
        if (name, dtype) == ("dg", F32):
            return FLOAT32_DECAY_GRAD[3]
        return super().bound(name, result, dtype)


WEIGHTED = Weighted()
with_and_without_own = pytest.mark.parametrize("own", [True, False], ids=["own", "plain"])


@with_and_without_own
@pytest.mark.parametrize(
    ("dtype", "heads", "sizes"),
    [
        (F64, (4, 1, 2), (3, 5)),
        (F32, (1, 1, 2), (20, 33)),
        (BF16, (1, 1, 2), (64, 72)),
        (BF16, (2, 1, 1), (136, 8)),
        (F16, (1, 1, 1), (24, 40)),
    ],
    ids=short,
)
def test_packed_and_padded_sequences(device, dtype, heads, sizes, own):
    inputs = WEIGHTED.draw(device, (1, 90), dtype, rows=3, heads=heads, sizes=sizes, own=own)
    inputs["g"][:, 40] = -math.inf
    mask = random_mask((1, 90), 0.2, device)
    offsets = torch.tensor([0, 3, 3, 85], device=device)
    inputs = WEIGHTED.with_nans(inputs, mask) | {"key_padding_mask": mask, "cu_seqlens": offsets}
    WEIGHTED.check(inputs)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_one_head_that_is_split(device, dtype):
    WEIGHTED.check(WEIGHTED.draw(device, (1, 600), dtype, sizes=(32, 32)))


@with_and_without_own
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_few_tokens(device, dtype, own):
    inputs = WEIGHTED.draw(device, (2, 3), dtype, heads=(2, 1, 2), own=own)
    WEIGHTED.check(inputs)
    if not own:
        WEIGHTED.check_steps(inputs)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=short)
def test_an_output_has_no_bit_of_its_own_tokens_weight(device, dtype):
    inputs = WEIGHTED.draw(device, (1, 70), dtype, sizes=(32, 32))
    before = WEIGHTED.call(inputs)[0]
    for t in (0, 17, 31, 69):
        weight = inputs["weight"].clone()
        weight[:, t] *= 1000
        after = WEIGHTED.call(inputs | {"weight": weight})[0]
        assert torch.equal(after[:, : t + 1], before[:, : t + 1])
        assert t == 69 or not torch.equal(after, before)
