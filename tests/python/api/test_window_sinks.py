"""A WindowState is refused under other sinks, even where its shapes fit."""

import copy
import io

import pytest
import torch
from contract import tokens

from linattn import WindowState, reference, windowed_attention_with_state, windowed_decode_step
from linattn.nn import WindowedAttention

OWN, OTHER = {"window": 8, "sinks": 2}, {"window": 10}
MESSAGE = "made with sinks=2, and cannot be used with sinks=0"


def prompt(device, call=windowed_attention_with_state):
    return call(*tokens((2, 2, 30, 4), device), **OWN)[1]


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


STATES = {
    "returned": prompt,
    "reference": lambda device: prompt(device, reference.windowed_attention_with_state),
    "zeros": lambda device: WindowState.zeros(2, 2, 4, 4, **OWN, device=device),
    "init_state": lambda device: WindowedAttention(8, 2, **OWN).to(device).init_state(2),
    "methods": lambda device: prompt("cpu").clone().detach().select([1, 0]).to(device),
    "rebuilt": lambda device: WindowState(*prompt(device)),
    "deepcopy": lambda device: copy.deepcopy(prompt(device)),
    "stored": lambda device: saved_and_loaded(prompt(device)),
}


@pytest.mark.parametrize("source", STATES)
@torch.no_grad()
def test_a_state_of_other_sinks_is_refused_and_left_alone(device, source):
    state, token = STATES[source](device), tokens((2, 2, 1, 4), device)
    layer, x = WindowedAttention(8, 2, **OTHER).to(device), torch.randn(2, 1, 8, device=device)
    before = state.clone()
    for call in (
        lambda: windowed_decode_step(*token, state, **OTHER),
        lambda: windowed_attention_with_state(*token, state, **OTHER),
        lambda: reference.windowed_attention_with_state(*token, state, **OTHER),
        lambda: layer.step(x, state),
        lambda: layer.step_(x, state),
        lambda: layer.init_state(2).assign_([0, 1], state),
    ):
        with pytest.raises(ValueError, match=MESSAGE):
            call()
    assert all(map(torch.equal, state, before))
    expected = windowed_attention_with_state(*token, before, **OWN)[0]
    torch.testing.assert_close(windowed_decode_step(*token, state, **OWN), expected)


def test_compiled_calls_record_and_check_the_sinks():
    compiled = torch.compile(windowed_attention_with_state, fullgraph=True, backend="aot_eager")
    state, token = prompt("cpu", compiled), tokens((2, 2, 1, 4), "cpu")
    state = compiled(*token, state, **OWN)[1]
    with pytest.raises(ValueError, match=MESSAGE):
        windowed_decode_step(*token, state, **OTHER)
    with pytest.raises((ValueError, RuntimeError), match="made with sinks"):
        compiled(*token, state, **OTHER)
