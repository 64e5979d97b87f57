"""Every operator under opcheck, torch.compile, torch.export, torch.func and autocast."""

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F32, F64, assert_equal, assert_within, random_mask, script
from descriptions.arguments import (
    as_leaves,
    floating,
    for_reference,
    in_form,
    on_state,
    on_tensors,
    parts,
    replace,
    tensors,
    without,
)
from layouts import LAYOUTS
from programs import exported
from serving import Request, keywords, with_pool
from torch._dynamo.testing import CompileCounterWithBackend

import linattn
from linattn.feature_maps import Learned


@pytest.fixture(autouse=True)
def no_earlier_compilations():
    torch.compiler.reset()


SMALL = {"key_dim": 4, "value_dim": 3, "shared": (4, 1)}


@every_operator(
    {"is_packed": True, "has_slots": True, "layout": None, "stateless": {}},
    attention=grid(**SMALL, layout="token-major", has_slots=False, stateless={"is_causal": False})
    + grid(**SMALL, layout="token-major", has_slots=False, rule=["constant", "delta+channel"]),
    rwkv7=grid(key_dim=8, is_packed=False, has_slots=False),
    conv=grid(channels=4, taps=3, stateless={"bias": None}),
    scans=grid(channels=4, dt_softplus=False),
    window=grid(key_dim=4, shared=(2, 1), held=(1, 8), stateless={"feature_map": None}),
    mlstm=[],  # test_mlstm_operators.py has its two
)
def test_opcheck(device, op, draw, is_packed, has_slots, layout, stateless):
    inputs = draw(device, (1 if is_packed else 2, 9), rows=2)
    token = on_tensors(torch.clone, op.cut(inputs, slice(1)))
    if has_slots:
        token["slots"] = torch.tensor([1], device=device)
    elif is_packed:
        token = op.pick(token, [0])
    inputs = as_leaves(op.on_tokens(LAYOUTS[layout], inputs) if layout else inputs)
    packing = {}
    if is_packed:
        inputs["key_padding_mask"] = random_mask((1, 9), 0.3, device)
        packing["cu_seqlens"] = torch.tensor([0, 4, 9], device=device)
    calls = [without(inputs, "state") | stateless, inputs | packing, token]
    for name, call in zip(op.schemas, calls, strict=True):
        operator, given = getattr(torch.ops.linattn, name).default, op.schema_arguments(call)
        arguments = [given.get(x.name, x.default_value) for x in operator._schema.arguments]
        report = torch.library.opcheck(operator, tuple(arguments))
        assert set(report.values()) == {"SUCCESS"}


def with_gradients(results, inputs):
    loss = sum(x.sum() for x in results.values() if x.is_floating_point())
    leaves = floating(inputs)
    grads = torch.autograd.grad(loss, [*leaves.values()])
    return results | {"d" + name: x for name, x in zip(leaves, grads, strict=True)}


@every_operator(
    {"form": "given", "layout": None, "dynamic": None},
    attention=grid(rule="delta+token"),
    rwkv7=grid(key_dim=8, scale=0.5, dynamic=True),
    conv=grid(form="stateless", layout="channel-major"),
)
def test_one_compilation_serves_every_length(device, op, draw, form, layout, dynamic):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(op.results, backend=counter, fullgraph=True, dynamic=dynamic)
    for length in (64, 65, 200):
        inputs = in_form(draw(device, (2, length)), form)
        inputs = as_leaves(op.on_tokens(LAYOUTS[layout], inputs) if layout else inputs)
        assert_equal(*(with_gradients(call(inputs), inputs) for call in (compiled, op.results)))
    assert 1 <= counter.frame_count <= 2  # torch compiles the first length as a constant


@every_operator(
    {"shape": (2, 1), "rows": 3},
    window=grid(heads=1, held=(0, 9, 9), feature_map=Learned(1, 8, 6)),
)
@torch.no_grad()
def test_a_compiled_step_updates_the_pool(device, op, draw):
    inputs = draw(device)
    inputs["slots"] = torch.tensor([2, 0], device=device)
    eager, before = on_state(torch.clone, inputs), parts(on_state(torch.clone, inputs)["state"])
    out = torch.compile(op.step, backend="aot_eager", fullgraph=True)(inputs)
    assert torch.equal(out, op.step(eager))
    assert_equal(parts(inputs["state"]), parts(eager["state"]))
    for name, x in parts(inputs["state"]).items():
        assert not torch.equal(x, before[name]), name
        assert torch.equal(x[1], before[name][1]), name


REQUESTS = [Request(9, 0, read=3, snapshot=(4, 2)), Request(1, 1, read=-1)]
DRAFTS = [Request(9, 0, accepted=2), Request(1, 1, accepted=0)]


class Serve(torch.nn.Module):
    """Verifies the drafts, commits them, and then serves the requests."""

    def __init__(self, op, example):
        super().__init__()
        self.op, self.example = op, example
        self.requests, self.drafts = keywords(REQUESTS, True), keywords(DRAFTS, True)

    def forward(self, given):
        inputs = replace(self.example, given)
        verified = self.op.step(inputs | without(self.drafts, "accepted") | {"dry_run": True})
        committed = self.op.step(inputs | self.drafts)
        return verified, committed, self.op.step(inputs | self.requests)


@every_operator({"shape": (1, 10), "rows": 4})
@torch.no_grad()
def test_serving_is_compiled_and_exported(op, draw):
    inputs = with_pool(draw("cpu"), BF16)
    module, eager = Serve(op, inputs), tensors(with_pool(inputs))
    expected = module(eager)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for program in (compiled, exported(module, (tensors(with_pool(inputs)),)).module()):
        given = tensors(with_pool(inputs))
        assert all(map(torch.equal, program(given), expected))
        assert_equal(given, eager)


def test_scripted_steps_take_the_keywords_of_serving():
    def serve(x, weight, conv, kv, z, offsets, rows):
        slots, cached, snapshots, counts = rows.unbind()
        y = linattn.causal_conv1d_step(
            x, weight, None, conv, slots=cached, cu_seqlens=offsets, dry_run=True
        )[:, None]
        linattn.causal_conv1d_step(
            x,
            weight,
            None,
            conv,
            slots=slots,
            cu_seqlens=offsets,
            read_slots=cached,
            snapshot_at=counts - 1,
            snapshot_slots=snapshots,
            accepted=counts,
        )
        linattn.decode_step(
            y,
            y,
            y,
            (kv, z),
            slots=slots,
            cu_seqlens=offsets,
            read_slots=cached,
            snapshot_at=counts - 1,
            snapshot_slots=snapshots,
            accepted=counts,
        )
        return linattn.decode_step(y, y, y, (kv, z), slots=slots, cu_seqlens=offsets, dry_run=True)

    eager = [torch.rand(shape) for shape in [(1, 9, 4), (4, 3), (5, 4, 2), (5, 1, 4, 4), (5, 1, 4)]]
    eager += [torch.tensor([0, 5, 9]), torch.tensor([[0, 1], [4, 4], [2, 3], [3, 2]])]
    scripted = [x.clone() for x in eager]
    assert torch.equal(script(serve)(*scripted), serve(*eager))
    assert all(map(torch.equal, scripted, eager))


class EveryCall(torch.nn.Module):
    """The call with a state, a step from that state, and the call without one."""

    def __init__(self, op, example):
        super().__init__()
        self.op, self.example = op, example

    def forward(self, given):
        inputs = replace(self.example, given)
        out, state = self.op.call(inputs)
        last = self.op.step(self.op.cut(inputs, slice(1)) | {"state": state})
        return out, last, self.op.call(without(inputs, "state"))[0], *parts(state).values()


@every_operator(
    {"lengths": (3, 300)},
    attention=grid(rule="token"),
    rwkv7=grid(key_dim=8, scale=0.5, lengths=(20, 65)),
    conv=grid(channels=4, taps=3),
    scans=grid(channels=4),
)
def test_export_with_a_dynamic_length(op, draw, lengths):
    example = draw("cpu", (2, 9))
    module, length = EveryCall(op, example), {op.time_axis: torch.export.Dim("length", min=2)}
    shapes = {name: length if name in op.per_token(example) else {} for name in tensors(example)}
    loaded = exported(module, (tensors(example),), dynamic_shapes=(shapes,)).module()
    for size in lengths:
        given = tensors(draw("cpu", (2, size)))
        assert all(map(torch.equal, loaded(given), module(given)))


def as_samples(op, inputs):
    """The tensors that have a row for each sequence, as a stack of batches of one."""
    batched = op.per_token(inputs) | parts(inputs["state"])
    return {name: x[:, None] for name, x in batched.items()}


@every_operator(
    {"shape": (3, 9), "dtype": F64},
    attention=grid(rule="constant", key_dim=4),
    conv=grid(channels=4, taps=3),
    scans=grid(channels=4),
    window=grid(key_dim=4, held=(0, 4, 9), weighted_heads=2, weight_dtype=F64),
)
def test_gradients_per_sample(device, op, draw):
    inputs = draw(device)

    def gradients(sample):
        def loss(leaves):
            results = op.results(replace(inputs, sample | leaves)).values()
            return sum(x.square().sum() for x in results if x.is_floating_point())

        return torch.func.grad(loss)(floating(replace(inputs, sample)))

    together = torch.vmap(gradients)(as_samples(op, inputs))
    for row in range(3):
        alone = for_reference(op.pick(inputs, [row]))
        expected = op.evaluate(alone, lambda _, x: 2 * x.detach(), op.reference)
        for name, x in together.items():
            assert_within(x[row], expected["d" + name], 1e-10, name)


@every_operator(
    {"shape": (3, 9), "dtype": F64},
    rwkv7=grid(shape=[(2, 20), (2, 65)], dtype=F32, key_dim=8, scale=0.5),
    conv=grid(channels=4, taps=3, activation=None),
    scans=grid(channels=4),
)
def test_vmap_and_grad_change_no_bit(device, op, draw):
    inputs = draw(device)
    mapped = torch.vmap(lambda x: op.results(replace(inputs, x)))(as_samples(op, inputs))
    assert_equal({name: x[:, 0] for name, x in mapped.items()}, op.results(inputs))

    grads = torch.func.grad(lambda x: op.call(replace(inputs, x))[0].sum())(floating(inputs))
    expected = op.evaluate(inputs, lambda name, x: torch.full_like(x, name == "out"))
    assert_equal(grads, {name: expected["d" + name] for name in grads})

    token, twin = (on_tensors(torch.clone, op.cut(inputs, slice(1))) for _ in range(2))
    for serving in ({"dry_run": True, "slots": [0]}, {}):
        out = torch.vmap(lambda x, s=serving: op.step(replace(token, x) | s))(as_samples(op, token))
        assert torch.equal(out[:, 0], op.step(twin | without(serving, "slots")))
    assert_equal(parts(token["state"]), parts(twin["state"]))


@every_operator(
    {"shape": (2, 1), "form": "given"},
    attention=grid(shape=(1, 1), form=["empty", "given"]),
    ssd=grid(absent=("D", "z")),  # with which a float32 x or z makes y float32
    conv=grid(channels=4, taps=3, activation=None),
    scans=grid(channels=4),
)
def test_autocast_lowers_the_tokens_and_a_step_keeps_its_state(device, op, draw, form):
    inputs = draw(device)
    lowered = on_state(torch.clone, inputs) | {name: inputs[name].to(BF16) for name in op.lowered}
    with torch.autocast(device, BF16):
        results = op.results(in_form(inputs, form))
        stepped = {"out": op.step(inputs)} | parts(inputs["state"])
    assert results["out"].dtype == stepped["out"].dtype == BF16
    for name in floating(inputs).keys() & results.keys():
        assert (results[name].dtype, stepped[name].dtype) == (op.state_dtype(lowered), F32), name
    assert_equal(results, op.results(in_form(lowered, form)))
    assert_equal(stepped, {"out": op.step(lowered)} | parts(lowered["state"]))
    if op.steps_like_a_call:
        assert_equal({name: x.to(results[name].dtype) for name, x in stepped.items()}, results)


@every_operator({"shape": (1, 5)}, scans=grid(channels=3))
def test_a_second_derivative_is_refused(op, draw):
    inputs = as_leaves(without(draw("cpu"), "state"))
    loss = op.call(inputs)[0].square().sum()
    for grad in torch.autograd.grad(loss, [*floating(inputs).values()], create_graph=True):
        with pytest.raises(RuntimeError, match="second derivative"):
            grad.sum().backward(retain_graph=True)
