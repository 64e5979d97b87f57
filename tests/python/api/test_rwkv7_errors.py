"""What RWKV-7 refuses."""

import pytest
import torch
from descriptions import RWKV7

from linattn.models import rwkv7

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
        rwkv7(**dict.fromkeys(RWKV7.tokens, X) | changes)
