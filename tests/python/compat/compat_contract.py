"""What it means for a function of linattn.compat to equal a reference."""

import torch
from contract import BF16, F32, assert_within
from torch.utils._pytree import tree_leaves, tree_map_only

# The references compute in float32, so their rounding counts too.
BOUNDS = {F32: 2e-5, BF16: 2e-2}


def tensors(results):
    return [x for x in tree_leaves(results) if x is not None]


def assert_same(ours, reference, inputs, dtype=F32, bound=None):
    """Every result of the two functions on `inputs`, and the gradient of each floating input."""

    def leaf(x):
        return x.detach().clone().requires_grad_(x.is_floating_point())

    def leaves(given):
        return [x for x in tree_leaves(given) if torch.is_tensor(x) and x.requires_grad]

    our_inputs = tree_map_only(torch.Tensor, leaf, inputs)
    their_inputs = tree_map_only(
        torch.Tensor, lambda x: leaf(x.float() if x.dtype == BF16 else x), inputs
    )
    actual, expected = tensors(ours(**our_inputs)), tensors(reference(**their_inputs))
    assert actual[0].dtype == dtype
    upstream = [torch.randn(x.shape).to(x.dtype) for x in actual]
    actual += torch.autograd.grad(actual, leaves(our_inputs), upstream)
    expected += torch.autograd.grad(expected, leaves(their_inputs), [x.float() for x in upstream])
    for index, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert_within(x, y, bound or BOUNDS[dtype], f"result {index} of {len(actual)}")
