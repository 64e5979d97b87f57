"""linattn.compat.fla against fla-core's signatures and its plain references."""

import inspect
import itertools
import math
from functools import partial
from operator import attrgetter

import fla_source
import pytest
import torch
from compat_contract import assert_same, tensors
from contract import BF16, F32, F64, FLOAT32_DECAY_GRAD, assert_within
from fla_cases import CASES, QKV, H, K, V, draw, gate, simple_gla, unit
from fla_source import plain
from tiny_models import our_calls
from torch.nn.functional import conv1d, logsigmoid, pad, silu
from torch.utils._pytree import tree_map, tree_map_only

from linattn.compat import fla
from linattn.compat.fla._log_sums import running_log_sums

CALLS = [(name, function) for name, case in CASES.items() for function in case.functions]
every_call = pytest.mark.parametrize(("name", "function"), CALLS)
every_case = pytest.mark.parametrize(
    ("name", "function"), [(name, case.functions[0]) for name, case in CASES.items()]
)
LAYOUTS = ("state_v_first", "transpose_state_layout")
REFUSED = {"reverse": True, "output_attentions": True, "return_intermediate_states": True}
REFUSED |= {"return_both": True, "cp_context": object(), "gv": torch.ones(1), "out": torch.ones(1)}
REFUSED |= {"seq_idx": torch.ones(1)}
TUNING = {"chunk_size": 32, "disable_recompute": True, "safe_gate": True, "use_graph": True}
TUNING |= {"max_num_seqs": 2, "chunk_indices": torch.ones(1), "solve_tril_precision": "ieee"}
TUNING |= {"cu_seqlens_cpu": torch.tensor([0, 2, 5])}
ALIASES = {"chunk_gdn": "chunk_gated_delta_rule", "l2_norm": "l2norm"}
ALIASES |= {"fused_recurrent_gdn": "fused_recurrent_gated_delta_rule"}
# In fla these are a table, a class of transformers, and the `apply` of autograd functions.
WITHOUT_SIGNATURES = {"ACT2FN", "Cache", "fast_gelu_impl", "index_first_axis", "sigmoid"}
WITHOUT_SIGNATURES |= {"sqrelu", "swiglu", "swish"}
FUNCTIONS = [name for name in fla.__all__ if inspect.isfunction(getattr(fla, name))]


def parameters(function):
    """Those of a function, or of a "Class.method"."""
    thing = attrgetter(function)(fla)
    return inspect.signature(thing.fget if isinstance(thing, property) else thing).parameters


def inputs(case, batch, length, sequences=None, dtype=F32):
    """The tokens, the constants and, for so many `sequences`, a state."""
    drawn = {name: draw(kind, batch, length, case.heads) for name, kind in case.tokens.items()}
    drawn = {name: x.to(dtype) for name, x in drawn.items()}
    drawn |= {name: -torch.rand(shape) for name, shape in case.constants.items()}
    state = None if sequences is None else torch.randn(sequences, case.heads, K, V)
    if state is not None and case.extra_state:
        state = (state, case.extra_state(sequences))
    return drawn | {"state": state}


def run(case, function, state, layout=None, **arguments):
    """Our function, with the states as the references have them."""
    memory, extra = state if isinstance(state, tuple) else (state, None)
    if layout:
        arguments[layout], memory = True, memory.mT.contiguous()
    if "initial_A_state" in parameters(function):
        arguments |= {"initial_state": memory, "initial_A_state": extra}
    else:
        arguments["initial_state"] = memory if extra is None else (memory, extra)
    arguments = {"output_final_state": True} | case.options | arguments
    out, memory, *extra = tensors(getattr(fla, function)(**arguments))
    assert all(x.is_contiguous() for x in (out, memory, *extra))
    return out, memory.mT if layout else memory, *extra


def each_alone(case, offsets, state, **arguments):
    """The reference on each packed sequence. An empty one keeps its state, and the tail is 0."""
    outputs, states = [], []
    for i, (first, end) in enumerate(itertools.pairwise(offsets)):
        final = tree_map(lambda x, i=i: x[i : i + 1], state)
        if end > first:
            own = {name: arguments[name][:, first:end] for name in case.tokens}
            out, final = case.reference(**arguments | own, state=final)
            outputs.append(out)
        states.append(final)
    out = pad(torch.cat(outputs, 1), (0, 0, 0, 0, 0, arguments["v"].size(1) - offsets[-1]))
    return out, tree_map(lambda *parts: torch.cat(parts), *states)


def test_the_signatures_are_flas():
    names = set(fla.__all__) - WITHOUT_SIGNATURES
    theirs = fla_source.signatures(sorted(names))
    theirs |= {alias: theirs[name] for alias, name in ALIASES.items()}
    assert {name.split(".")[0] for name in theirs} == names
    for function in theirs:
        ours = [x for x in parameters(function).values() if x.kind != x.KEYWORD_ONLY]
        ours = [(x.name, ... if x.default is x.empty else repr(x.default)) for x in ours]
        assert ours[: len(theirs[function])] == theirs[function], function
        assert theirs[function] or function in ("fused_chunk_gla", "fused_chunk_delta_rule")


def test_each_keyword_that_fla_reads_is_known():
    theirs = fla_source.keywords(fla.__all__)
    assert "A_log" in theirs["chunk_kda"]
    for function, names in theirs.items():
        assert names <= set(parameters(function)), function


@every_call
def test_from_no_state_with_the_default_scale(name, function):
    case, scale = CASES[name], parameters(function)["scale"].default
    assert_same(
        partial(run, case, function), partial(case.reference, scale=scale), inputs(case, 2, 9)
    )


@every_call
def test_packed_sequences_with_states_and_a_tail_of_nan(name, function):
    case, offsets = CASES[name], [0, 5, 5, 6, 14]
    given = inputs(case, 1, 16, sequences=4) | {"scale": 0.7}
    for token in case.tokens:
        given[token][:, 14:] = math.nan
    ours = partial(run, case, function, cu_seqlens=torch.tensor(offsets, dtype=torch.int32))
    assert_same(ours, partial(each_alone, case, offsets), given)


@every_case
@pytest.mark.parametrize(("length", "dtype"), [(1, F32), (70, F32), (20, BF16)])
def test_from_a_state(name, function, length, dtype):
    case = CASES[name]
    given = inputs(case, 2, length, 2, dtype) | {"scale": 0.7}
    # A parameter's gradient sums all tokens', which partly cancel.
    bound = FLOAT32_DECAY_GRAD[1] if case.constants and length == 70 else None
    assert_same(partial(run, case, function), case.reference, given, dtype, bound)


@pytest.mark.parametrize(
    ("name", "function", "layout"),
    [(*x, y) for x in CALLS for y in LAYOUTS if y in parameters(x[1])],
)
@pytest.mark.parametrize("offsets", [1, 3, [0, 1, 2], [0, 0, 2]], ids=str)
def test_a_state_with_v_first_is_read_and_left_alone(name, function, layout, offsets):
    """`offsets` is a length, or those of a packed batch."""
    case, is_packed = CASES[name], isinstance(offsets, list)
    given = inputs(case, *((1, 2) if is_packed else (2, offsets)), 2) | {"scale": 0.7}
    given["state"] = tree_map(lambda x: x.mT.contiguous().mT, given["state"])
    before = tree_map(torch.clone, given["state"])
    expected = each_alone(case, offsets, **given) if is_packed else case.reference(**given)
    cu_seqlens = torch.tensor(offsets) if is_packed else None
    actual = run(case, function, layout=layout, cu_seqlens=cu_seqlens, **given)
    torch.testing.assert_close(given["state"], before, rtol=0, atol=0)
    for x, y in zip(actual, tensors(expected), strict=True):
        assert_within(x, y, 1e-5)


@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_state_with_v_first_takes_the_step_unless_it_needs_gradients(is_packed, length):
    case, offsets = CASES["gdn raw"], [0, length] if is_packed else None
    given = inputs(case, 1, length, 1) | {"scale": 0.7}
    ours = partial(run, case, "fused_recurrent_gdn", layout="state_v_first")
    ours = partial(ours, cu_seqlens=offsets and torch.tensor(offsets))
    assert our_calls(lambda: ours(**given)) == {"gated_attention_step"}
    assert_same(ours, case.reference, given)


def test_decoding_under_vmap():
    q, k, v = torch.randn(3, 4, 1, 1, 2, 8)
    state = torch.randn(1, 2, 8, 8)

    def decode(*tokens):
        return fla.fused_recurrent_gla(*tokens, initial_state=state, state_v_first=True)[0]

    expected = torch.stack(list(map(decode, q, k, v)))
    assert_within(torch.vmap(decode)(q.requires_grad_(), k, v), expected, 1e-5)


@pytest.mark.parametrize("name", ["gk", "gdn raw", "kda raw", "gdn2 raw", "normalized"])
@pytest.mark.parametrize("length", [1, 5])
def test_under_torch_compile(name, length):
    case = CASES[name]
    given = inputs(case, 2, length, 2) | case.options | {"output_final_state": True}
    given["initial_state"] = given.pop("state")
    if name != "normalized":
        given |= {"initial_state": given["initial_state"].mT.contiguous(), "state_v_first": True}
    function = getattr(fla, case.functions[0])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**given), function(**given))


@every_call
def test_tuning_has_no_effect_and_no_state_comes_unasked(name, function):
    case = CASES[name]
    given = inputs(case, 1, 5) | case.options | {"cu_seqlens": torch.tensor([0, 2, 5])}
    expected = run(case, function, **given)[0]
    del given["state"]
    given |= {x: value for x, value in TUNING.items() if x in parameters(function)}
    out, state, *others = getattr(fla, function)(**given, output_final_state=False)
    assert_within(out, expected, 1e-6)
    if name in ("normalized", "lightnet"):  # their layers unpack a pair either way
        state, z = state
        assert z.shape == (2, 1, H, K)
    assert all(x is None for x in (state, *others))


@every_case
@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_no_tokens(name, function, batch, length):
    case = CASES[name]
    given = inputs(case, batch, length, batch)
    out, *final = run(case, function, **given)
    assert out.shape == (batch, length, case.heads, V)
    torch.testing.assert_close(final, tensors(given["state"]))


@every_case
def test_nothing_is_made_on_another_device(name, function):
    case = CASES[name]
    given = tree_map_only(torch.Tensor, lambda x: x.to("meta"), inputs(case, 2, 3))
    assert all(x.is_meta for x in run(case, function, **given))


@every_case
def test_under_autocast(name, function):
    case = CASES[name]
    given = inputs(case, 2, 9, 2) | {"scale": 0.7}
    with torch.autocast("cpu"):
        actual = run(case, function, **given)
    assert [x.dtype for x in actual] == [BF16, F32, F32][: len(actual)]
    for x, y in zip(actual, tensors(case.reference(**given)), strict=True):
        assert_within(x, y, 2e-2)


@every_case
def test_no_argument_is_broadcast_along_the_tokens(name, function):
    case = CASES[name]
    given = inputs(case, 2, 3)
    for token in case.tokens:
        with pytest.raises((ValueError, RuntimeError), match="linattn: "):
            run(case, function, **given | {token: given[token][:, :1]})


@pytest.mark.parametrize(
    ("function", "option"), [(x, y) for x in FUNCTIONS for y in REFUSED if y in parameters(x)]
)
def test_an_option_that_we_lack_is_refused_by_name(function, option):
    required = {x.name: None for x in parameters(function).values() if x.default is x.empty}
    with pytest.raises(NotImplementedError, match=f"linattn: {option} is not supported"):
        getattr(fla, function)(**required, **{option: REFUSED[option]})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("gdn", {"beta": torch.ones(2, 3, H, V)}, NotImplementedError, "beta per value channel"),
        ("comba", {"beta": torch.ones(2, 3, 4, V)}, NotImplementedError, "beta per value channel"),
        ("gdn", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ("gdn", {"use_gate_in_kernel": True}, ValueError, "needs g and A_log"),
        ("gdn", {"head_first": True}, TypeError, "head_first"),
        ("kda raw", {"A_log": torch.ones(1)}, ValueError, r"A_log must .* = \[4\]"),
        ("kda raw", {"dt_bias": torch.ones(K)}, ValueError, r"dt_bias must .* = \[32\]"),
        ("precond kda", {"use_qk_l2norm_in_kernel": False}, NotImplementedError, "use_qk_l2norm"),
        ("lightnet", {"state": torch.ones(2, H, K, V)}, TypeError, "initial_state must be a pair"),
        ("lightnet", {"cu_seqlens": torch.tensor([0, 4])}, ValueError, "needs a batch of 1"),
    ],
)
def test_bad_arguments(name, change, error, message):
    case = CASES[name]
    with pytest.raises(error, match=message):
        run(case, case.functions[0], **inputs(case, 2, 3) | change)


def test_a_normalized_state_may_lack_either_part():
    given = inputs(CASES["normalized"], 2, 5, 2)
    kv, z = given.pop("state")
    for part, whole in [(kv, (kv, 0 * z)), ([kv, None], (kv, 0 * z)), ((None, z), (0 * kv, z))]:
        results = [fla.chunk_linear_attn(**given, initial_state=x) for x in (part, whole)]
        torch.testing.assert_close(*results)


def test_lightnet_goes_on_from_a_sequence_that_was_empty():
    given = inputs(CASES["lightnet"], 1, 4)
    del given["state"]
    run_packed = partial(fla.chunk_lightnet, output_final_state=True)

    def ours(**tokens):
        state = run_packed(**tokens, cu_seqlens=torch.tensor([0, 0]))[1]
        return run_packed(**tokens, initial_state=state)

    assert_same(ours, partial(CASES["lightnet"].reference, state=None, scale=None), given)


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("offsets", [None, [0, 1, 1, 38, 150]])
def test_lightnets_sums_of_many_logits(offsets, has_start):
    """Enough for the CPU's own running maximum, and far apart. A compiler takes another path."""
    bounds = [(0, 150)] if offsets is None else list(itertools.pairwise(offsets))
    logits = torch.randn(1, 150, 2, 64, dtype=F64) * torch.tensor([[1], [300]])
    logits[:, 70] = -torch.inf
    start = torch.randn(len(bounds), 1, 2, 64, dtype=F64)

    def ours(logits, start):
        start = start if has_start else start - torch.inf
        return running_log_sums(logits, start, None if offsets is None else torch.tensor(offsets))

    def plain(logits, start):
        sums, decays, lasts = [], [], []
        for (begin, end), z in zip(bounds, start if has_start else start - torch.inf, strict=True):
            for t in range(begin, end):
                is_first = t == begin and not has_start
                before, z = z, logits[:, t] + z.exp() if is_first else z.logaddexp(logits[:, t])
                sums.append(z)
                decays.append(0 * z if is_first else before - z)
            lasts.append(z)
        return torch.stack(sums, 1), torch.stack(decays, 1), torch.stack(lasts)

    def finite(function):
        return lambda **given: [x.clamp_min(-1e4) for x in function(**given)]

    assert_same(finite(ours), finite(plain), {"logits": logits, "start": start}, F64, 1e-10)
    mapped = torch.vmap(ours, (0, None))(logits[None], start)
    torch.testing.assert_close([x[0] for x in mapped], list(ours(logits, start)))


def test_the_parallel_forms():
    given = {name: draw(kind, 2, 9, H) for name, kind in QKV.items()}

    def retention(q, k, v):
        tokens = (x.transpose(1, 2) for x in (q, k, v))
        return plain("retention/naive.py", "naive_retention")(*tokens).transpose(1, 2)

    assert_same(fla.parallel_retention, retention, given)
    given |= {"g": draw("decay", 2, 9, H), "scale": 0.7}
    assert_same(fla.parallel_simple_gla, lambda **x: simple_gla(**x, state=None)[0], given)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("scale", [None, 1.0])
@pytest.mark.parametrize("name", ["based", "rebased"])
def test_based_and_rebased(name, scale, norm, dtype):
    def reference(q, k, v):
        tokens = (x.transpose(1, 2) for x in (q, k, v))
        return plain(f"{name}/naive.py", f"naive_parallel_{name}")(*tokens, scale, norm).transpose(
            1, 2
        )

    ours = partial(fla.parallel_based, scale=scale, use_norm=norm)
    if name == "rebased":
        ours = partial(fla.parallel_rebased, eps=1e-6, use_scale=not scale, use_normalize=norm)
    given = {x: (torch.randn(2, 70, H, K) + 0.5).to(dtype) for x in "qkv"}
    assert_same(ours, reference, given, dtype, 1e-4 if dtype == F32 else None)


@pytest.mark.parametrize("offsets", [None, [0, 2, 7]])
@pytest.mark.parametrize("decays", [False, True])
def test_gated_delta_product(decays, offsets):
    batch = 1 if offsets else 2
    given = {"q": draw("key", batch, 7, H), "g": draw("decay", batch, 7, H) if decays else None}
    kinds = {"k": "key", "v": "value", "beta": "gate"}
    given |= {name: draw(kind, batch, 21, H) for name, kind in kinds.items()}
    given |= {"num_householder": 3, "scale": 0.7, "output_final_state": True}
    given |= {"initial_state": torch.randn(2, H, K, V)}
    given |= {"cu_seqlens": offsets and torch.tensor(offsets)}
    naive = plain("gated_delta_product/naive.py", "naive_recurrent_gated_delta_product")
    assert_same(
        partial(fla.chunk_gated_delta_product, use_qk_l2norm_in_kernel=True),
        lambda q, k, **x: naive(unit(q), unit(k), **x),
        given,
    )


@pytest.mark.parametrize("function", [fla.chunk_hgrn, fla.fused_recurrent_hgrn])
def test_hgrn(function):
    given = {"x": torch.randn(2, 9, 5), "g": logsigmoid(torch.randn(2, 9, 5))}
    given |= {"initial_state": torch.randn(2, 5), "output_final_state": True}
    assert_same(function, plain("hgrn/naive.py", "naive_recurrent_hgrn"), given)


def test_rwkv4():
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    def in_two_calls(function, w, u, k, v):
        """The state's gradient is checked by what it gives the second call."""
        empty = torch.tensor([0, 0, -1e30]).view(3, 1, 1).expand(2, 3, 1, 5)
        first, state = function(w, u, k[:, :4], v[:, :4], empty)
        second, state = function(w, u, k[:, 4:], v[:, 4:], state)
        return first, second, state[:, 0] / state[:, 1], state[:, 1] * state[:, 2].exp()

    def reference(w, u, k, v, state):
        out, final = rwkv_linear_attention_cpu(w, u, k, v, state[:, :, 0].unbind(1))
        return out, torch.stack(final, 1)[:, :, None]

    given = dict(zip("wu", torch.randn(2, 5), strict=True))
    given |= dict(zip("kv", torch.randn(2, 2, 9, 5), strict=True))
    ours = partial(in_two_calls, fla.fused_recurrent_rwkv4)
    assert_same(ours, partial(in_two_calls, reference), given)


@pytest.mark.parametrize("lower_bound", [None, -3.0])
def test_the_gate_alone(lower_bound):
    given = {"g": torch.randn(3, H, K), "A_log": torch.randn(H), "dt_bias": torch.randn(H * K)}
    assert_same(fla.fused_kda_gate, gate, given | {"lower_bound": lower_bound})
    bare = fla.fused_kda_gate(given["g"], lower_bound=lower_bound, output_dtype=BF16)
    assert bare.dtype == BF16
    assert_within(bare, gate(given["g"], torch.zeros(H), torch.zeros(H * K), lower_bound), 1e-2)


def plain_conv(x, weight, bias, residual, initial_state):
    inputs = torch.cat([initial_state, x.mT], 2)
    y = conv1d(inputs, weight[:, None], bias, groups=len(weight))[..., 1:]
    return silu(y).mT + residual, inputs[..., -weight.size(1) :]


def conv_inputs(batch, length, sequences):
    given = {name: torch.randn(batch, length, 5) for name in ("x", "residual")}
    given |= {"weight": torch.randn(5, 4), "bias": torch.randn(5)}
    return given | {"initial_state": torch.randn(sequences, 5, 4)}


@pytest.mark.parametrize("offsets", [None, [0, 0, 2, 3, 9]])
@pytest.mark.parametrize("has_state", [False, True])
def test_the_convolution(offsets, has_state):
    def reference(x, residual, initial_state, cu_seqlens, **weights):
        state = initial_state if has_state else torch.zeros(4, 5, 4)
        if offsets is None:
            return plain_conv(x, residual=residual, initial_state=state, **weights)
        parts = [
            plain_conv(x[:, a:b], residual=residual[:, a:b], initial_state=own[None], **weights)
            for own, (a, b) in zip(state, itertools.pairwise(offsets), strict=True)
        ]
        return torch.cat([y for y, _ in parts], 1), torch.cat([final for _, final in parts])

    given = conv_inputs(1, 9, 4) if offsets else conv_inputs(4, 3, 4)
    given |= {"cu_seqlens": offsets and torch.tensor(offsets)}
    given |= {} if has_state else {"initial_state": None}
    ours = partial(fla.causal_conv1d, activation="swish", output_final_state=True)
    assert_same(ours, reference, given)


def test_the_convolution_takes_channels_in_heads():
    x, residual, weight = torch.randn(2, 5, 3, 2), torch.randn(2, 5, 3, 2), torch.randn(6, 4)
    convolve = partial(fla.causal_conv1d, weight=weight, output_final_state=True)
    y, state = convolve(x, residual=residual)
    expected, expected_state = convolve(x.flatten(2), residual=residual.flatten(2))
    assert torch.equal(y, expected.view(x.shape))
    assert torch.equal(state, expected_state)
    y = fla.causal_conv1d_update(x[:, :1], state, weight=weight)[0]
    expected = fla.causal_conv1d_update(x[:, 0].flatten(1), expected_state, weight=weight)[0]
    assert torch.equal(y, expected.view(2, 1, 3, 2))
    assert torch.equal(state, expected_state)


@pytest.mark.parametrize("shape", [(3, 5), (3, 1, 5), (1, 3, 5)])
def test_the_convolutions_step(shape):
    given = conv_inputs(3, 1, 3)
    expected, final = plain_conv(**given)
    cache, x, residual = given.pop("initial_state"), given.pop("x"), given.pop("residual")
    y, same = fla.causal_conv1d_update(
        x.view(shape), cache, residual.view(shape), **given, activation="silu"
    )
    assert same is cache
    assert torch.equal(cache, final)
    assert_within(y, expected.reshape(shape), 1e-6)
