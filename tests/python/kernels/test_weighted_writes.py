"""weighted_attention, the operator behind mamba3 and mlstm, which get the shared tests."""

import math

import pytest
import torch
from contract import BF16, F16, F32, F64, random_mask, short
from descriptions.weighted import WEIGHTED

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


@pytest.mark.parametrize(
    ("dtype", "rank", "sizes"),
    [(F64, 16, (3, 5)), (F32, 2, (20, 33)), (BF16, 4, (136, 40)), (F16, 8, (24, 8))],
    ids=short,
)
def test_tokens_of_several_positions(device, dtype, rank, sizes):
    inputs = WEIGHTED.draw(device, (1, 96), dtype, rows=2, heads=(1, 1, 2), sizes=sizes)
    mask = random_mask((1, 96), 0.2, device)
    offsets = torch.tensor([0, rank, 96 - rank], device=device)
    inputs = WEIGHTED.with_nans(inputs, mask) | {"key_padding_mask": mask, "cu_seqlens": offsets}
    WEIGHTED.check(inputs | {"rank": rank})


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_one_head_that_is_split(device, dtype):
    WEIGHTED.check(WEIGHTED.draw(device, (1, 604), dtype, sizes=(32, 32)) | {"rank": 4})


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
