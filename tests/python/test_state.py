import io

import numpy as np
import pytest
import torch
from contract import BF16, F32, F64

import linattn


def numbered_state():
    return linattn.State(torch.arange(24.0).view(3, 1, 2, 4), torch.arange(6.0).view(3, 1, 2))


def test_zeros():
    state = linattn.State.zeros(2, 3, 4, 5, dtype=BF16)
    assert (state.kv.shape, state.z.shape, state.kv.dtype) == ((2, 3, 4, 5), (2, 3, 4), F32)
    state = linattn.State.zeros(2, 3, 4, 5, normalize=False, dtype=F64)
    assert (state.z.shape, state.z.dtype) == ((2, 3, 0), F64)


def test_select_and_clone_copy():
    state = numbered_state()
    for indices in (
        [2, 2, 0],
        torch.tensor([2, 2, 0]),
        np.array([2, 2, 0]),
        [*torch.tensor([2, 2, 0])],
    ):
        chosen = state.select(indices)
        assert chosen.z[:, 0, 0].tolist() == [4, 4, 0]
        assert chosen.kv[:, 0, 0, 0].tolist() == [16, 16, 0]
    for x in (*state.select([1]), *state.clone()):
        x.zero_()
    assert all(map(torch.equal, state, numbered_state()))


@pytest.mark.parametrize(
    "state",
    [numbered_state(), linattn.WindowState.zeros(3, 1, 2, 4, window=2)],
    ids=["linear", "window"],
)
@pytest.mark.parametrize(
    "indices",
    [
        [True, False],
        (2, True),
        [0.5],
        np.array([True, False, True]),
        [*torch.tensor([True, False, True])],
        torch.tensor([True, False, True]),
        torch.tensor([1, 0, 1], dtype=torch.uint8),
    ],
    ids=repr,
)
def test_select_refuses_what_is_no_row_number(state, indices):
    with pytest.raises(TypeError, match="linattn: indices must be int"):
        state.select(indices)
    assert [len(x) for x in state.select([])] == [0] * len(state)


def test_detach_and_to():
    state = linattn.State(*(x.requires_grad_() for x in numbered_state()))
    assert not any(x.requires_grad for x in state.detach())
    assert all(x.is_meta for x in state.to("meta"))


def test_a_default_torch_load_opens_it_under_its_permanent_name():
    file = io.BytesIO()
    torch.save(numbered_state(), file)
    assert b"linattn\nState" in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert isinstance(loaded, linattn.State)
    assert all(map(torch.equal, loaded, numbered_state()))
