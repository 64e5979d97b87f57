"""The named recurrences under torch.compile."""

import pytest
import torch
from contract import assert_within
from named_models import STEPS, B, H, K, T, V, one_token

from linattn import models


def test_compiled_ssd_passes_a_gradient_to_the_projection_of_dt():
    x, b, projection = torch.randn(B, T, H, V), torch.randn(B, T, 2, K), torch.nn.Linear(K, H)

    def loss():
        return models.ssd(x, projection(b[:, :, 0]), -torch.ones(H), b, b, dt_softplus=True).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_within(*(torch.autograd.grad(f(), projection.weight)[0] for f in (compiled, loss)), 1e-5)


@pytest.mark.parametrize("name", ["rwkv6", "kda", "ssd"])
def test_a_compiled_step_updates_the_state(name):
    _, tokens, parameters, state = one_token(name, 2, 2)
    twin = state.clone()
    compiled = torch.compile(STEPS[name], fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        out = compiled(*tokens, *parameters, state)
    assert_within(out, STEPS[name](*tokens, *parameters, twin), 1e-6)
    assert_within(state, twin, 1e-6)
