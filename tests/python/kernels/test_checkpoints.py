"""The checkpoints that a gated forward pass on a GPU saves for its backward pass."""

import pytest
import torch
from contract import BF16, F16, F32, gates, random_state, short, tokens

import linattn
from linattn._core.torch_private import has_kernel

OPS = torch.ops.linattn


def saves_on(device):
    """True for a GPU, and for CPU tensors that run on the emulator."""
    return has_kernel("linattn::_saving_devices", torch.device(device))


@pytest.fixture
def saving_device(device):
    if not saves_on(device):
        pytest.skip("the CPU's kernels save no checkpoints")
    torch.compiler.reset()
    return device


def draw(device, shape, dtype=BF16):
    """Leaves for `gated_delta`."""
    inputs = tokens(shape, device, dtype)
    options = gates("delta+token", inputs)
    return [x.requires_grad_() for x in (*inputs, options["log_decay"], options["beta"])]


def gated_delta(query, key, value, log_decay, beta):
    options = {"feature_map": "l2norm", "normalize": False, "log_decay": log_decay, "beta": beta}
    return linattn.linear_attention(query, key, value, is_causal=True, **options)


def with_gradients(function, leaves):
    out = function(*leaves)
    return out, *torch.autograd.grad(out.sum(), leaves)


def saved_bytes(function, leaves):
    """The size of the byte tensors that autograd keeps for a call."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        function(*leaves)
    return sum(x.numel() for x in kept if x.dtype == torch.uint8)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=short)
def test_only_kernels_that_read_checkpoints_get_them(device, dtype):
    leaves = draw(device, (1, 1, 130, 16), dtype)
    assert (saved_bytes(gated_delta, leaves) > 0) == (saves_on(device) and dtype == BF16)


def test_mamba2_saves_them_too(device):
    C, B, x = (t.transpose(1, 2) for t in tokens((1, 1, 130, 16), device, BF16))
    leaves = [x.requires_grad_(), x[..., 0].abs(), -torch.ones(1, device=device), B, C]
    assert (saved_bytes(linattn.models.ssd, leaves) > 0) == saves_on(device)


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize(
    ("rule", "dtype"), [("token", F16), ("delta+token", BF16), ("delta+channel", BF16)], ids=short
)
def test_checkpoints_change_no_bit_and_have_their_shape_on_meta(device, rule, dtype, is_packed):
    inputs = tokens((1 if is_packed else 2, 2, 140, 16), device, dtype, heads=(1, 1))
    options = {"feature_map": "identity", "normalize": False} | gates(rule, inputs)
    options |= dict(zip(("query", "key", "value"), inputs, strict=True)) | {"is_causal": True}
    if is_packed:
        options["cu_seqlens"] = torch.tensor([0, 70, 70, 137], device=device)
        options["kv"], options["z"] = random_state(*inputs[1:], rows=3, normalize=False)
    on_meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in options.items()}

    def both_passes(saves):
        out, _, _, saved = OPS._forward(returns_state=False, saves=saves, **options)
        like = OPS._forward(returns_state=False, saves=saves, **on_meta)[3]
        assert (saved.shape, saved.dtype) == (like.shape, like.dtype)
        assert (saved.numel() > 0) == saves
        before = saved.clone()
        gradients = OPS._backward(out, None, None, saved, True, saves=saves, **options)
        assert torch.equal(saved, before)  # for a second backward pass
        return out, *gradients

    assert all(map(torch.equal, both_passes(True), both_passes(False)))


def test_checkpoints_of_another_call_are_refused(device):
    inputs = tokens((1, 1, 130, 16), device, BF16)
    options = gates("delta", inputs) | {"is_causal": True, "saves": True}
    out, _, _, saved = OPS._forward(*inputs, False, **options)
    with pytest.raises(ValueError, match=r"centre must have shape \[B, heads, bytes\]"):
        OPS._backward(out, None, None, saved[..., :-16], False, *inputs, **options)


def test_one_compilation_saves_at_every_length(saving_device):
    compiled = torch.compile(gated_delta, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*draw(saving_device, (1, 2, 30, 16)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (64, 130):
            leaves = draw(saving_device, (1, 2, length, 16))
            results = [with_gradients(function, leaves) for function in (compiled, gated_delta)]
            assert all(map(torch.equal, *results))
        assert saved_bytes(compiled, leaves) == saved_bytes(gated_delta, leaves)


def test_checkpoints_leave_an_exported_length_dynamic(saving_device):
    class Attend(torch.nn.Module):
        def forward(self, leaves):
            return gated_delta(*leaves)

    shapes = ([{2: torch.export.Dim("length", min=2)}] * 5,)
    example = draw(saving_device, (1, 2, 9, 16))
    program = torch.export.export(Attend(), (example,), dynamic_shapes=shapes)
    leaves = draw(saving_device, (1, 2, 130, 16))
    assert torch.equal(program.module()(leaves), gated_delta(*leaves))


def test_checkpoints_under_vmap_and_grad(saving_device):
    leaves = draw(saving_device, (2, 1, 70, 16))
    gradients = torch.func.grad(lambda sample: gated_delta(*sample).sum())
    mapped = torch.vmap(gradients)([x.detach()[:, None] for x in leaves])
    expected = with_gradients(gated_delta, leaves)[1:]
    assert all(torch.equal(x[:, 0], y) for x, y in zip(mapped, expected, strict=True))
