"""Attention's steps of a few tokens, which read a state once for a whole group of them."""

import math

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F16, F32, random_mask
from serving import Request, check_step, with_pool

import linattn

pytestmark = [pytest.mark.usefixtures("fresh_memory_holds_nan"), pytest.mark.beyond_emulation]

# The CPU works straight on a half-precision pool only if its rows are a multiple of 64 wide.
WHOLE = {"key_dim": 64, "value_dim": 64}
RULES = {
    "attention": grid(rule=["plain", "channel"], shared=(2, 1), **WHOLE),
    "gated_delta_rule": grid(per_channel=False, heads=1, key_heads=1, **WHOLE)
    + grid(per_channel=True, heads=1, key_heads=1, query_heads=2, key_dim=70, value_dim=84),
    "rwkv6": grid(heads=1, key_dim=64),
    "rwkv7": grid(heads=1, key_dim=64),
    "ssd": grid(heads=1, **WHOLE) + grid(heads=1, pool=F16, **WHOLE),
    "conv": [],
    "scans": [],
    "window": [],
}
LENGTHS = range(1, 7)


@every_operator({"dtype": F32, "pool": [F32, BF16]}, **RULES)
def test_groups_of_every_size(device, op, draw, pool):
    """The mask leaves some groups with fewer writes than tokens, and some with none."""
    plain = [Request(n, n) for n in LENGTHS]
    moved = [Request(n, n, read=0, snapshot=(n - n % 2, 6 + n)) for n in LENGTHS]
    drafts = [Request(6, n, accepted=n) for n in LENGTHS]
    inputs = draw(device, (1, 36), rows=13)
    masked = inputs | {"key_padding_mask": random_mask((1, 36), 0.4, device)}
    for is_transposed, call in [(False, inputs), (True, inputs), (pool == BF16, masked)]:
        for requests, dry_run in [(plain, False), (plain, True), (moved, False), (drafts, False)]:
            own = with_pool(call, pool, is_transposed=is_transposed)
            check_step(op, own, requests, dry_run=dry_run)


@pytest.mark.parametrize("length", [1, 3])
def test_a_nan_decay_stays_in_its_sequence(device, length):
    """The key does not fill its last vector, whose other lanes the decay reaches too."""
    q, k, v = torch.randn(3, 2, 1, length, 5, device=device)
    log_decay = torch.tensor([math.nan, -0.1], device=device).view(2, 1, 1).expand(2, 1, length)
    state = torch.randn(2, 1, 5, 5, device=device), torch.ones(2, 1, 5, device=device)
    out = linattn.decode_step(q, k, v, state, log_decay=log_decay)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()
