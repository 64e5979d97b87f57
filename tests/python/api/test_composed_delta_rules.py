"""gated_delta_product and gdn2, with raw gates and every keyword of serving. test_models.py and
test_model_steps.py have what they share with the other named models."""

import math

import pytest
import torch
from contract import BF16, F32, F64, assert_equal, random_mask, short
from descriptions.arguments import for_reference, on_state, without
from descriptions.delta import DELTA_PRODUCT, GDN2
from serving import Request, check_step

import linattn

both = pytest.mark.parametrize("op", [DELTA_PRODUCT, GDN2], ids=lambda op: op.name)


@both
@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=short)
@pytest.mark.parametrize("lower_bound", [None, -1.0])
def test_raw_gates_under_a_mask_and_packing(device, op, dtype, lower_bound):
    inputs = op.draw(device, (1, 30), dtype, rows=3, lower_bound=lower_bound)
    mask = random_mask((1, 30), 0.2, device)
    inputs |= {"key_padding_mask": mask, "cu_seqlens": torch.tensor([0, 9, 9, 27], device=device)}
    op.check(op.with_nans(inputs, mask | (torch.arange(30, device=device) >= 27)))


@pytest.mark.parametrize("writes", [1, 2])
def test_a_product_without_gates_and_with_more_query_heads(device, writes):
    inputs = DELTA_PRODUCT.draw(device, (2, 9), writes=writes, query_heads=8)
    inputs = without(inputs, "A_log", "dt_bias", "use_gate_in_kernel") | {"g": None}
    DELTA_PRODUCT.check(inputs | {"allow_neg_eigval": True})


@both
def test_a_log_decay_of_minus_infinity_resets_the_state(device, op):
    inputs = without(op.draw(device, (2, 9)), "A_log", "dt_bias", "use_gate_in_kernel")
    inputs["g"] = -inputs["g"].abs()
    inputs["g"][:, 4] = -math.inf
    op.check(inputs)


@both
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_a_call_without_tokens(device, op, shape):
    inputs = op.draw(device, shape)
    out, state = op.call(inputs)
    assert out.shape == (*shape, 4, 8)
    assert torch.equal(state, inputs["state"])


@both
def test_serving_counts_tokens(device, op):
    requests = [Request(1, 3), Request(20, 0, read=5, snapshot=(7, 4)), Request(2, -1)]
    requests += [Request(0, 2, read=5), Request(3, 1, read=-1)]
    inputs = op.draw(device, (1, 28), rows=6)
    check_step(op, inputs | {"key_padding_mask": random_mask((1, 28), 0.2, device)}, requests)
    drafts = op.draw(device, (2, 4), rows=3)
    check_step(op, drafts, [Request(4, 2), Request(4, 2)], is_packed=False, dry_run=True)
    commits = [Request(4, 2, accepted=3, snapshot=(1, 1)), Request(4, 0, accepted=0)]
    check_step(op, drafts, commits, is_packed=False)


@both
def test_bits_depend_on_neither_later_tokens_nor_the_batch(device, op):
    inputs = op.draw(device, (3, 70), key_dim=7)
    with linattn.batch_invariant():
        out, state = op.call(inputs)
        first = op.pick(inputs, [1])
        pieces = [op.step(op.cut(first, times)) for times in (slice(64), slice(64, 70))]
    assert torch.equal(torch.cat(pieces, 1), out[1:2])
    assert torch.equal(first["state"], state[1:2])
    later = (torch.arange(70, device=device) >= 37).expand(3, 70)
    changed = op.on_tokens(torch.clone, inputs)
    for x in op.per_token(changed).values():
        x[later] = torch.rand_like(x[later])
    assert torch.equal(op.call(changed)[0][:, :37], op.call(inputs)[0][:, :37])


@both
def test_one_graph_holds_the_call_and_the_step(op):
    inputs = op.draw("cpu", (1, 5), F64, rows=2) | {"cu_seqlens": torch.tensor([0, 2, 5])}

    def call_and_step(inputs):
        return {"out": op.call(inputs)[0], "step": op.step(inputs), "state": inputs["state"]}

    compiled = torch.compile(call_and_step, fullgraph=True, backend="eager")
    assert_equal(compiled(on_state(torch.clone, inputs)), call_and_step(for_reference(inputs)))


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (DELTA_PRODUCT, {"accepted": [5]}, r"got 15 .*counted in writes, 3 for each token"),
        (DELTA_PRODUCT, {"accepted": torch.tensor([True])}, "accepted must be int32 or int64"),
        (DELTA_PRODUCT, {"k": torch.zeros(1, 4, 2, 2, 16)}, r"v must .* shape \[1, 8, 4, 8\]"),
        (DELTA_PRODUCT, {"g": torch.zeros(1, 12, 4)}, r"g must .* shape \[1, 4, 4\]"),
        (DELTA_PRODUCT, {"g": None}, "use_gate_in_kernel and its weights need g"),
        (DELTA_PRODUCT, {"key_padding_mask": torch.zeros(1, 12) > 0}, r"shape \[1, 4\]"),
        (GDN2, {"use_gate_in_kernel": False}, "A_log, dt_bias and lower_bound need use_gate"),
        (GDN2, {"b": torch.zeros(1, 4, 4, 1)}, r"b must .* shape \[1, 4, 4, 16\]"),
        (GDN2, {"w": torch.zeros(1, 4, 4, 8).long()}, "w must have a floating dtype"),
        (GDN2, {"A_log": torch.zeros(4, requires_grad=True)}, "A_log requires a gradient"),
    ],
)
def test_a_refused_step_names_the_cause_and_changes_nothing(op, changes, message):
    inputs = op.draw("cpu", (1, 4))
    before = inputs["state"].clone()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"linattn: .*{message}"):
        op.step(inputs | changes)
    assert torch.equal(inputs["state"], before)
