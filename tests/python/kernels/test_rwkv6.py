"""What RWKV-6's kernels have beyond the shared tests."""

import pytest
import torch
from contract import BF16, F16, F32, assert_equal, random_mask, short, single_and_half
from descriptions import RWKV6
from descriptions.arguments import on_state
from layouts import LAYOUTS


@pytest.mark.parametrize(("dtype", "size"), [(F32, 1), (F32, 20), (BF16, 64), (F16, 40)], ids=short)
def test_packed_sequences_across_segments(device, dtype, size):
    """The first and the last token of some are ignored."""
    inputs = RWKV6.draw(device, (1, 140), dtype, rows=4, heads=1, key_dim=size, value_dim=24)
    mask = random_mask((1, 140), 0.1, device)
    mask[0, [32, 63]] = True
    offsets = torch.tensor([0, 32, 32, 64, 135], device=device)
    RWKV6.check(inputs | {"cu_seqlens": offsets, "key_padding_mask": mask, "scale": 0.5})


@single_and_half
@pytest.mark.parametrize("single", ["r", "k", "rk", "kv"])
def test_one_head_for_all(device, dtype, single):
    inputs = RWKV6.draw(device, (2, 20), dtype, heads=3, single=single)
    for length in (0, 3, 20):
        RWKV6.check(RWKV6.cut(inputs, slice(length)))
    RWKV6.check_steps(RWKV6.cut(inputs, slice(2)))


@single_and_half
@pytest.mark.parametrize("gate", [0, -5, -20])
def test_strong_and_weak_decay(device, dtype, gate):
    inputs = RWKV6.draw(device, (1, 70), dtype, heads=1)
    inputs["w"].fill_(gate)
    RWKV6.check(inputs, floor=1e-30)


@single_and_half
def test_a_token_reads_the_state_that_it_clears(device, dtype):
    inputs = RWKV6.draw(device, (1, 50), dtype, strength=0.1)
    inputs["w"][:, [0, 15, 16, 32, 33]] = -torch.inf
    assert not RWKV6.check(inputs)["dw"][:, [0, 15, 16, 32, 33]].any()


@single_and_half
@pytest.mark.parametrize("values_first", [False, True])
def test_steps_on_a_state_of_several_tiles(device, dtype, values_first):
    inputs = RWKV6.draw(device, (2, 3), dtype, key_dim=140, value_dim=70, scale=0.5)
    RWKV6.check_steps(on_state(LAYOUTS["channel-major"], inputs) if values_first else inputs)


def test_a_bonus_in_half_precision(device):
    inputs = RWKV6.draw(device, (1, 20), BF16)
    narrow = inputs["u"].bfloat16()
    wide = RWKV6.evaluate(inputs | {"u": narrow.float()})
    assert_equal(RWKV6.evaluate(inputs | {"u": narrow}), wide | {"du": wide["du"].bfloat16()})
