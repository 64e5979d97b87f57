"""Which calls the operators must refuse, and in which words: the manual's rules, restated.

Each function yields an exception's type and a pattern for every rule that the arguments break. A
call that breaks none is well formed.
"""

import re

import pytest
import torch
from contract import BF16, DTYPES, F16, F32, F64, assert_equal
from descriptions.arguments import on_state, parts

FIRSTS = {
    "query",
    "q",
    "x",
    "r",
    "k",
    "i",
    "denominator",
}  # what an operator's first tensor may be called
INDICES = ("slots", "read_slots", "snapshot_at", "snapshot_slots", "accepted")
INTEGERS = [torch.int32, torch.int64]


def assert_refused(run, good, changes, error, message):
    """`run` refuses the changed arguments with these words, and leaves the good state alone."""
    before = on_state(torch.clone, good)
    with pytest.raises(error, match=re.escape(message)):
        run(good | changes)
    assert_equal(parts(good["state"]), parts(before["state"]))


def refusals(op, given):
    """Wrong kinds of argument hide all else, as do wrong tokens."""
    by_name = {
        "_check_causal_mask": [of_the_causal_mask],
        "_padding_from_additive": [of_the_additive_mask],
        "conv1d": [of_x, of_the_convolution],
        "rms_norm": [of_the_norm],
        "gated_attention": [of_q_k_and_v, of_gated_attention],
        "weighted": [of_g_q_k_and_v, of_gated_attention],
        "mlstm_gates": [of_the_ranks, of_the_mlstm_gates],
        "mlstm_divisor": [of_the_ranks, of_the_mlstm_divisor],
        "rwkv6": [of_r_k_v_and_w, of_rwkv6],
        "rwkv7": [of_r_and_v, of_rwkv7],
        "ssd": [of_x_and_b, of_ssd],
        "_scan|rwkv4": [of_the_ranks, of_a_scan],
        "windowed": [of_the_tokens, of_the_window],
        "": [of_the_tokens, of_the_rest],
    }
    rules = next(rules for name, rules in by_name.items() if re.search(name, op.__name__))
    found = list(of_the_kinds(op, given))
    for rule in rules:
        found = found or list(rule(given))
    if op.__name__.endswith("_step"):
        found += of_a_step(given)
    return found


def is_tensor(x):
    return isinstance(x, torch.Tensor)


def of_the_kinds(op, given):
    for argument in op.default._schema.arguments:
        name, kind, x = argument.name, str(argument.type), given[argument.name]
        fits = {
            "Tensor": x is None or is_tensor(x),
            "float": not isinstance(x, str) and getattr(x, "ndim", 0) == 0,
            "str": isinstance(x, str),
        }
        if x is None and kind.startswith("Optional"):
            continue
        if not fits.get(kind.removeprefix("Optional[").removesuffix("]"), True):
            yield RuntimeError, f"Expected a value of type .* for argument '{name}'"
        elif x is None and kind == "Tensor":
            yield (TypeError, ValueError), rf"\b{name}\b.* got None|got None for {name}"
            if name == "mask":
                yield TypeError, "mask must be (bool or )?floating"
        elif not is_tensor(x):
            continue
        elif x.is_nested or x.is_sparse:
            yield TypeError, f"{name} must be a dense tensor"
            # torch refuses most of them before a kernel is reached.
            yield RuntimeError, "(?i)sparse" if x.is_sparse else r"Nested|^linattn\.\w+\.default$"
        elif x.is_meta:
            for first in given.keys() & FIRSTS:
                yield ValueError, f"must be on {first}'s device, (cpu, got meta|meta, got cpu)"
        elif x.numel() and not x.untyped_storage().nbytes():
            yield ValueError, f"{name} needs .* bytes of storage, got 0; has it been freed"


def of_the_tokens(given):
    query = given["query"]
    if query.dtype not in DTYPES:
        yield TypeError, "query must be float32, bfloat16, float16 or float64"
    for name in ("query", "key", "value"):
        x = given[name]
        if x.dtype != query.dtype:
            yield TypeError, f"{name} must be {dtype_name(query.dtype)}, got {dtype_name(x.dtype)}"
        if x.dim() != 4:
            yield ValueError, f"{name} must have 4 dimensions"
        elif x.size(1) == 0:
            yield ValueError, f"{name} must have at least one head"
        elif x.size(3) == 0:
            yield ValueError, f"{name}'s last size must be from 1 to 1024, got 0"


def of_heads_and_options(given, needs_one_length):
    query_heads, key_heads, heads = (given[name].size(1) for name in ("query", "key", "value"))
    if heads % key_heads:
        yield ValueError, "key's heads must divide value's"
    if heads % query_heads and query_heads % heads:
        yield ValueError, "query's heads must divide value's"
    if needs_one_length and given["query"].size(2) != given["key"].size(2):
        yield ValueError, "query must have key's length"
    if given["feature_map"] == "":
        yield ValueError, "feature_map must be 'elu', 'relu', 'identity' or 'l2norm', got ''"
    if given["eps"] < 0:
        yield ValueError, "eps must be finite and not negative"


def of_the_rest(given):
    query, key, value = given["query"], given["key"], given["value"]
    batch, query_heads, query_length, key_dim = query.shape
    key_heads, length, heads, value_dim = key.size(1), key.size(2), value.size(1), value.size(3)
    causal, normalize = given.get("is_causal", True), given["normalize"]
    offsets = given.get("cu_seqlens")
    yield from of_heads_and_options(given, causal or offsets is not None)
    if normalize and given["feature_map"] == "l2norm":
        yield ValueError, "normalize=True needs non-negative features"
    if normalize and given["beta"] is not None:
        yield ValueError, "beta .* needs normalize=False"
    for name in ("log_decay", "beta"):
        if given[name] is not None and not causal:
            yield ValueError, f"{name} needs is_causal=True"
    if (given.get("kv") is None) != (given.get("z") is None):
        yield ValueError, "state must have both kv and z"

    rows = yield from of_the_rows(given, given.get("kv"), batch, length)
    out_heads, per_token = max(query_heads, heads), (batch, heads, length)
    state_dtype = torch.promote_types(query.dtype, F32)
    yield from of_one_dtype(given, ("kv", "z"))
    kv = (state_dtypes(given, state_dtype), [(rows, heads, key_dim, value_dim)])
    z = (state_dtypes(given, state_dtype), [(rows, heads, key_dim * normalize)])
    allowed = {
        "key": ([query.dtype], [(batch, key_heads, length, key_dim)]),
        "value": ([query.dtype], [(*per_token, value_dim)]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
        "log_decay": ([query.dtype, state_dtype], [(heads,), per_token, (*per_token, key_dim)]),
        "beta": ([query.dtype, state_dtype], [per_token]),
        "kv": kv,
        "z": z,
        "grad_out": ([query.dtype], [(batch, out_heads, query_length, value_dim)]),
        "grad_kv": kv,
        "grad_z": z,
        "centre": ([state_dtype], [(rows, out_heads, value_dim * normalize)]),
    }
    yield from of_dtypes_and_shapes(given, allowed)


def of_the_window(given):
    query, key, value = given["query"], given["key"], given["value"]
    batch, query_heads, _, key_dim = query.shape
    key_heads, length, heads, value_dim = key.size(1), key.size(2), value.size(1), value.size(3)
    yield from of_heads_and_options(given, True)
    for name in ("window", "sinks"):
        if given[name] < 0:
            yield ValueError, f"{name} must not be negative"
    parts = [given.get(name) for name in ("kv", "z", "state_key", "state_value", "length")]
    if len({x is None for x in parts}) > 1:
        yield ValueError, "state must have kv, z, state_key, state_value and length, got None"
    if parts[3] is not None and parts[3].dtype == F64:
        yield TypeError, "state must be float32 for these inputs, got float64"
    for name in ("query_features", "key_features", "state_key_features"):
        if given.get(name) is not None:  # a spoiled one has one dimension or none
            yield ValueError, f"{name} (must have|must be given|and a state are)"

    rows = yield from of_the_rows(given, parts[0], batch, length)
    out_heads, held = max(query_heads, heads), given["window"] + given["sinks"]
    state_dtype = torch.promote_types(query.dtype, F32)
    yield from of_one_dtype(given, ("kv", "z", "state_key", "state_value"))
    out = ([query.dtype], [(batch, out_heads, length, value_dim)])
    allowed = {
        "kv": (state_dtypes(given, state_dtype), [(rows, heads, key_dim, value_dim)]),
        "z": (state_dtypes(given, state_dtype), [(rows, heads, key_dim)]),
        "state_key": (state_dtypes(given, state_dtype), [(rows, key_heads, held, key_dim)]),
        "state_value": (state_dtypes(given, state_dtype), [(rows, heads, held, value_dim)]),
    }
    allowed |= {f"grad_{name}": rule for name, rule in allowed.items()} | {
        "key": ([query.dtype], [(batch, key_heads, length, key_dim)]),
        "value": ([query.dtype], [(batch, heads, length, value_dim)]),
        "length": ([torch.int64], [(rows,)]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
        "head_log_weights": (DTYPES, [(1,), (heads,), (out_heads,)]),
        "mixes": ([state_dtype], [(batch, out_heads, length, 4)]),
    }
    allowed |= dict.fromkeys(("grad_out", "near", "far"), out)
    for kind, pattern in of_dtypes_and_shapes(given, allowed):
        yield kind, as_python_names_it(pattern)


def as_python_names_it(text):
    return re.sub("(?<!_)state_", "state.", text).replace("head_log_weights", "linear_log_weight")


def of_x(given):
    x, weight = given["x"], given["weight"]
    if x.dtype not in DTYPES:
        yield TypeError, "x must be float32, bfloat16, float16 or float64"
    if given["activation"] not in (None, "silu"):
        yield ValueError, "activation must be None or 'silu'"
    if x.dim() != 3:
        yield ValueError, "x must have 3 dimensions"
    if weight.dim() != 2:
        yield ValueError, "weight must have 2 dimensions"
    elif weight.size(1) == 0:
        yield ValueError, "weight's last size must be at least 1"


def of_the_convolution(given):
    x, taps = given["x"], given["weight"].size(1)
    batch, length, channels = x.shape
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    dtypes = [x.dtype, torch.promote_types(x.dtype, F32)]
    allowed = {
        "weight": (dtypes, [(channels, taps)]),
        "bias": (dtypes, [(channels,)]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
        "state": (
            dtypes + state_dtypes(given, dtypes[1]),
            [(rows, channels, taps if given.get("keeps_oldest") else taps - 1)],
        ),
        "grad_state": (dtypes, [(rows, channels, taps - 1)]),
        "grad_out": ([x.dtype], [x.shape]),
    }
    yield from of_dtypes_and_shapes(given, allowed)


def of_the_norm(given):
    x, size = given["x"], given["group_size"]
    if x.dim() == 0:
        yield ValueError, r"x must have shape \[\.\.\., C\]"
    elif size <= 0 or x.size(-1) % size:
        yield ValueError, "group_size must (be positive|divide)"
    if given["activation"] not in ("silu", "sigmoid"):
        yield ValueError, "activation must be 'silu' or 'sigmoid'"
    if given["eps"] < 0:
        yield ValueError, "eps must not be negative"
    allowed = {
        **dict.fromkeys(["x", "gate"], (DTYPES, [x.shape])),
        "weight": (DTYPES, [x.shape[-1:]]),
        "grad_out": ([x.dtype], [x.shape]),
    }
    yield from of_dtypes_and_shapes(given, allowed)


def of_r_and_v(given):
    return of_heads_and_widths(given, "rv")


def of_r_k_v_and_w(given):
    yield from of_heads_and_widths(given, "rkv")
    if given["w"].dim() != 4:
        yield ValueError, "w must have 4 dimensions"


def of_q_k_and_v(given):
    return of_heads_and_widths(given, "qkv")


def of_g_q_k_and_v(given):
    yield from of_q_k_and_v(given)
    if given["g"].dim() != 3:
        yield ValueError, "g must have 3 dimensions"
    if given["divisor"] is not None and given.get("own_weight") is not None:
        yield ValueError, "give own_weight or divisor, but not both|own_weight must have shape"
    if given.get("rank", 1) != 1:
        yield ValueError, "rank must be 1, 2, 4, 8 or 16"


def of_x_and_b(given):
    return of_heads_and_widths(given, "xBC")


def of_heads_and_widths(given, names):
    if given[names[0]].dtype not in DTYPES:
        yield TypeError, f"{names[0]} must be float32, bfloat16, float16 or float64"
    for name in names:
        x = given[name]
        if x.dim() != 4:
            yield ValueError, f"{name} must have 4 dimensions"
        elif x.size(2) == 0:
            yield ValueError, f"{name} must have at least one head"
        elif x.size(3) == 0:
            yield ValueError, f"{name}'s last size must be from 1 to 1024, got 0"


def of_gated_attention(given):
    q, g = given["q"], given["g"]
    batch, length, query_heads, key_dim = q.shape
    key_heads, (heads, value_dim) = given["k"].size(2), given["v"].shape[2:]
    if heads % key_heads or (heads % query_heads and query_heads % heads):
        yield ValueError, "'s heads must divide value's"
    if not given.get("use_gate_in_kernel", True):
        yield ValueError, "A_log, dt_bias and lower_bound need use_gate_in_kernel"
    if g is None or given.get("beta", True) is None:
        yield ValueError, "use_gate_in_kernel needs g|raw gates need beta"
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    wide, out_heads = torch.promote_types(q.dtype, F32), max(query_heads, heads)
    per_token, width = (batch, length, heads), key_dim if g is not None and g.dim() == 4 else 1
    allowed = {
        "k": ([q.dtype], [(batch, length, key_heads, key_dim)]),
        "v": ([q.dtype], [(*per_token, value_dim)]),
        "g": ([q.dtype, wide], [per_token, (*per_token, key_dim)]),
        **dict.fromkeys(["beta", "weight", "own_weight"], ([q.dtype, wide], [per_token])),
        "divisor": ([q.dtype, wide], [(batch, length, out_heads)]),
        "A_log": ([q.dtype, wide], [(heads,)]),
        "dt_bias": ([q.dtype, wide], [(heads * width,)]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
        **dict.fromkeys(
            ["state", "grad_state"],
            (state_dtypes(given, wide), [(rows, heads, key_dim, value_dim)]),
        ),
        "grad_out": ([q.dtype], [(batch, length, out_heads, value_dim)]),
        "saved": ([wide], [(rows, out_heads, 0)]),
    }
    yield from of_dtypes_and_shapes(given, allowed)


def of_rwkv6(given):
    r = given["r"]
    batch, length, query_heads, key_dim = r.shape
    key_heads, (heads, value_dim) = given["k"].size(2), given["v"].shape[2:]
    wide, out_heads = torch.promote_types(r.dtype, F32), max(query_heads, heads)
    if heads % key_heads or {query_heads, key_heads, heads} - {1, out_heads}:
        yield ValueError, "'s heads must divide value's|must have the same number of heads, or one"
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    allowed = {
        "k": ([r.dtype], [(batch, length, key_heads, key_dim)]),
        "v": ([r.dtype], [(batch, length, heads, value_dim)]),
        "w": ([r.dtype, wide], [(batch, length, heads, key_dim)]),
        "u": ([r.dtype, wide], [(query_heads, key_dim)]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
        **dict.fromkeys(
            ["state", "grad_state"],
            (state_dtypes(given, wide), [(rows, heads, key_dim, value_dim)]),
        ),
        "grad_out": ([r.dtype], [(batch, length, out_heads, value_dim)]),
        "saved": ([wide], [(rows, out_heads, 0)]),
    }
    yield from of_dtypes_and_shapes(given, allowed)


def of_rwkv7(given):
    r, value_dim = given["r"], given["v"].size(3)
    batch, length, heads, key_dim = r.shape
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    wide = torch.promote_types(r.dtype, F32)
    allowed = {
        **dict.fromkeys("kab", ([r.dtype], [r.shape])),
        **dict.fromkeys(["v", "grad_out"], ([r.dtype], [(batch, length, heads, value_dim)])),
        **dict.fromkeys(
            ["state", "grad_state"],
            (state_dtypes(given, wide), [(rows, heads, key_dim, value_dim)]),
        ),
        "w": ([r.dtype, wide], [r.shape]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
    }
    yield from of_dtypes_and_shapes(given, allowed)


def of_ssd(given):
    x, key_dim = given["x"], given["B"].size(3)
    batch, length, heads, value_dim = x.shape
    if given["dt"].shape != x.shape[:3] or given["A"].shape != (heads,):
        yield ValueError, "dt and A must have shapes"
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    wide = torch.promote_types(x.dtype, F32)
    allowed = {
        **dict.fromkeys(["z", "grad_out"], ([x.dtype], [x.shape])),
        **dict.fromkeys(
            ["state", "grad_state"],
            (state_dtypes(given, wide), [(rows, heads, value_dim, key_dim)]),
        ),
        **{name: ([x.dtype, wide], [given[name].shape]) for name in ("dt", "A")},
        "saved": ([wide], [(rows, heads, 0)]),
        "dt_bias": ([x.dtype, wide], [(heads,)]),
        "D": ([x.dtype, wide], [(heads,), (heads, value_dim)]),
        "key_padding_mask": ([torch.bool], [(batch, length)]),
    }
    for name in "BC":
        groups = given[name].size(2)
        allowed[name] = ([x.dtype], [(batch, length, groups, key_dim)])
        if heads % groups:
            yield ValueError, f"{name}'s groups must divide x's"
    yield from of_dtypes_and_shapes(given, allowed)


def of_the_ranks(given):
    """Of the tensors that give a scan or the mLSTM its sizes."""
    ranks = {"x": 3, "v": 3, "A": 2, "B": 4, "i": 3, "denominator": 3}
    for name, rank in ranks.items():
        if name in given and given[name].dim() != rank:
            yield ValueError, f"{name} must have {rank} dimensions"


def of_a_scan(given):
    batch, length, channels = shape = given["x" if "x" in given else "v"].shape
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    shapes = dict.fromkeys(["x", "v", "g", "k", "dt", "z", "grad_out"], shape)
    shapes |= dict.fromkeys(["w", "u", "D", "dt_bias"], (channels,))
    state = (rows, 3, channels) if "v" in given else (rows, channels)
    if "A" in given:
        planes, groups = given["A"].size(1), given["B"].size(2)
        state += (planes,)
        shapes |= {"A": (channels, planes)} | dict.fromkeys("BC", (batch, length, groups, planes))
        if planes == 0:
            yield ValueError, "A's last size must be at least 1"
        if groups == 0 or channels % groups:
            yield ValueError, "B's groups must divide x's"
        if given["dt_max"] is not None and given["dt_min"] > given["dt_max"]:
            yield ValueError, "dt's limits must be in order"
    shapes |= dict.fromkeys(["state", "grad_final_state", "final_state"], state)
    allowed = {name: (DTYPES, [shape]) for name, shape in shapes.items()}
    allowed["key_padding_mask"] = ([torch.bool], [(batch, length)])
    if "slots" in given:
        wide = any(given[name].dtype == F64 for name in given.keys() & set("xBCkv"))
        allowed["state"] = (state_dtypes(given, F64 if wide else F32), [state])
    yield from of_dtypes_and_shapes(given, allowed)


def of_the_mlstm_gates(given):
    i, f = given["i"], given["f"]
    batch, length, heads = i.shape
    rows = yield from of_the_rows(given, given.get("state"), batch, length)
    if (i.dtype == F64) != (f.dtype == F64):
        yield TypeError, "i and f must both be float64 or neither"
    sums = [F64 if i.dtype == F64 else F32]
    allowed = dict.fromkeys("if", (DTYPES, [i.shape]))
    allowed |= dict.fromkeys(["m", "grad_m", "grad_g", "grad_weight"], (sums, [i.shape]))
    allowed |= dict.fromkeys(["state.m", "grad_final_state"], (sums, [(rows, heads)]))
    allowed["key_padding_mask"] = ([torch.bool], [(batch, length)])
    yield from of_dtypes_and_shapes(given | {"state.m": given.get("state")}, allowed)


def of_the_mlstm_divisor(given):
    dtype, shape = given["denominator"].dtype, given["denominator"].shape
    allowed = dict.fromkeys(["m", "grad_out"], ([F64 if dtype == F64 else F32], [shape]))
    allowed["denominator"] = (DTYPES, [shape])
    yield from of_dtypes_and_shapes(given, allowed)


def of_the_rows(given, state, batch, length):
    """Returns how many rows the state must have."""
    offsets = given.get("cu_seqlens")
    count = batch if offsets is None else offsets.numel() - 1
    rows = len(state) if given.get("slots") is not None and state.dim() else count
    found = [] if offsets is None else list(of_the_offsets(offsets, batch, length))
    found += of_dtypes_and_shapes(given, dict.fromkeys(INDICES, (INTEGERS, [(count,)])))
    if "slots" in given and not found:
        lengths = [length] * batch if offsets is None else offsets.diff().tolist()
        found += of_the_indices(given, rows, lengths)
    yield from found
    return rows


def of_the_indices(given, rows, lengths):
    """A step's vectors, which have the right dtypes and shapes."""
    lists = {name: given[name].tolist() for name in INDICES if given[name] is not None}
    if ("snapshot_at" in lists) != ("snapshot_slots" in lists):
        yield ValueError, "snapshot_at and snapshot_slots must be given together"
    if given["dry_run"] and lists.keys() & {"accepted", "snapshot_at"}:
        yield ValueError, "dry_run=True writes no state"
    for name in lists.keys() & {"slots", "read_slots", "snapshot_slots"}:
        if max(lists[name], default=-1) >= rows:
            yield ValueError, f"{name} must be below the state's"
    slots, none = lists.get("slots", range(len(lengths))), [-1] * len(lengths)
    counts, ats = lists.get("accepted", lengths), lists.get("snapshot_at", none)
    written = list(enumerate(slots))
    written += [(n, row) for n, row in enumerate(lists.get("snapshot_slots", none)) if ats[n] >= 0]
    written = [(n, row) for n, row in written if row >= 0]
    if len({row for _, row in written}) < len(written):
        yield ValueError, "slots must not (repeat|name a row that gets a final state)"
    for n, read in enumerate(lists.get("read_slots", none)):
        if any(row == read and writer != n for writer, row in written):
            yield ValueError, "read_slots must not name a row that another sequence writes"
        if counts[n] > lengths[n]:
            yield ValueError, "accepted must be from 0 to the length"
        if ats[n] > counts[n]:
            yield ValueError, "snapshot_at must be at most"


def state_dtypes(given, dtype):
    """What a state of `dtype` may be: in a step, half precision in place of float32."""
    return [dtype, BF16, F16] if "slots" in given and dtype == F32 else [dtype]


def of_one_dtype(given, names):
    """The floating parts of a state, which must be alike."""
    if len({x.dtype for name in names if (x := given.get(name)) is not None}) > 1:
        yield TypeError, r"state\.\w+ must (be|have) .*, got"


def of_dtypes_and_shapes(given, allowed):
    for name, (dtypes, shapes) in allowed.items():
        if (x := given.get(name)) is None:
            continue
        if x.dtype not in dtypes:
            yield TypeError, rf"\b{name} (\(.*\) )?must be .*, got {dtype_name(x.dtype)}"
        if x.shape not in shapes:
            yield (
                ValueError,
                rf"\b{name} must have shape .*, got \[{', '.join(map(str, x.shape))}\]",
            )


def of_the_offsets(offsets, batch, length):
    if batch != 1:
        yield ValueError, "cu_seqlens needs a batch of 1"
    if offsets.dtype not in INTEGERS:
        yield TypeError, "cu_seqlens must be int32 or int64"
    elif offsets.dim() != 1 or offsets.numel() == 0:
        yield ValueError, r"cu_seqlens must have shape \[N \+ 1\]"
    elif offsets[0] != 0:
        yield ValueError, "cu_seqlens must start at 0"
    elif offsets[-1] > length:
        yield ValueError, "cu_seqlens must end at or before the length"


def of_a_step(given):
    dense = {name: x for name, x in given.items() if is_tensor(x) and x.layout == torch.strided}
    for name in dense.keys() & FIRSTS:
        if dense[name].requires_grad:
            yield RuntimeError, f"_step is not differentiable, but {name} requires a gradient"
    for name in dense.keys() & (
        {"kv", "z", "state_key", "state_value", "length"} if "kv" in given else {"state"}
    ):
        if dense[name].numel() > 1 and not any(dense[name].stride()):
            yield (
                ValueError,
                as_python_names_it(f"{name} is updated in place and must not overlap itself"),
            )


def of_the_additive_mask(given):
    mask = given["mask"]
    if not mask.is_floating_point():
        yield TypeError, "an additive mask must be floating"
    elif not mask.is_meta and mask.any():
        yield RuntimeError, "must hold only 0 and -inf"


def of_the_causal_mask(given):
    mask = given["mask"]
    if not mask.is_floating_point() and mask.dtype != torch.bool:
        yield TypeError, "attn_mask must be bool or floating"
    elif mask.dim() not in (2, 3) or mask.shape[-2:] != (given["queries"], given["keys"]):
        yield ValueError, "attn_mask must have shape"
    elif not mask.is_meta and mask.any():  # of one query and one key
        yield ValueError, "attn_mask must be the causal mask"


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")
