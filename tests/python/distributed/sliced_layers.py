"""What each rank checks of `sequence_parallel`, against the same layer on all tokens."""

import copy
import pickle
from itertools import cycle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from contract import BF16, BOUNDS, F16, F64, assert_within
from layers import LAYERS, E
from torch.utils.checkpoint import checkpoint

from linattn.distributed import sequence_parallel
from linattn.feature_maps import RandomFeatures
from linattn.nn import GatedDeltaNet, LinearAttention, ShortConvolution, WindowedAttention


def with_other_convolution():
    layer = LAYERS["delta"]()
    channels = layer.conv1d.in_channels
    layer.conv1d = torch.nn.Conv1d(channels, channels, 3, dilation=3, groups=2)
    return layer


SLICED = LAYERS | {
    "sinks": lambda: WindowedAttention(E, 4, window=4, sinks=3, linear_log_weight=0.0),
    "random": lambda: LinearAttention(E, 4, is_causal=True, feature_map=RandomFeatures(6, 8)),
    "no window": lambda: WindowedAttention(E, 4, window=0),
    "other convolution": with_other_convolution,
    "delta's options": lambda: LAYERS["kda"](
        allow_neg_eigval=True, lower_bound=-0.5, use_short_conv=False, use_gate=False
    ),
    "mamba2's options": lambda: LAYERS["mamba2"](dt_limit=(0.02, 0.05), D_per_channel=True),
}
CASES = {  # the ranks' lengths, the offsets, and whether there is a mask
    2: [
        ([13, 8], None, False),
        ([2, 19], [0, 1, 19, 21], True),
        ([0, 21], [0, 7, 20], False),
    ],
    3: [
        ([12, 1, 8], [0, 1, 19, 21], True),  # a document crosses a rank of one token
        ([7, 6, 8], None, True),
        ([1, 2, 18], None, False),
        ([9, 0, 12], [0, 4, 15, 21], False),
        ([7, 6, 8], [0, 7, 7, 9, 13, 13, 20], True),  # documents start, and are empty, at the cuts
        ([7, 6, 8], [0, 3, 10], False),  # the last rank has only tokens past the last offset
        ([0, 21, 0], None, True),
    ],
}


def compare(whole, lengths, offsets=None, masked=True, dtype=F64, group=None, call=None):
    """The output and the gradients of x and of the parameters. `whole` is the layer."""
    torch.manual_seed(1)
    x, upstream = torch.randn(2, 1 if offsets else 2, sum(lengths), E, dtype=dtype)
    mask = torch.rand(x.shape[:2]) < 0.3 if masked else None
    cu_seqlens = offsets and torch.tensor(offsets, dtype=torch.int32)
    if hasattr(whole, "norm"):  # a block, in which ignored tokens may hold anything
        x[:, offsets[-1] if offsets else sum(lengths) :] = torch.nan
        x = x.masked_fill(mask[..., None], torch.nan) if masked else x

    def mine(y):
        return y if y is None else y.split(lengths, 1)[dist.get_rank(group)]

    def run(layer, call, x, mask, upstream):
        x = x.detach().requires_grad_()
        y = call(x, mask, cu_seqlens)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)

    layer = sequence_parallel(copy.deepcopy(whole), group)
    y, dx, *shares = run(layer, call(layer) if call else layer, *map(mine, (x, mask, upstream)))
    expected = run(whole, whole, x, mask, upstream)
    grads = torch.cat([share.flatten().double() for share in shares])
    dist.all_reduce(grads, group=group)
    bound, name = 1e-11 if dtype == F64 else 4 * BOUNDS[dtype], f"{whole}, {lengths}, {offsets}"
    assert y.dtype == expected[0].dtype
    assert_within(y, mine(expected[0]), bound, name, expected[0].detach().norm())
    assert_within(dx, mine(expected[1]), bound, name, expected[1].norm())
    assert_within(grads, torch.cat([grad.flatten().double() for grad in expected[2:]]), bound, name)


def made(name, dtype=F64):
    torch.manual_seed(0)
    return SLICED[name]().to(dtype)


def check_every_layer(ranks):
    for name in SLICED:
        layer = made(name)
        for case in CASES[ranks][: None if name in LAYERS else 2]:
            compare(layer, *case)
    if ranks == 3:
        for name, dtype in zip(LAYERS, cycle([BF16, F16])):
            compare(made(name, dtype), [20] * ranks, [0, 3, 60], dtype=dtype)


def check_isolation(rank, ranks):
    """A document of NaN that crosses into the next rank reaches no other document."""
    x, offsets = torch.randn(1, 6 * ranks, E, dtype=F64), torch.tensor([0, 8, 6 * ranks])
    x[:, :8] = torch.nan
    for name in LAYERS:
        y = sequence_parallel(made(name))(x.chunk(ranks, 1)[rank], cu_seqlens=offsets)
        assert torch.equal(y.isnan(), x.chunk(ranks, 1)[rank].isnan()), name


def check_wrapping(rank, ranks):
    lengths, whole = CASES[ranks][0][0], made("delta")
    whole.conv1d.register_forward_pre_hook(lambda module, args: 2 * args[0])
    compare(whole, lengths, call=lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False))
    if ranks == 2:
        compare(whole, lengths, call=lambda layer: torch.compile(layer, backend="eager"))
    pair = dist.new_group([ranks - 2, ranks - 1])
    if rank >= ranks - 2:
        compare(whole, [5, 6], group=pair)
        assert copy.deepcopy(sequence_parallel(made("kda"), pair)).forward.group is pair
    else:
        with pytest.raises(ValueError, match="group must include this process"):
            sequence_parallel(whole, pair)

    layer, x = sequence_parallel(made("kda")), torch.randn(1, 5, E, dtype=F64)
    assert list(layer.state_dict()) == list(made("kda").state_dict())
    assert torch.equal(layer.step(x)[0], made("kda").step(x)[0])
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))
        torch.nn.init.zeros_(twin.out_proj.weight)
        assert not twin(x).any()


def check_constant_traffic():
    for name in LAYERS:
        layer, sent = sequence_parallel(made(name)), []
        for length in (10, 100):
            with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
                layer(torch.randn(1, length, E, dtype=F64))
            sent.append([call.args[1].numel() for call in gather.call_args_list])
        assert sent[0] == sent[1] != []


def check_refusals(rank, ranks):
    """The last rank differs in one thing at a time. All raise, and the group stays usable."""
    layer, x, is_last = (
        sequence_parallel(made("delta")),
        torch.ones(1, 4, E).double(),
        rank == ranks - 1,
    )
    same = {"x": x, "cu_seqlens": torch.tensor([0, 5])}
    frozen, other_options = copy.deepcopy(layer), copy.deepcopy(layer)
    frozen.A_log.requires_grad_(False)
    other_options.allow_neg_eigval = True
    for message, other, changes in [
        ("the dtype", layer, {"x": x.float()}),
        ("cu_seqlens, which counts", layer, {"cu_seqlens": torch.tensor([0, 4])}),
        ("cu_seqlens, which counts", layer, {"cu_seqlens": None}),
        ("the batch size", layer, {"x": x.repeat(2, 1, 1), "cu_seqlens": None}),
        ("class and options", sequence_parallel(made("mamba2")), {}),
        ("class and options", other_options, {}),
        ("the layer's weights", sequence_parallel(LAYERS["delta"]().double()), {}),
        ("require a gradient", frozen, {}),
        ("require a gradient", layer, {"x": x.clone().requires_grad_()}),
    ]:
        with pytest.raises(ValueError, match=f"{message}.* must be the same on every rank"):
            other(**same | changes) if is_last else layer(**same)
    for message, changes in [
        ("x must have shape", {"x": x[0]}),
        ("x must have shape", {"x": x.to("meta")}),
        ("key_padding_mask must be", {"key_padding_mask": torch.ones(1, 5, dtype=torch.bool)}),
        ("cu_seqlens must be int32", {"cu_seqlens": torch.tensor([0.0, 5.0])}),
        ("cu_seqlens needs a batch of one", {"x": x.repeat(2, 1, 1)}),
        ("takes no state", {"state": layer.init_state(1)}),
    ]:
        expected = message if is_last else f"rank {ranks - 1} refused its arguments"
        with pytest.raises((TypeError, ValueError), match=expected):
            layer(**same | (changes if is_last else {}))
    for offsets in ([1, 5], [0, 5, 4], [0, 4 * ranks + 1]):
        with pytest.raises(ValueError, match="cu_seqlens must start at 0, never decrease, and end"):
            layer(x, cu_seqlens=torch.tensor(offsets))

    class Own(GatedDeltaNet):
        def forward(self, x):
            return x

    for message, module in [
        ("got ShortConvolution", ShortConvolution(E)),
        ("is_causal=True", LinearAttention(E, 2, is_causal=False)),
        ("the forward of Own", Own(E, 2)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sequence_parallel(module)


def check_sliced_layers(rank, ranks):
    check_refusals(rank, ranks)
    check_every_layer(ranks)
    check_wrapping(rank, ranks)
    if ranks == 2:
        check_constant_traffic()
    else:
        check_isolation(rank, ranks)
