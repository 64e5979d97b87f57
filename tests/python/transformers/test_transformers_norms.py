"""The gated norms of accelerated layers, against the untouched ones."""

import copy

import pytest
import torch
from contract import assert_within
from tiny_models import DELTAS, MAMBAS, make_model, our_calls

from linattn.integrations.transformers import accelerate


def gated_norm(model):
    return next(x for x in model.modules() if type(x).__name__.endswith("RMSNormGated"))


def compare(untouched):
    """Runs both norms with a random weight and a large eps, and returns our operators' names."""
    theirs = gated_norm(untouched)
    theirs.weight.data.normal_()
    theirs.variance_epsilon = 0.3
    ours = gated_norm(accelerate(copy.deepcopy(untouched)))
    x, gate = torch.randn(2, 2, 3, len(ours.weight))
    assert_within(ours(x, gate), theirs(x, gate), 1e-6)
    return our_calls(lambda: ours(x, gate))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in MAMBAS | DELTAS),
        ("falcon_h1", {"mamba_n_groups": 2, "mamba_norm_before_gate": False}),
        ("falcon_h1", {"mamba_n_groups": 2, "mamba_norm_before_gate": True}),
        ("qwen4_text", {"output_gate_type": "sigmoid"}),
    ],
)
def test_a_norm_runs_on_our_kernel(name, changes):
    assert compare(make_model(name, **changes)) == {"gated_rms_norm"}


def test_a_norm_with_another_activation_or_forward_is_left_alone():
    model = make_model("qwen3_5_text")
    norm = gated_norm(model)
    norm.activation = "gelu"
    assert compare(model) == set()

    class DoubledRMSNormGated(type(norm)):
        def forward(self, x, gate):
            return 2 * super().forward(x, gate)

    norm.activation, norm.__class__ = "silu", DoubledRMSNormGated
    assert compare(model) == set()
