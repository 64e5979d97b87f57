"""The states that a long gated call carries from each of its segments to the next.

The decays are so weak that the first token still counts at the last, so any carry that is lost,
forward or backward, breaks the bounds.
"""

import pytest
import torch
from contract import BF16, F16

from linattn.check import _operators as operators
from linattn.check._measure import Case, measure


def decay_per_token(draw):
    return operators.attention(draw, draw.decays(1), feature_map="identity", normalize=False)


CASES = [
    Case(operator, dtype, size, length=1100, heads=1, batch=1)
    for operator, dtype, size in [
        (decay_per_token, BF16, 128),
        (operators.attention_with_token_decay, BF16, 64),
        (operators.attention_with_channel_decay, F16, 32),
        (operators.gla, BF16, 32),
        (operators.gated_delta_rule, BF16, 128),
        (operators.gated_delta_rule, F16, 32),
        (operators.kda, BF16, 128),
        (operators.rwkv7, BF16, 64),
    ]
]
# On one head dA is a single number, which may vanish by chance.
CASES.append(Case(operators.ssd, BF16, 64, length=1100, heads=3, batch=1))


@pytest.mark.beyond_emulation
@pytest.mark.parametrize("case", CASES, ids=str)
def test_carries_between_the_segments_of_a_long_call(device, threads, case):
    threads(4 * case.heads)
    phases = measure(case, torch.device(device))
    assert [(x.name, error) for x in phases for error in x.errors if not error.passes] == []
