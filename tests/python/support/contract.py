"""What "the same as the reference" means, for every back end."""

import math
import os

import batched_reference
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
        return ",".join(f"{name}={setting}" for name, setting in value.items()) or "defaults"
    return str(value).removeprefix("torch.").replace(" ", "")


single_and_half = pytest.mark.parametrize("dtype", [F32, BF16], ids=short)


def thread_counts(first, *others):
    """Parametrises `count`, of which the CUDA kernels need only one."""
    others = [pytest.param(x, marks=pytest.mark.cpu_kernels_only) for x in others]
    return pytest.mark.parametrize("count", [first, *others])


def script(thing):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(thing)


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
    earlier = tokens(shape, key.device, dtype, value_dim=value.size(3), mean=mean)
    state = linattn.reference.linear_attention_with_state(*earlier, normalize=normalize)[1]
    return linattn.State(state.kv.contiguous(), state.z.contiguous())


def assert_within(actual, expected, bound, name="", norm=None):
    """‖actual - expected‖ ≤ bound · ‖expected‖, or bound · norm."""
    assert actual.shape == expected.shape, name
    expected = expected.detach().to(actual.device, F64)
    error = (actual.detach().double() - expected).norm().item()
    norm = float(expected.norm() if norm is None else norm)
    assert math.isfinite(error), f"{name}: error {error}"
    assert error <= bound * norm + FLUSHED, f"{name}: error {error:.3g} > {bound:g} · {norm:.3g}"


def evaluate(library, inputs, state, upstream, options):
    """Every result and every gradient by name. `state` is False for the call without one."""
    leaves = dict(zip(("query", "key", "value"), inputs, strict=True))
    if state:
        leaves |= {"kv": state[0], "z": state[1]}
    leaves |= {name: options[name] for name in GATES if name in options}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    options = options | {name: leaves[name] for name in GATES if name in options}
    qkv = [leaves[name] for name in ("query", "key", "value")]
    if state is False:
        results = {"out": library.linear_attention(*qkv, **options)}
    else:
        given = (leaves["kv"], leaves["z"]) if state else None
        out, final = library.linear_attention_with_state(*qkv, given, **options)
        results = {"out": out, "kv": final.kv, "z": final.z}
    loss = sum((x * upstream(name, x)).sum() for name, x in results.items())
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return results | {"d" + name: grad for name, grad in zip(leaves, grads, strict=True)}


def exact(x):
    """A floating tensor or a WindowState in float64, and anything else as it is."""
    if isinstance(x, linattn.WindowState):
        return linattn.WindowState(*map(exact, x))
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def evaluate_both(inputs, state, upstream, options):
    """`evaluate` on the kernels, and on the reference in float64."""
    actual = evaluate(linattn, inputs, state, upstream, options)
    expected = evaluate(
        batched_reference,
        [exact(x) for x in inputs],
        state and [exact(x) for x in state],
        upstream,
        {name: exact(x) for name, x in options.items()},
    )
    return actual, expected


def check(inputs, state=False, *, ones=False, cancels=False, floor=0, **options):
    """Compare a call, gradients included, with the float64 reference, and return what it gave.

    `ones` makes the upstream gradient all ones. `cancels` is for a dquery and dkey that vanish,
    whose errors are measured against dvalue. `floor` is the least norm to measure against, for
    calls so small that a result may vanish by chance.
    """
    dtype = inputs[0].dtype
    drawn = {}

    def upstream(name, like):
        if name not in drawn:
            drawn[name] = (torch.ones if ones else torch.randn)(like.shape).to(dtype)
        return drawn[name].to(like)

    actual, expected = evaluate_both(inputs, state, upstream, options)

    def compare(name, bound, part, label):
        own, dvalue = (expected[x].detach()[part].norm() for x in (name, "dvalue"))
        norm = dvalue if cancels and name in ("dquery", "dkey") else own
        if floor:
            norm = max(floor, own, dvalue * name.startswith("d"))
        assert_within(actual[name][part], expected[name][part], bound, label, norm)

    for name, x in actual.items():
        is_state = name in ("kv", "z", "dkv", "dz")
        gate = options.get(name[1:])
        usual = torch.promote_types(dtype, F32) if is_state else dtype
        assert x.dtype == (usual if gate is None else gate.dtype), name
        bound = BOUNDS[dtype]
        if dtype == F32 and name == "dlog_decay":
            bound = FLOAT32_DECAY_GRAD[gate.dim()]
        compare(name, bound, ..., name)
        if not is_state and x.dim() > 1 and x.size(2) > LAST_TOKENS:
            last = (slice(None), slice(None), slice(-LAST_TOKENS, None))
            compare(name, bound, last, f"last tokens of {name}")
    return actual


def decode(inputs, state, key_padding_mask=None, *, step=linattn.decode_step, **options):
    """Feed the tokens one at a time, and return all outputs."""
    outs = []
    for t in range(inputs[0].size(2)):
        mask = None if key_padding_mask is None else key_padding_mask[:, t : t + 1]
        token = [x[:, :, t : t + 1] for x in inputs]
        own = {n: x[:, :, t : t + 1] for n, x in options.items() if n in GATES and x.dim() > 1}
        outs.append(step(*token, state, key_padding_mask=mask, **options | own))
    return torch.cat(outs, 2)


def check_decode(inputs, state, floor=0, **options):
    """Compare stepwise decoding from `state`, which it updates, with the float64 reference.

    A step rounds nothing but its output, so the state is held to the bound of its own dtype.
    """
    out, final = linattn.reference.linear_attention_with_state(
        *(x.double() for x in inputs), [x.double() for x in state], **options
    )
    results = {"out": decode(inputs, state, **options), "kv": state[0], "z": state[1]}
    for (name, x), expected in zip(results.items(), (out, *final), strict=True):
        assert_within(x, expected, BOUNDS[x.dtype], name, max(floor, expected.norm()))
