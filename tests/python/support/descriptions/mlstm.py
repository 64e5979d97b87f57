"""The mLSTM, which Python composes from its gates, its divisor and weighted attention."""

import pytest
import torch
from contract import BF16, F32, FLOAT32_DECAY_GRAD

from descriptions.base import NamedModel
from linattn.models import MLSTMState


class MLstm(NamedModel):
    name = "mlstm"
    tokens = ("q", "k", "v", "i", "f")
    lowered = ("v", "q", "k")
    marks = (pytest.mark.beyond_emulation,)  # kernels/test_mlstm.py runs its own kernels there

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=2,
        query_heads=None,
        key_heads=None,
        key_dim=16,
        value_dim=8,
        wide=(),
    ):
        """Queries and keys are not negative, as the bounds ask of a normalised call. The first
        head's input gate is so low that its divisor is exp(-m), and the others' is the sum."""
        rows = shape[0] if rows is None else rows
        levels = torch.where(torch.arange(heads) == 0, -8.0, 3.0)
        drawn = {"q": torch.rand(*shape, query_heads or heads, key_dim)}
        drawn |= {"k": torch.randn(*shape, key_heads or heads, key_dim).relu()}
        drawn |= {"v": torch.randn(*shape, heads, value_dim)}
        drawn |= {"i": torch.randn(*shape, heads) + levels, "f": torch.randn(*shape, heads) + 2}
        drawn |= {"kv": torch.randn(rows, heads, key_dim, value_dim)}
        drawn |= {"z": torch.rand(rows, heads, key_dim), "m": torch.randn(rows, heads) + levels}
        inputs = self.in_dtypes(drawn, device, dtype, *wide)
        state = MLSTMState(*(inputs.pop(name) for name in MLSTMState._fields))
        return inputs | {"state": state}

    def bound(self, name, result, dtype):
        if name in ("di", "df") and dtype == F32:
            return FLOAT32_DECAY_GRAD[3]
        return super().bound(name, result, dtype)

    def norm(self, name, norm_of, inputs, floor):
        """These are each the sum of two calls' rounded gradients, which partly cancel."""
        usual = {"dq": "dv", "dk": "dv", "df": "di"} if self.dtype(inputs) == BF16 else {}
        return max(floor, norm_of(name), norm_of(usual.get(name, name)))


MLSTM = MLstm()
