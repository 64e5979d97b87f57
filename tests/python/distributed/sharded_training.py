"""What each rank checks of training under DDP and FSDP2, against one process."""

import copy

import torch
import torch.distributed as dist
from contract import BF16, F32, assert_within
from layers import LAYERS, E
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from linattn.distributed import sequence_parallel

POLICY = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=F32, output_dtype=BF16)


class Model(torch.nn.Module):
    """Every layer, side by side."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(make() for make in LAYERS.values())

    def forward(self, x, states=None):
        if states is None:
            return sum(layer(x) for layer in self.layers)
        results = [layer(x, state=state) for layer, state in zip(self.layers, states, strict=True)]
        return sum(y for y, _ in results), [state for _, state in results]


def sharded(model, mesh, **options):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def truncated_backpropagation(call, model, x):
    """Accumulates gradients over pieces of x, and returns the last states."""
    states = [layer.init_state(x.size(0)) for layer in model.layers]
    for piece in x.split(6, 1):
        y, states = call(piece, states)
        y.float().square().mean().backward()
        states = [state.detach() for state in states]
    return states


def assert_same_gradients(model, expected, bound):
    for (name, x), wanted in zip(model.named_parameters(), expected, strict=True):
        grad = x.grad.full_tensor() if hasattr(x, "full_tensor") else x.grad
        assert_within(grad, wanted, bound, name)


def gradients(model):
    return [x.grad for x in model.parameters()]


def flagged(model):
    return [name for name, x in model.named_parameters() if getattr(x, "_no_weight_decay", False)]


def check_ddp(whole, x, rank):
    model, alone = copy.deepcopy(whole).double(), copy.deepcopy(whole).double()
    truncated_backpropagation(alone, alone, x.double())
    truncated_backpropagation(DistributedDataParallel(model), model, x[rank : rank + 1].double())
    assert_same_gradients(model, gradients(alone), 1e-10)


def check_fsdp(whole, x, rank, mesh):
    """One process takes the rows in turn with the policy's roundings, so the states' bits agree."""
    model, alone = sharded(copy.deepcopy(whole), mesh, mp_policy=POLICY), copy.deepcopy(whole)

    def rounded(piece, states):
        parameters = {name: y.to(BF16) for name, y in alone.named_parameters()}
        return torch.func.functional_call(alone, parameters, (piece.to(BF16), states))

    expected = [truncated_backpropagation(rounded, alone, row) for row in x.split(1)][rank]
    states = truncated_backpropagation(model, model, x[rank : rank + 1])
    for state, wanted in zip(states, expected, strict=True):
        assert type(state) is type(wanted)
        assert state.kv.dtype == F32
        assert all(map(torch.equal, state, wanted))
    assert_same_gradients(model, [grad / len(x) for grad in gradients(alone)], 1e-5)
    assert flagged(model) == flagged(whole) != []


def check_initialisation_from_meta(whole, x, mesh):
    with torch.device("meta"):
        model = Model()
    sharded(model, mesh, mp_policy=POLICY).to_empty(device="cpu")
    assert flagged(model) == flagged(whole)
    alone = copy.deepcopy(whole)
    for layer, twin in zip(model.layers, alone.layers, strict=True):
        layer.reset_parameters()
        if flagged(layer):  # every rank gets its shard of what the first one draws
            torch.manual_seed(dist.get_rank())
            layer.reset_gates()
            torch.manual_seed(0)
            twin.reset_gates()
    for name in flagged(whole):
        assert torch.equal(model.get_parameter(name).full_tensor(), alone.get_parameter(name))
    for state in truncated_backpropagation(model, model, x[:1]):
        assert all(type(y) is torch.Tensor and y.isfinite().all() for y in state)


def check_sequence_parallel(whole, x, rank, mesh):
    """Both wrappers average the ranks' shares, which suits a mean over slices of one length."""
    alone, x = copy.deepcopy(whole).double(), x.double()
    alone(x).square().mean().backward()
    for wrap in (DistributedDataParallel, lambda model: sharded(model, mesh)):
        model = copy.deepcopy(whole).double()
        for layer in model.layers:
            sequence_parallel(layer)
        wrapped = wrap(model)
        wrapped(x.chunk(len(x), 1)[rank]).square().mean().backward()
        assert_same_gradients(model, gradients(alone), 1e-9)


def check_training(rank, ranks):
    torch.manual_seed(0)
    whole, x, mesh = Model(), torch.randn(ranks, 18, E), init_device_mesh("cpu", (ranks,))
    check_ddp(whole, x, rank)
    check_fsdp(whole, x, rank, mesh)
    check_initialisation_from_meta(whole, x, mesh)
    check_sequence_parallel(whole, x, rank, mesh)
