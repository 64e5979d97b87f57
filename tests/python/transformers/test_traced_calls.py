"""Rows and documents keep their own results when a model is traced, compiled, mapped or spread."""

import pytest
import torch
from accelerate.utils import send_to_device
from contract import assert_within
from random_batches import Batch
from test_each_alone import model_and_reference
from tiny_models import generated, make_pair, tokens

from linattn.integrations.transformers._accelerate import model_call

KINDS = ["mamba2", "mamba", "rwkv", "qwen3_5_text", "linearized gpt2 0"]
each_kind = pytest.mark.parametrize("name", KINDS)
PADDED, PACKED = ("0011111", "1101100"), ("1122233", "0111220")


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        model(tokens(1, 2))  # RWKV rescales its weights in the first call

    def forward(self, ids, mask, positions=None):
        return self.model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits


def record(how, module, example):
    if how == "trace":
        return torch.jit.trace(module, example, check_trace=False)
    if how == "export":
        return torch.export.export(module, example).module()
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, "trace") for name in KINDS]
    + [("mamba", "compile"), ("linearized gpt2 0", "compile"), ("qwen3_5_text", "export")],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_a_graph_that_was_recorded_on_plain_rows(name, how):
    (model, reference), plain = model_and_reference(name), Batch.of("1" * 7, "1" * 7)
    padded, packed = Batch.of(*PADDED), Batch.of(*PACKED)
    graph = record(how, Logits(model), (plain.ids, plain.numbers))
    assert_within(graph(*padded)[padded.is_token], padded.alone(reference), 2e-5)
    with pytest.raises((ValueError, RuntimeError), match="a compiled or traced call needs pos"):
        graph(*packed)
    graph = record(how, Logits(model), (plain.ids, plain.numbers, plain.positions))
    for batch in (padded, packed):
        logits = graph(*batch, batch.positions)
        assert_within(logits[batch.is_token], batch.alone(reference), 2e-5)


@pytest.mark.parametrize("name", ["mamba2", "linearized llama"])
@torch.no_grad()
def test_an_exported_program_takes_any_length(name):
    (model, reference), plain = model_and_reference(name), Batch.of("1" * 5, "1" * 5)
    shapes = [{1: torch.export.Dim("length", max=99)}] * 3
    program = torch.export.export(Logits(model), (*plain, plain.positions), dynamic_shapes=shapes)
    for batch in (Batch.of(*PACKED), Batch.of("01", "12")):
        logits = program.module()(*batch, batch.positions)
        assert_within(logits[batch.is_token], batch.alone(reference), 2e-5)


@each_kind
def test_gradients_of_each_padded_row_under_vmap(name):
    module, batch = Logits(model_and_reference(name)[0]), Batch.of(*PADDED)
    weights = {key: x.detach() for key, x in module.named_parameters()}

    def loss(weights, ids, mask):
        logits = torch.func.functional_call(module, weights, (ids[None], mask[None]))
        return (logits[0].logsumexp(1) * mask).sum()

    per_row = torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    gradients = per_row(weights, *batch)
    for row, (ids, is_token) in enumerate(zip(batch.ids, batch.is_token, strict=True)):
        expected = torch.func.grad(loss)(weights, ids[is_token], torch.ones_like(ids[is_token]))
        mine = torch.cat([x[row].flatten() for x in gradients.values()])
        assert_within(mine, torch.cat([x.flatten() for x in expected.values()]), 1e-4)
    with pytest.raises(ValueError, match=r"torch\.vmap maps over their boundaries"):
        per_row(weights, *Batch.of(*PACKED))


@pytest.mark.parametrize("name", ["linearized llama", "qwen3_5_text"])
@torch.no_grad()
def test_a_compiled_model_generates(name):
    model, batch = model_and_reference(name)[0], Batch.of(*PADDED)
    options = {"input_ids": batch.ids, "attention_mask": batch.numbers}
    expected = generated(model, 4, **options)
    torch.compiler.reset()
    model.compile(backend="eager")
    assert_within(generated(model, 4, **options), expected, 2e-5)


@torch.no_grad()
def test_a_compiled_linearized_model_does_not_continue_from_packed_documents():
    model, batch = model_and_reference("linearized llama")[0], Batch.of("1122233")
    torch.compiler.reset()
    out = torch.compile(model, backend="eager")(batch.ids, position_ids=batch.positions)
    assert_within(out.logits[0], batch.alone(model), 2e-5)
    with pytest.raises(ValueError, match="hold packed documents"):
        model(tokens(1, 1), cache=out.cache)


@torch.no_grad()
def test_a_step_that_a_cuda_graph_replays_gives_nan_in_place_of_an_error(monkeypatch):
    (model, reference), ids = make_pair("qwen3_5_text"), tokens(1, 4)
    cache = model(ids[:, :3]).cache
    monkeypatch.setattr(model_call, "may_be_replayed", lambda *_: True)
    logits = model(ids[:, 3:], cache=cache, position_ids=torch.tensor([[3]])).logits
    assert_within(logits, reference(ids).logits[:, 3:], 1e-5)
    assert model(ids[:, 3:], cache=cache, position_ids=torch.tensor([[0]])).logits.isnan().all()


@pytest.mark.parametrize(
    ("name", "second"),
    [
        ("mamba", "backbone.layers.1"),
        ("mamba2", "backbone.layers.1.mixer"),
        ("rwkv", "rwkv.blocks.1"),
        ("xlstm", "backbone.blocks.1"),
        ("jamba", "model.layers.0"),
        ("linearized llama", "model.layers.1"),
    ],
)
@torch.no_grad()
def test_a_device_map_moves_all_of_a_blocks_arguments(name, second):
    """The meta device stands in for a second GPU."""

    class Arrived(Exception):
        pass

    def devices(x):
        if isinstance(x, torch.Tensor):
            return {x.device.type}
        parts = x if isinstance(x, list | tuple) else x.values() if isinstance(x, dict) else ()
        if type(x).__name__ in ("Envelope", "LayerCall"):
            parts = vars(x).values()
        return set().union(*map(devices, parts))

    def forward(*args, **kwargs):
        assert devices((args, kwargs)) == {"cpu"}
        raise Arrived(devices(send_to_device((args, kwargs), "meta")))

    model, batch = model_and_reference(name)[0], Batch.of(*PACKED)
    model.get_submodule(second).forward = forward
    with pytest.raises(Arrived) as caught:
        model(batch.ids, attention_mask=batch.numbers, use_cache=False)
    assert caught.value.args == ({"meta"},)
