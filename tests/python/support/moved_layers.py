"""Checks that the block which from_layer makes computes what its source does."""

import copy

import torch
from contract import assert_within

from linattn.nn import from_layer

LENGTH = 21


@torch.no_grad()
def randomised(layer):
    """Gives each weight its own value. Constant biases, norms or gates would hide a mix-up."""
    sizes = [x.numel() for x in layer.parameters()]
    values = torch.linspace(-0.7, 0.7, sum(sizes))[torch.randperm(sum(sizes))].split(sizes)
    for (name, x), new in zip(layer.named_parameters(), values, strict=True):
        x.copy_(new.view_as(x) - (1.5 if name.endswith(("A_log", "dt_bias")) else 0))
    return layer.eval()


def output(layer, x):
    out = layer(x)
    return out if isinstance(out, torch.Tensor) else out[0]


@torch.no_grad()
def assert_every_method_gives(block, x, expected, bound=1e-5):
    """`expected` is the output for the whole of x, [2, LENGTH, E]."""
    assert_within(block(x), expected, bound, "forward")
    prompt, state = block.step(x[:, :9])
    pieces = [prompt, block.step_(x[:, 9:10], state), block.step_(x[:, 10:13], state)]
    drafts, pending = block.verify(x[:, 13:17], state)
    block.commit_(pending, state, [2, 2])
    pieces += [drafts[:, :2], block.step_(x[:, 15:16], state, slots=[0, 1], read_slots=[0, 1])]
    pieces.append(block(x[:, 16:], state=state)[0])
    assert_within(torch.cat(pieces, 1), expected, bound, "steps")

    row = torch.cat([x[0, :5], torch.full_like(x[0, :1], torch.nan), x[0, 5:8], x[1, :4]])[None]
    mask, offsets = row[..., 0].isnan(), torch.tensor([0, 9, 13], device=x.device)
    wanted = torch.cat([expected[0, :8], expected[1, :4]])
    stepped = block.step_(row, block.init_state(2), mask, cu_seqlens=offsets)
    for out in (block(row, mask, offsets), stepped):
        assert_within(out[~mask], wanted, bound, "masked and packed")
        assert not out[mask].any()


def assert_moves_in(layer, device, reference=None):
    """`reference` has the layer's weights, and is by default the layer itself."""
    reference = layer if reference is None else reference
    block = from_layer(copy.deepcopy(layer).to(device))
    x, upstream = torch.randn(2, 2, LENGTH, block.embed_dim)
    expected = output(reference, x.requires_grad_())
    assert_every_method_gives(block, x.to(device), expected)

    of_x, *wanted = torch.autograd.grad(expected, [x, *reference.parameters()], upstream)
    block(x.to(device)).backward(upstream.to(device))
    assert_within(x.grad, of_x, 5e-5, "x")
    # The source's gradients, laid out as the block's weights are: each weight finds its own value.
    values, order = torch.cat([y.flatten() for y in reference.parameters()]).sort()
    gradients = torch.cat([y.flatten() for y in wanted])[order]
    assert sum(y.numel() for y in block.parameters()) == len(values)
    for name, y in block.named_parameters():
        places = torch.searchsorted(values, y.detach().cpu())
        assert torch.equal(values[places], y.cpu()), name
        assert_within(y.grad, gradients[places], 5e-5, name)
    return block
