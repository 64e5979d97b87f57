"""Real gloo processes on loopback."""

import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    FLOAT32_DQ_FROM_STATE,
    GATES,
    RULES,
    assert_within,
    gates,
    tokens,
)
from sharded_training import check_training
from sliced_layers import check_sliced_layers
from torch.nn.parallel import DistributedDataParallel

import linattn
from linattn.feature_maps import RandomFeatures

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def check_slices(lengths, dtype=F64, group=None, rule="", **options):
    """Compare this rank's output and gradients with the reference on the whole sequence."""
    torch.manual_seed(0)
    whole = tokens((2, 2, sum(lengths), 16), "cpu", dtype, heads=(4, 1), value_dim=8, mean=1.0)
    upstream, mask = torch.randn(2, 4, sum(lengths), 8).to(dtype), torch.rand(2, sum(lengths)) < 0.2

    def mine(x, dim=2):
        return x if x.dim() == 1 else x.split(lengths, dim)[dist.get_rank(group)]

    options |= gates(rule, whole, strength=0.05)
    names = [name for name in GATES if name in options]
    whole += [options.pop(name) for name in names]
    if "beta" in names:  # so that the first rank still matters in the last
        whole[-1] *= min(1, 50 / sum(lengths))
    for x in whole[1:]:
        if x.dim() > 1:
            x.movedim(2, 1)[mask] = torch.nan
    if rule.endswith("channel"):
        whole[3][0, 0, lengths[0] // 2] = -torch.inf

    def attend(call, inputs, upstream, **more):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = call(*leaves[:3], **dict(zip(names, leaves[3:], strict=True)), **options, **more)
        return out, *torch.autograd.grad(out, leaves, upstream)

    actual = attend(
        linattn.distributed.linear_attention,
        map(mine, whole),
        mine(upstream),
        key_padding_mask=mine(mask, 1),
        group=group,
    )
    expected = attend(
        linattn.reference.linear_attention,
        (x.double() for x in whole),
        upstream.double(),
        key_padding_mask=mask,
    )
    for i, (x, exact) in enumerate(zip(actual, expected, strict=True)):
        if x.dim() == 1:  # a parameter that all ranks share
            dist.all_reduce(x, group=group)
        bound = FLOAT32_DQ_FROM_STATE if dtype == F32 and i == 1 else BOUNDS[dtype]
        assert_within(x, mine(exact), bound, f"result {i}")


def check_traffic(ranks):
    sent = []
    for length in (10, 1000):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
            check_slices([length] * ranks, is_causal=True)
        sent.append([call.args[1].numel() for call in gather.call_args_list])
    state = 2 * 2 * 16 * (8 + 1)
    assert sent == [[15, state, state]] * 2  # the options, and one state each way, at any length
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        check_slices([10] * ranks, rule="delta+token", is_causal=True)
    sizes = [call.args[1].size(-1) for call in gather.call_args_list]
    assert sizes == [15, 8 + 16, 8]  # the transitions go only forward


def check_disagreement(rank, ranks):
    """The last rank differs in one thing at a time. All raise, and the group stays usable."""
    x = torch.ones(2, 2, 4, 8)
    same = {"query": x, "key": x, "value": x, "is_causal": True}

    def attend(changes):
        return linattn.distributed.linear_attention(**same | (changes if rank == ranks - 1 else {}))

    for message, changes in {
        "the batch size": dict.fromkeys(("query", "key", "value"), x[:1]),
        "the number of query heads": {"query": x[:, :1]},
        "the number of key heads": {"key": x[:, :1]},
        "the number of value heads": {"value": x.repeat(1, 2, 1, 1)},
        "the number of features": {"query": x[..., :4], "key": x[..., :4]},
        "the size of a value": {"value": x[..., :4]},
        "the dtype": dict.fromkeys(("query", "key", "value"), x.bfloat16()),
        "is_causal": {"is_causal": False},
        "feature_map": {"feature_map": "relu"},
        "normalize": {"normalize": False},
        "eps": {"eps": 2e-6},
        "scale": {"scale": 2.0},
        "dimensions of log_decay": {"log_decay": -torch.ones(2)},
        "requires a gradient": {"value": x.clone().requires_grad_()},
    }.items():
        with pytest.raises(ValueError, match=f"{message} must be the same on every rank"):
            attend(changes)
    for message, changes in {
        "must have key's length": {"query": x[:, :, :3]},
        "value must be on query's device": {"value": x.to("meta")},
        "value must be a tensor, got list": {"value": [1.0]},
        "needs normalize=False": {"beta": x[..., 0]},
        "scale is a constant, but got a tensor": {"scale": torch.nn.Parameter(torch.ones(()))},
        "eps is a constant, but got a tensor": {"eps": torch.nn.Parameter(torch.ones(()))},
    }.items():
        expected = message if rank == ranks - 1 else f"rank {ranks - 1} refused its arguments"
        with pytest.raises((TypeError, ValueError), match=expected):
            attend(changes)
    with pytest.raises(ValueError, match="whether there is a beta must be the same on every rank"):
        linattn.distributed.linear_attention(
            **same, normalize=False, beta=x[..., 0] if rank else None
        )
    torch.manual_seed(0)
    phi, decay = RandomFeatures(8, 8), -torch.tensor([1.0, 2.0])
    same |= {"feature_map": phi, "log_decay": decay}
    for message, changes in {
        "weights and the kind of feature_map": {"feature_map": RandomFeatures(8, 8)},
        "constant values and .* of log_decay": {"log_decay": decay.flip(0)},
    }.items():
        with pytest.raises(ValueError, match=f"{message} must be the same on every rank"):
            attend(changes)
    assert_within(attend({"scale": 1.0}), x, BOUNDS[F32])
    assert linattn.distributed.linear_attention(*[x.to("meta")] * 3).is_meta


def check_compiled(rank):
    attend = torch.compile(
        linattn.distributed.linear_attention, fullgraph=True, backend="aot_eager"
    )
    for length in (4, 5):
        inputs = tokens((2, 2, length + rank, 8), "cpu")
        expected = linattn.distributed.linear_attention(*inputs, is_causal=True)
        assert torch.equal(attend(*inputs, is_causal=True), expected)
    torch.manual_seed(0)
    shared = {"feature_map": RandomFeatures(8, 8), "log_decay": -torch.rand(2), "is_causal": True}
    expected = linattn.distributed.linear_attention(*inputs, **shared)
    assert torch.equal(attend(*inputs, **shared), expected)
    delta = gates("delta+token", inputs) | {"is_causal": True}
    expected = linattn.distributed.linear_attention(*inputs, **delta)
    assert torch.equal(attend(*inputs, **delta), expected)
    with pytest.raises(ValueError, match="all ranks must have the same options"):
        attend(*tokens((2 + rank, 2, 4, 8), "cpu"), is_causal=True)


def check_small_features():
    torch.manual_seed(0)
    phi = RandomFeatures(64, 256)
    for dtype in (F32, F16):
        q, k, v = tokens((1, 2, 20, 64), "cpu", dtype)
        out = linattn.distributed.linear_attention(
            4 * q,
            4 * k,
            torch.ones_like(v),
            is_causal=True,
            feature_map=phi,
            log_decay=torch.full([2], -0.01, dtype=dtype),
        )
        assert out.dtype == dtype
        assert_within(out, torch.ones_like(v), BOUNDS[dtype])


def check_expanding(rank, ranks):
    """Each rank's transition overflows, while the state is 0 until the last four tokens."""
    q, k, v = tokens((1, 1, 200, 8), "cpu")
    v[:, :, : -4 if rank == ranks - 1 else None] = 0
    ones = torch.ones(1, 1, 200)
    for gate in ({"beta": 60 * ones}, {"log_decay": ones}):
        options = gate | {"is_causal": True, "feature_map": "l2norm", "normalize": False}
        out = linattn.distributed.linear_attention(q, k, v, **options)
        assert_within(out, linattn.linear_attention(q, k, v, **options), BOUNDS[F32])


def check_ddp(rank, ranks):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        linattn.nn.LinearAttention(8, 2, is_causal=True),
        linattn.nn.convert(torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)),
    ).double()
    x = torch.randn(ranks, 6, 8, dtype=F64)
    expected = torch.autograd.grad(model(x)[..., 0].square().mean(), list(model.parameters()))
    parallel = DistributedDataParallel(model)
    for _ in range(2):  # DDP reports unused parameters in the second step
        model.zero_grad()
        parallel(x[rank : rank + 1])[..., 0].square().mean().backward()
    for parameter, grad in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, grad)


def run_rank(rank, ranks, store):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), ranks, rank)
    for is_causal in (True, False):
        for lengths in ([33, 70, 5], [0, 20, 1], [20, 0, 0]):
            check_slices(lengths[:ranks], is_causal=is_causal)
        for dtype in (F32, BF16):
            check_slices([2000] * ranks, dtype, is_causal=is_causal)
        check_slices([9] * ranks, is_causal=is_causal, feature_map="l2norm", normalize=False)
        check_slices(
            [9] * ranks, is_causal=is_causal, feature_map=torch.sigmoid, eps=2.0, scale=0.5
        )
    for rule in RULES:
        for lengths in ([33, 20, 5], [4, 0, 20]):
            check_slices(lengths[:ranks], rule=rule, is_causal=True, normalize=lengths[1] > 0)
    for dtype in (F32, BF16):
        for rule in ("delta", "delta+channel"):
            check_slices([150] * ranks, dtype, rule=rule, is_causal=True)
    x = torch.zeros(1, 1, 4, 8)
    with pytest.raises(ValueError, match="query must have key's length"):
        linattn.distributed.linear_attention(x[:, :, :3], x, x, is_causal=True)
    pair = dist.new_group([ranks - 2, ranks - 1])
    if rank >= ranks - 2:
        check_slices([7, 9], group=pair, is_causal=True)
    else:
        with pytest.raises(ValueError, match="group must include this process"):
            linattn.distributed.linear_attention(x, x, x, group=pair)
    check_traffic(ranks)
    check_disagreement(rank, ranks)
    check_small_features()
    check_expanding(rank, ranks)
    if ranks == 2:
        check_compiled(rank)
    check_ddp(rank, ranks)
    check_sliced_layers(rank, ranks)
    if ranks == 2:
        check_training(rank, ranks)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process(ranks, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, tmp_path / "store"), ranks)


def test_the_torchrun_example():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = Path(__file__).parents[3] / "examples" / "sequence_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [
        *torchrun,
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        example,
        "--tokens=1001",
    ]
    run = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert "rank 1 of 2: 500 tokens match" in run.stdout, run.stderr
    assert run.returncode == 0
