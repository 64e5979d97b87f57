"""linattn.compat.mamba_ssm against the plain functions of transformers, and inside its models."""

import inspect
import math
import sys
from functools import partial

import pytest
import torch
import transformers
from compat_contract import assert_same
from contract import BF16, F16, F32, assert_within
from tiny_models import ATTENTION, COMMON, CONFIGS, generated, our_calls, tokens
from torch.nn.functional import linear, silu
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2

from linattn.compat import causal_conv1d, fla, mamba_ssm

H, P, S, G = 4, 3, 5, 2
CHANNELS = H * P


def randn(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def rms(x, weight, eps, groups=1):
    x = x.unflatten(-1, (groups, -1))
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight


def plain_scan(u, delta, A, B, C, **options):
    """transformers has one group, so each channel runs alone."""

    def of_channel(x, c):
        if x.dim() == 2:
            return x[c, :, None].expand(u.size(0), S, u.size(2))
        return x if x.dim() == 3 else x[:, c * x.size(1) // CHANNELS]

    results = []
    for c in range(CHANNELS):
        own = {
            name: x.narrow(x.dim() // 2, c, 1) if torch.is_tensor(x) else x
            for name, x in options.items()
        }
        results.append(
            mamba.mamba_selective_scan(
                u[:, c, None],
                delta[:, c, None],
                A[c, None],
                of_channel(B, c),
                of_channel(C, c),
                **own,
                return_last_state=True,
            )
        )
    return [torch.cat(parts, 1) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("b", "c", "dtype"),
    [
        ((2, S, 7), (2, S, 7), F32),
        ((2, S, 7), (2, S, 7), BF16),
        ((2, G, S, 7), (2, G, S, 7), F32),
        ((CHANNELS, S), (2, S, 7), F32),
        ((2, G, S, 7), (CHANNELS, S), F32),
    ],
    ids=str,
)
def test_selective_scan_fn(b, c, dtype):
    given = randn(u=(2, CHANNELS, 7), delta=(2, CHANNELS, 7), z=(2, CHANNELS, 7), B=b, C=c)
    given = {name: x.to(dtype) for name, x in given.items()}
    given |= randn(D=CHANNELS, delta_bias=CHANNELS) | {"A": -torch.rand(CHANNELS, S)}
    ours = partial(mamba_ssm.selective_scan_fn, return_last_state=True)
    assert_same(ours, plain_scan, given | {"delta_softplus": True}, dtype)


def test_selective_scan_fn_does_not_clamp_delta():
    given = randn(u=(2, CHANNELS, 3), delta=(2, CHANNELS, 3), B=(2, S, 3), C=(2, S, 3))
    given["A"] = -torch.rand(CHANNELS, S)
    assert_same(mamba_ssm.selective_scan_fn, lambda **x: plain_scan(**x)[0], given)


@pytest.mark.parametrize("extras", [False, True])
def test_mamba_inner_fn(extras):
    def reference(xz, A, D, delta_bias, **p):
        x, z = xz.chunk(2, 1)
        x = mamba.causal_conv1d_fn(x, p["conv1d_weight"][:, 0], p["conv1d_bias"], "silu")
        delta, B, C = linear(x.mT, p["x_proj_weight"]).split([2, S, S], 2)
        delta = linear(delta, p["delta_proj_weight"])
        if extras:
            delta = rms(delta, p["dt_rms_weight"], 0.1)
            B = rms(B + p["B_proj_bias"], p["b_rms_weight"], 0.1)
            C = rms(C + p["C_proj_bias"], p["c_rms_weight"], 0.1)
        y = mamba.mamba_selective_scan(x, delta.mT, A, B.mT, C.mT, D, z, delta_bias, True)
        return linear(y.mT, p["out_proj_weight"], p["out_proj_bias"])

    given = randn(xz=(2, 2 * CHANNELS, 7), conv1d_weight=(CHANNELS, 1, 4), conv1d_bias=CHANNELS)
    given |= randn(x_proj_weight=(2 + 2 * S, CHANNELS), delta_proj_weight=(CHANNELS, 2))
    given |= randn(out_proj_weight=(6, CHANNELS), out_proj_bias=6, D=CHANNELS, delta_bias=CHANNELS)
    given |= {"A": -torch.rand(CHANNELS, S)}
    if extras:
        given |= randn(B_proj_bias=S, C_proj_bias=S, b_rms_weight=S, c_rms_weight=S)
        given |= randn(dt_rms_weight=CHANNELS) | {"b_c_dt_rms_eps": 0.1}
    assert_same(mamba_ssm.mamba_inner_fn, reference, given)


def step_inputs(form, dtype=F32):
    """Mamba-1's call, Mamba-2's, which expands a number per head, or one with other heads."""
    channels = (CHANNELS,) if form == "mamba" else (H, P)
    groups = (3, S) if form == "mamba" else (3, G, S)
    given = randn(x=(3, *channels), dt=(3, *channels), z=(3, *channels), B=groups, C=groups)
    given = {name: x.to(dtype) for name, x in given.items()}
    given |= randn(D=channels, dt_bias=channels) | {"A": -torch.rand(*channels, S)}
    if form == "mamba2":
        for name in ("dt", "dt_bias", "D"):
            given[name] = given[name][..., :1].expand_as(given[name])
        given["A"] = given["A"][:, :1, :1].expand(H, P, S)
    return given


def plain_step(state, x, **options):
    step = (
        mamba.mamba_selective_state_update if x.dim() == 2 else mamba2.mamba2_selective_state_update
    )
    return step(state, x, **options)


@pytest.mark.parametrize("slots", [None, [3, -1, 0]], ids=str)
@pytest.mark.parametrize(("dtype", "state_dtype"), [(F32, F32), (BF16, F32), (BF16, BF16)])
@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize("form", ["mamba", "mamba2", "heads", "strided"])
def test_selective_state_update(form, softplus, dtype, state_dtype, slots):
    given = step_inputs(form, dtype)
    pool = torch.randn(4 if slots else 3, *given["A"].shape).to(state_dtype)
    if form == "strided":
        pool = pool.transpose(1, 2).contiguous().transpose(1, 2)
    rows = torch.tensor(slots or [0, 1, 2])
    used, final, stepped = rows >= 0, pool.to(F32, copy=True), pool[rows].float().contiguous()
    expected = plain_step(stepped, **{n: x.float() for n, x in given.items()}, dt_softplus=softplus)
    expected[~used], final[rows[used]] = 0, stepped[used]
    y = mamba_ssm.selective_state_update(
        pool, **given, dt_softplus=softplus, state_batch_indices=slots and rows
    )
    assert y.dtype == dtype
    assert_within(y, expected, 1e-5 if dtype == F32 else 1e-2)
    assert_within(pool, final, 1e-5 if dtype == F32 else 1e-2)
    assert slots is None or torch.equal(pool[1:3].float(), final[1:3])


@pytest.mark.parametrize(
    ("form", "operator"), [("mamba", "selective_scan_step"), ("mamba2", "ssd_step")]
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_an_update_takes_the_step_kernel(form, operator, dtype):
    given = step_inputs(form, BF16)
    state = torch.zeros(3, *given["A"].shape, dtype=dtype)
    assert our_calls(lambda: mamba_ssm.selective_state_update(state, **given)) == {operator}


@pytest.mark.parametrize("form", ["mamba", "heads"])
def test_an_update_is_differentiable(form):
    class Stored(torch.Tensor):
        """The reference overwrites what its backward pass needs, so this only notes the copy."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def copy_(self, new):
            self.new = new

    def ours(state, **rest):
        state = state.clone()
        return mamba_ssm.selective_state_update(state, **rest), state

    def reference(state, **rest):
        state = state.as_subclass(Stored)
        return plain_step(state, **rest), state.new

    given = step_inputs(form) | {"dt_softplus": True}
    assert_same(ours, reference, given | {"state": torch.randn(3, *given["A"].shape)})


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_batch_indices": torch.tensor([0, 0, 1])}, "state_batch_indices must be distinct"),
        ({"state_batch_indices": torch.tensor([0, 1, 3])}, "rows of a state with 3"),
        ({"A": torch.ones(H)}, r"A must be a tensor of shape \[4, 3, 5\]"),
        ({"z": torch.ones(3, H, 1)}, "z must be"),
        ({"B": torch.ones(3, 3, S), "C": torch.ones(3, 3, S)}, "groups must divide the 4 heads"),
    ],
)
@pytest.mark.parametrize("form", ["mamba2", "heads"])
def test_a_refused_update_changes_nothing(form, change, message, dtype):
    state = torch.ones(3, H, P, S, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        mamba_ssm.selective_state_update(state, **step_inputs(form) | change)
    assert (state == 1).all()


def plain_ssd(x, dt, A, B, C, z=None, **options):
    y, final = mamba2.mamba2_chunk_scan(x, dt, A, B, C, 4, **options, return_final_states=True)
    return y if z is None else y * silu(z), final


def ssd_inputs(batch):
    given = randn(x=(batch, 7, H, P), dt=(batch, 7, H), B=(batch, 7, G, S), C=(batch, 7, G, S))
    given |= randn(z=(batch, 7, H, P), D=H, dt_bias=H, initial_states=(batch, H, P, S))
    return given | {"A": -torch.rand(H), "dt_softplus": True, "dt_limit": (0.1, 1.5)}


def each_run_alone(seq_idx, initial_states, **given):
    """y, and for each row the states of its sequences."""
    rows, states = [], []
    for row, numbers in enumerate(seq_idx):
        outputs, first = [], 0
        states.append([])
        for length in numbers.unique_consecutive(return_counts=True)[1].tolist():
            own = {
                x: given[x][row, None, first : first + length] for x in ("x", "dt", "B", "C", "z")
            }
            start = initial_states[row, None] * (first == 0 and numbers[0] == 0)
            y, final = plain_ssd(**given | own, initial_states=start)
            outputs.append(y)
            states[-1].append(final)
            first += length
        rows.append(torch.cat(outputs, 1))
    return torch.cat(rows), states


chunk_scan = partial(mamba_ssm.mamba_chunk_scan_combined, chunk_size=256)


def test_mamba_chunk_scan_combined():
    assert_same(partial(chunk_scan, return_final_states=True), plain_ssd, ssd_inputs(2))
    assert_same(chunk_scan, lambda **x: plain_ssd(**x)[0], ssd_inputs(2))


def test_seq_idx_in_several_rows():
    def reference(**given):
        y, states = each_run_alone(**given)
        return y, torch.cat([row[-1] for row in states])

    seq_idx = torch.tensor([[0, 0, 0, 1, 2, 2, 2], [2, 2, 2, 2, 2, 3, 3], [0] * 7]).int()
    ours = partial(chunk_scan, return_final_states=True)
    assert_same(ours, reference, ssd_inputs(3) | {"seq_idx": seq_idx})


@pytest.mark.parametrize("wants_final", [False, True])
def test_varlen_states(wants_final):
    def reference(**given):
        y, ((first, last),) = each_run_alone(**given)
        return y, *[last] * wants_final, torch.cat([first, 0 * first, last])

    ours = partial(
        chunk_scan,
        cu_seqlens=torch.tensor([0, 3, 3, 7]).int(),
        return_varlen_states=True,
        return_final_states=wants_final,
    )
    seq_idx = torch.tensor([[0, 0, 0, 2, 2, 2, 2]]).int()
    assert_same(ours, reference, ssd_inputs(1) | {"seq_idx": seq_idx})


def test_what_the_scans_refuse():
    given, seq_idx = ssd_inputs(1), torch.tensor([[0, 0, 0, 1, 1, 1, 1]])
    with pytest.raises(NotImplementedError, match="cu_seqlens is not supported without seq_idx"):
        chunk_scan(**given, cu_seqlens=torch.tensor([0, 3, 7]))
    varlen = partial(chunk_scan, **given, seq_idx=seq_idx, return_varlen_states=True)
    with pytest.raises(ValueError, match="return_varlen_states needs cu_seqlens"):
        varlen()
    for offsets in ([0, 2, 7], [0, 7], [0, 3, 8], [0, 3, 0]):
        with pytest.raises(ValueError, match="must mark the same sequences"):
            varlen(cu_seqlens=torch.tensor(offsets))
    u, B = torch.ones(1, CHANNELS, 2), torch.ones(1, S, 4)
    with pytest.raises(NotImplementedError, match="a complex A is not supported"):
        mamba_ssm.selective_scan_fn(u, u, torch.ones(CHANNELS, S, dtype=torch.complex64), B, B)


def block_inputs(mlp=0):
    convolved = CHANNELS + 2 * G * S
    given = randn(zxbcdt=(2, 7, 2 * mlp + CHANNELS + convolved + H), conv1d_weight=(convolved, 4))
    given |= randn(conv1d_bias=convolved, dt_bias=H, D=H) | {"A": -torch.rand(H)}
    return given | {"chunk_size": 4, "headdim": P, "ngroups": G}


@pytest.mark.parametrize("norm", [None, "before", "after"])
@pytest.mark.parametrize("mlp", [0, 2])
def test_mamba_split_conv1d_scan_combined(norm, mlp):
    def reference(zxbcdt, conv1d_weight, conv1d_bias, A, D, dt_bias, initial_states, **p):
        gate, up, z, xBC, dt = zxbcdt.split([mlp, mlp, CHANNELS, len(conv1d_bias), H], 2)
        xBC = mamba2.causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, "silu").mT
        x, B, C = xBC.split([CHANNELS, G * S, G * S], 2)
        x, B, C = x.unflatten(2, (H, P)), B.unflatten(2, (G, S)), C.unflatten(2, (G, S))
        y, final = plain_ssd(
            x,
            dt,
            A,
            B,
            C,
            dt_bias=dt_bias,
            dt_softplus=True,
            dt_limit=p["dt_limit"],
            initial_states=initial_states,
        )
        y = (y + D * x).flatten(2)
        if norm == "before":
            y = rms(y, p["rmsnorm_weight"], 0.1, G)
        y = y * silu(z)
        if norm == "after":
            y = rms(y, p["rmsnorm_weight"], 0.1, G)
        y = torch.cat([silu(gate) * up, y], 2)
        return linear(y, p["outproj_weight"], p["outproj_bias"]), final

    given = block_inputs(mlp) | randn(outproj_weight=(6, mlp + CHANNELS), outproj_bias=6)
    given |= randn(D=(H, P), initial_states=(2, H, P, S)) | {"headdim": None}
    given |= {"dt_limit": (0.1, 1.5), "return_final_states": True}
    if norm:
        given |= randn(rmsnorm_weight=CHANNELS)
        given |= {"rmsnorm_eps": 0.1, "norm_before_gate": norm == "before"}
    assert_same(mamba_ssm.mamba_split_conv1d_scan_combined, reference, given)


def test_the_block_keeps_packed_sequences_apart():
    given = block_inputs()
    block = partial(mamba_ssm.mamba_split_conv1d_scan_combined, **given)
    expected = torch.cat([block(zxbcdt=x) for x in given["zxbcdt"].split([3, 4], 1)], 1)
    assert_within(block(seq_idx=torch.tensor([[0, 0, 0, 1, 1, 1, 1]] * 2).int()), expected, 1e-5)


def test_a_float16_block_does_not_overflow_before_its_norm():
    given = block_inputs() | {"A": torch.zeros(H), "rmsnorm_weight": torch.ones(CHANNELS)}
    given |= {"conv1d_weight": given["conv1d_weight"].abs(), "zxbcdt": given["zxbcdt"] * 0 + 16}
    expected = mamba_ssm.mamba_split_conv1d_scan_combined(**given)
    given["zxbcdt"] = given["zxbcdt"].to(F16)
    assert_within(mamba_ssm.mamba_split_conv1d_scan_combined(**given), expected, 3e-3)
    assert (
        mamba_ssm.mamba_split_conv1d_scan_combined(**given | {"rmsnorm_weight": None}).max()
        == math.inf
    )


# The names under which transformers calls those packages' functions.
HOOKED = {
    "causal_conv1d_fn": causal_conv1d.causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d.causal_conv1d_update,
    "mamba_inner_fn": mamba_ssm.mamba_inner_fn,
    "mamba_selective_scan": mamba_ssm.selective_scan_fn,
    "mamba_selective_state_update": mamba_ssm.selective_state_update,
    "mamba2_split_conv1d_scan_combined": mamba_ssm.mamba_split_conv1d_scan_combined,
    "mamba2_chunk_scan": mamba_ssm.mamba_chunk_scan_combined,
    "mamba2_selective_state_update": mamba_ssm.selective_state_update,
    "torch_chunk_gated_delta_rule": fla.chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": fla.fused_recurrent_gated_delta_rule,
    "chunk_kimi_delta_attention": fla.chunk_kda,
    "recurrent_kimi_delta_attention": fla.fused_recurrent_kda,
}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 8}
MODELS = {"mamba": COMMON, "falcon_mamba": COMMON, "jamba": ATTENTION | JAMBA}
MODELS |= {x: CONFIGS[x] for x in ("mamba2", "qwen3_5_text", "kimi_linear")}
MODELS["falcon_h1"] = CONFIGS["falcon_h1"] | {"mamba_rms_norm": False}


@pytest.mark.parametrize("name", MODELS)
def test_as_the_layers_of_transformers_call_them(name, monkeypatch):
    config = transformers.AutoConfig.for_model(name, **MODELS[name])
    model, ids, called = transformers.AutoModelForCausalLM.from_config(config), tokens(2, 9), set()

    def results():
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        gradients = torch.cat([x.flatten() for x in gradients if x is not None])
        return gradients, generated(model.eval(), 3, input_ids=ids)

    def hook(hooked, *arguments, **options):
        """transformers passes a package the keywords that its function names."""
        called.add(hooked)
        names = inspect.signature(HOOKED[hooked]).parameters
        return HOOKED[hooked](*arguments, **{x: options[x] for x in options if x in names})

    expected, module = results(), sys.modules[type(model).__module__]
    present = {x for x in HOOKED if hasattr(module, x)}
    for hooked in present:
        monkeypatch.setattr(module, hooked, partial(hook, hooked))
    for actual, wanted in zip(results(), expected, strict=True):
        assert_within(actual, wanted, 5e-5)
    assert called == present
    assert len(called) >= 4
