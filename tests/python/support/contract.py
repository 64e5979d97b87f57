"""The bounds of docs/numerics.md, and the marks and random inputs that all tests use."""

import math
import os

import pytest
import torch

import linattn

F32, F64, F16, BF16 = torch.float32, torch.float64, torch.float16, torch.bfloat16
DTYPES = [F32, F64, F16, BF16]
BOUNDS = {F64: 1e-10, F32: 1e-5, F16: 3e-3, BF16: 1e-2}
# By log_decay's dimensions. A constant decay's gradient sums all tokens', which partly cancel.
FLOAT32_DECAY_GRAD = {1: 1e-4, 3: 2e-5, 4: 2e-5}
FLOAT32_DQ_FROM_STATE = 3e-4  # if the values in that state have a mean of 1
FLUSHED = 1e-36  # the kernels treat float32's subnormals as zero
LAST_TOKENS = 256
GATES = ("log_decay", "beta")
RULES = ["constant", "token", "channel", "delta", "delta+token", "delta+channel"]
# For the tests that draw their cases.
CASES = int(os.environ.get("LINATTN_CASES", "100"))
SEED = int(os.environ.get("LINATTN_SEED", "0"))


def short(value):
    """A test id."""
    if isinstance(value, dict):
        return ",".join(f"{name}={short(x)}" for name, x in value.items()) or "defaults"
    return str(getattr(value, "__name__", value)).replace("torch.", "").replace(" ", "")


single_and_half = pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
both_forms = pytest.mark.parametrize("is_causal", [True, False], ids=["causal", "non-causal"])


def thread_counts(first, *others):
    """Parametrises `count`, of which the CUDA kernels need only one."""
    others = [pytest.param(x, marks=pytest.mark.cpu_kernels_only) for x in others]
    return pytest.mark.parametrize("count", [first, *others])


def script(thing):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(thing)


def captured(call):
    """A CUDA graph of the call, and its results. The call runs once before, to load its kernels."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def tokens(shape, device, dtype=F32, *, heads=None, value_dim=None, query_length=None, mean=0.0):
    """Random query, key and value for shape B,H,T,K. `heads` is (Hq, Hk)."""
    batch, value_heads, length, key_dim = shape
    query_heads, key_heads = heads or (value_heads, value_heads)
    query_length = length if query_length is None else query_length
    drawn = (
        torch.randn(batch, query_heads, query_length, key_dim),
        torch.randn(batch, key_heads, length, key_dim),
        torch.randn(batch, value_heads, length, value_dim or key_dim) + mean,
    )
    return [x.to(device, dtype) for x in drawn]


def gates(rule, inputs, dtype=None, strength=0.1):
    """Random options for one of RULES: the form of the decay, with or without the delta rule."""
    key, value = inputs[1:]
    like = {"device": key.device, "dtype": dtype or torch.promote_types(key.dtype, F32)}
    per_token = value.shape[:3]
    shapes = {"constant": per_token[1:2], "token": per_token, "channel": (*per_token, key.size(3))}
    options = {}
    if shape := shapes.get(rule.removeprefix("delta+")):
        options["log_decay"] = (-strength * (0.05 + 0.95 * torch.rand(shape))).to(**like)
    if rule.startswith("delta"):
        options |= {"beta": torch.rand(per_token).to(**like)}
        options |= {"feature_map": "l2norm", "normalize": False}
    return options


def random_mask(shape, share, device):
    """Ignores about this share of the tokens. Like all inputs, it is the same on every device."""
    return (torch.rand(shape) < share).to(device)


def random_state(key, value, *, rows=None, normalize=True, mean=0.0):
    """The state after a few earlier tokens."""
    shape = (key.size(0) if rows is None else rows, value.size(1), 5, key.size(3))
    dtype = torch.promote_types(key.dtype, F32)
    earlier = tokens(shape, "cpu", dtype, value_dim=value.size(3), mean=mean)
    state = linattn.reference.linear_attention_with_state(*earlier, normalize=normalize)[1]
    return linattn.State(state.kv.contiguous(), state.z.contiguous()).to(key.device)


def assert_within(actual, expected, bound, name="", norm=None):
    """‖actual - expected‖ ≤ bound · ‖expected‖, or bound · norm."""
    assert actual.shape == expected.shape, name
    expected = expected.detach().double()
    error = (actual.detach().to(expected.device).double() - expected).norm().item()
    norm = float(expected.norm() if norm is None else norm)
    assert math.isfinite(error), f"{name}: error {error}"
    assert error <= bound * norm + FLUSHED, f"{name}: error {error:.3g} > {bound:g} · {norm:.3g}"


def assert_equal(actual, expected):
    """Results by name hold the same values exactly."""
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        assert torch.equal(x, expected[name]), name
