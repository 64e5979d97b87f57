"""The functions and the layers inside PyTorch's own machinery."""

import copy
import pickle

import pytest
import torch
from contract import BF16, F32, assert_within, random_state, script, tokens
from programs import exported, packaged, scripted
from torch import Tensor
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import linattn
from linattn import State
from linattn.nn import LinearAttention, MultiheadLinearAttention


class Model(torch.nn.Module):
    """Every call and every layer, with a state going in and coming out."""

    def __init__(self):
        super().__init__()
        self.mapped = LinearAttention(16, 2, is_causal=True, feature_map=torch.nn.Softplus())
        self.shared = LinearAttention(16, 2, is_causal=True, num_kv_heads=1, scale=2.0)
        self.multihead = MultiheadLinearAttention(16, 2, batch_first=True)

    def forward(self, x: Tensor, mask: Tensor, state: State) -> tuple[Tensor, State]:
        x = x + self.mapped(x, mask)
        y, state = self.shared.step(x, state, mask)
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
        y = y + self.multihead(y, y, y, mask, attn_mask=later)[0]
        heads = y.unflatten(2, (2, 8)).transpose(1, 2)
        out = linattn.linear_attention(heads, heads, heads, key_padding_mask=mask)
        gates = heads.sigmoid()
        out = linattn.linear_attention(out, heads, heads, is_causal=True, log_decay=-gates[..., 1])
        out, _ = linattn.linear_attention_with_state(
            out,
            heads,
            heads,
            feature_map="l2norm",
            normalize=False,
            log_decay=-gates,
            beta=gates[..., 0],
        )
        return out, state


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = LinearAttention(16, 2, is_causal=True, num_kv_heads=1)

    def forward(self, x: Tensor, state: State) -> Tensor:
        y = self.layer.step_(x, state).unsqueeze(1)
        return linattn.decode_step(
            y[..., :8],
            y[..., 8:],
            y[..., 4:12],
            state,
            feature_map="relu",
            log_decay=-y[..., 0].abs(),
        )


def arguments(length=20, device="cpu"):
    x = torch.randn(3, length, 16, device=device)
    return (
        x,
        torch.rand(3, length, device=device) < 0.2,
        random_state(*tokens((3, 1, 1, 8), device)[1:]),
    )


def results(call, x, mask, state, *, backward=True):
    leaves = [t.detach().requires_grad_(backward) for t in (x, *state)]
    out, (kv, z) = call(leaves[0], mask, State(*leaves[1:]))
    loss = out.float().square().sum() + kv.sum() + z.square().sum()
    return out, kv, z, *(torch.autograd.grad(loss, leaves) if backward else ())


def assert_same(call, model, given, **options):
    for actual, expected in zip(
        results(call, *given, **options), results(model, *given, **options), strict=True
    ):
        assert_within(actual, expected, 1e-5)


LENGTH = torch.export.Dim("length", min=2, max=100_000)
DYNAMIC = ({1: LENGTH}, {1: LENGTH}, State(None, None))


def test_torchscript(device):
    model = Model().to(device)
    loaded = scripted(model)
    for length in (20, 20, 20, 33):  # the executor optimises after its first runs
        assert_same(loaded, model, arguments(length, device))


def test_torchscript_of_a_function_and_of_exported_methods():
    inputs = tokens((1, 2, 5, 8), "cpu")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return linattn.linear_attention(q, k, v, is_causal=True, scale=0.5)

    assert torch.equal(scripted(attend)(*inputs), attend(*inputs))
    assert torch.equal(
        script(linattn.linear_attention)(*inputs, is_causal=True, scale=0.5),
        attend(*inputs),
    )
    layer, x = LinearAttention(16, 2, is_causal=True), torch.randn(1, 5, 16)
    loaded = scripted(layer)
    with torch.no_grad():
        _, state = loaded.step(x[:, :4])
        assert_within(loaded.step_(x[:, 4:], state), layer(x)[:, 4:], 1e-5)


@pytest.mark.extended
def test_compile_with_dynamic_lengths(device):
    model = Model().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert_same(compiled, model, arguments(64, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (65, 200):
            assert_same(compiled, model, arguments(length, device))


@pytest.mark.extended
def test_compiled_autograd(device):
    model = Model().to(device)

    def gradients(given, run_backward):
        x, mask, state = given
        leaves = [t.clone().requires_grad_() for t in (x, *state)]
        out, (kv, z) = model(leaves[0], mask, State(*leaves[1:]))
        model.zero_grad()
        run_backward(out.square().sum() + kv.sum() + z.square().sum())
        return [t.grad for t in (*leaves, *model.parameters())]

    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for length in (20, 33):
            given = arguments(length, device)
            expected = gradients(given, Tensor.backward)
            for actual, eager in zip(gradients(given, compiled), expected, strict=True):
                assert_within(actual, eager, 1e-5)
    assert counters["compiled_autograd"]["captures"] > 0


def test_compiled_autograd_follows_the_options_of_each_call():
    x = torch.randn(1, 2, 9, 4, requires_grad=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for options in ({"eps": 0.1}, {"eps": 1.0}, {"scale": 2.0}, {"feature_map": "relu"}):
            loss = linattn.linear_attention(x, x, x, **options).square().sum()
            loss += linattn.linear_attention_with_state(x, x, x)[1].z.sum()  # its output is unused
            (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
            x.grad = None
            compiled(loss)
            assert_within(x.grad, expected, 1e-6)


def test_export_with_a_dynamic_length(device):
    model = Model().to(device)
    program = exported(model, arguments(20, device), dynamic_shapes=DYNAMIC)
    assert_same(program.module(), model, arguments(33, device))
    ours = {str(node.target) for node in program.graph.nodes if "linattn" in str(node.target)}
    names = ("linear_attention", "linear_attention_with_state", "_check_causal_mask")
    assert ours == {f"linattn.{name}.default" for name in names}


@pytest.mark.extended
def test_aot_inductor(device, tmp_path, monkeypatch):
    model = Model().to(device)
    program = torch.export.export(model, arguments(20, device), dynamic_shapes=DYNAMIC)
    package = packaged(program, tmp_path, monkeypatch)
    assert_same(package, model, arguments(33, device), backward=False)


@pytest.mark.parametrize("how", ["script", "compile", "export"])
def test_decoding_updates_the_state_in_place(device, how):
    decoder = Decoder().to(device).requires_grad_(False)
    x, _, state = arguments(1, device)
    if how == "script":
        converted = scripted(decoder)
    elif how == "compile":
        converted = torch.compile(decoder, fullgraph=True)
    else:
        converted = exported(decoder, (x, state.clone())).module()
    eager = state.clone()
    for _ in range(4):
        assert_within(converted(x, state), decoder(x, eager), 1e-5)
    assert_within(state.kv, eager.kv, 1e-5)


def test_autocast(device):
    model, given = Model().to(device), arguments(20, device)
    lowered = results(torch.autocast(device, BF16)(model), *given)
    assert [x.dtype for x in lowered] == [BF16, *[F32] * 5]
    for actual, expected in zip(lowered, results(model, *given), strict=True):
        assert_within(actual, expected, 0.05)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, (x, mask, state) = Model(), arguments()

    def attend(x):
        return model(x, mask, state)[0]

    grads = []
    for call in (attend, lambda x: checkpoint(attend, x, use_reentrant=reentrant)):
        leaf = x.clone().requires_grad_()
        call(leaf).square().sum().backward()
        grads.append(leaf.grad)
    assert torch.equal(*grads)


def test_inference_mode():
    model, decoder, given = Model(), Decoder(), arguments()
    assert_same(torch.inference_mode()(model), model, given, backward=False)
    with torch.no_grad():
        expected = decoder(given[0][:, :1], given[2].clone())
    with torch.inference_mode():
        assert torch.equal(decoder(given[0][:, :1], given[2].clone()), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    model, (x, mask, state) = Model(), arguments()
    assert isinstance(duplicate(state), State)
    assert_same(duplicate(model), model, (x, mask, duplicate(state)))


def test_pickles_name_no_private_module():
    assert b"linattn._" not in (stored := pickle.dumps((Model(), arguments())))
    assert b"linattn.nn._" not in stored


def test_the_meta_device():
    model, given = Model(), arguments()
    with torch.device("meta"):
        empty = Model()
    x, mask, state = (t.to("meta") for t in given)
    for shaped, real in zip(results(empty, x, mask, state), results(model, *given), strict=True):
        assert (shaped.shape, shaped.stride()) == (real.shape, real.stride())
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_same(empty, model, given)
