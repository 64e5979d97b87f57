"""An argument of the wrong kind gives an error of ours, in every function and layer."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from layers import LAYERS, E, each_layer, used_pool

import linattn
from linattn import models, nn

X = torch.rand(1, 1, 1, 4)  # one token of one head, in either layout
ROW, ONE, FOUR = X[0], X[0, 0, :, 0], X[0, 0, 0]
MASK = torch.zeros(1, 1, dtype=torch.bool)
INDICES = {"key_padding_mask": MASK, "cu_seqlens": torch.tensor([0, 1]), "slots": torch.tensor([0])}
INDICES["read_slots"] = INDICES["slots"]
QKV = dict.fromkeys(("query", "key", "value", "q", "k", "v", "r"), X)
KV = torch.zeros(1, 1, 4, 4)
NUMBERS = {"scale": 1.0, "eps": 0.1, "softmax_scale": 1.0}


def forms(name, library=linattn):
    names = (name, f"{name}_with_state", f"{name}_step")
    return [getattr(library, x) for x in names if hasattr(library, x)]


def named(name, state=KV, **given):
    states = dict.fromkeys(("state", "initial_state", "initial_states"), state)
    return name, forms(name, models), QKV | states | given


def functions():
    """Rows of a label, some functions, and good values for the arguments that they have."""
    linear = [*forms("linear_attention"), linattn.decode_step]
    window = [*forms("windowed_attention"), linattn.windowed_decode_step]
    state = linattn.State.zeros(1, 1, 4, 4)
    sizes = {"window": 2, "sinks": 1}
    windowed = sizes | {"state": linattn.WindowState.zeros(1, 1, 4, 4, **sizes)}
    features = linattn.feature_maps.RandomFeatures(4, 4).requires_grad_(False)
    for label, phi in {"named": "elu", "callable": torch.exp, "random": features}.items():
        given = QKV | {"feature_map": phi}
        yield label, linear, given | {"state": state, "log_decay": -ONE, "is_causal": True}
        yield label, window, given | windowed | {"linear_log_weight": 0.0}
    gates = {"beta": X[..., 0], "normalize": False, "is_causal": True}
    yield "delta", linear, QKV | gates | {"state": state._replace(z=state.z[..., :0])}
    taps = {"x": ROW, "weight": torch.ones(4, 2), "bias": FOUR, "activation": "silu"}
    yield "", forms("causal_conv1d"), taps | {"state": torch.zeros(1, 4, 1)}
    yield "", [linattn.gated_rms_norm], {"x": X, "gate": X, "weight": FOUR, "group_size": 2}
    yield named("retention", gamma=0.5)
    yield named("gla", g=-X)
    yield named("gated_delta_rule", g=-X[..., 0], beta=X[..., 0])
    yield named("kda", g=-X, beta=X[..., 0])
    gates = {"g": -X[..., 0], "dt": X[..., 0], "lam": X[..., 0]}
    yield named("mamba3", models.Mamba3State.zeros(1, 1, 4, 4), **gates)
    yield named("mlstm", models.MLSTMState.zeros(1, 1, 4, 4), i=X[..., 0], f=X[..., 0])
    yield named("rwkv6", w=-X, u=X[0, 0])
    yield named("rwkv7", w=-X, a=X, b=X)
    yield named("gated_scan", torch.zeros(1, 4), x=ROW, g=-ROW)
    yield named("rwkv4", torch.ones(1, 3, 4), k=ROW, v=ROW, w=-FOUR, u=FOUR)
    mamba = {"B": X, "C": X, "dt_limit": (0.0, 1.0)}
    yield named("ssd", x=X, z=X, dt=X[..., 0], A=-ONE, D=ONE, dt_bias=ONE, **mamba)
    scan = {"x": ROW, "z": ROW, "dt": ROW, "A": -KV[0, 0], "D": FOUR, "dt_bias": FOUR}
    yield named("selective_scan", KV[0], **scan, **mamba)
    yield "", [linattn.parity.compare], QKV | {"is_causal": True}


def methods():
    x = torch.rand(1, 1, E)
    for label, make in (LAYERS | {"conv": partial(nn.ShortConvolution, E)}).items():
        layer = make()
        calls = [layer.forward, layer.step, layer.step_, layer.init_state]
        yield label, calls, {"x": x, "state": layer.init_state(1), "n": 1}
    tokens = dict.fromkeys(("query", "key", "value"), x) | {"attn_mask": MASK}
    yield "multihead", [nn.MultiheadLinearAttention(E, 2).forward], tokens
    maps = linattn.feature_maps
    for phi in (maps.RandomFeatures(4, 4), maps.Taylor(4, 2), maps.Learned(1, 4, 4)):
        yield type(phi).__name__, [phi.forward], {"x": X}


def constructors():
    sizes = {"embed_dim": 8, "num_heads": 2, "num_kv_heads": 1, "head_dim": 4, "channels": 4}
    sizes |= {"key_dim": 4, "value_dim": 4, "batch_size": 1, "num_features": 4, "feature_dim": 2}
    sizes |= {"window": 2, "sinks": 1, "conv_size": 2, "num_key_heads": 1, "is_causal": True}
    sizes |= {"state_size": 4, "expand": 2, "num_groups": 1, "group_size": 2}
    layers = [nn.LinearAttention, nn.WindowedAttention, nn.GatedDeltaNet, nn.Mamba2]
    layers += [nn.ShortConvolution, nn.GatedRMSNorm]
    maps = linattn.feature_maps
    yield "", [*layers, maps.RandomFeatures, maps.Taylor, maps.Learned], sizes
    for state in (linattn.State, linattn.WindowState, nn.LayerState):
        yield state.__name__, [state.zeros], sizes | {"dtype": torch.float32}


def cases():
    for label, calls, given in (*functions(), *methods(), *constructors()):
        for call in calls:
            parameters = {*inspect.signature(call).parameters}
            if "serving" in parameters:
                parameters |= {"cu_seqlens", "read_slots"}
            good = {
                name: x for name, x in (INDICES | NUMBERS | given).items() if name in parameters
            }
            yield pytest.param(call, good, id=f"{call.__name__}-{label}")


def slips(good):
    """Values that a user might give in the place of this one."""
    if isinstance(good, torch.Tensor):
        return [good.tolist(), tuple(good.tolist()), good.numpy(), 0, "0", None]
    if isinstance(good, tuple) and isinstance(good[0], torch.Tensor):  # a state
        spoiled = [good._replace(**{good._fields[n]: good[n].numpy()}) for n in (0, -1)]
        return [good[0], good._asdict(), None, *spoiled]
    if isinstance(good, bool):
        return ["False", None]
    if isinstance(good, int):
        return [float(good), str(good), None, [good], -1, np.int64(good)]
    if isinstance(good, float):
        return [str(good), None, [good], np.float32(good)]
    return [1, ["elu"], None, "float32"]


def is_ours(error, name):
    """Whether the error is linattn's, and names the argument or the state that it does not fit."""
    word = "state" if "state" in name or name == "feature_map" else name
    message = str(error)
    is_named = name in message or word in message
    return (
        isinstance(error, TypeError | ValueError) and message.startswith("linattn: ") and is_named
    )


@pytest.mark.parametrize(("call", "good"), list(cases()))
@torch.no_grad()
def test_a_slip_gives_a_result_or_an_error_that_names_the_argument(call, good):
    call(**good)
    foreign = []
    for name, value in good.items():
        for slip in slips(value):
            try:
                call(**good | {name: slip})
            except Exception as error:
                if not is_ours(error, name):
                    foreign.append(f"{name}={slip!r}: {error!r}")
    assert foreign == []


@each_layer
@torch.no_grad()
def test_a_list_of_other_things_than_slots_is_refused_and_changes_nothing(name):
    layer = LAYERS[name]()
    pool = used_pool(layer, 2)
    before = pool.clone()
    with pytest.raises(TypeError, match=r"slots\[0\] must be an int, got 1\.0"):
        layer.step_(torch.rand(1, 1, E), pool, slots=[1.0])
    assert all(map(torch.equal, pool, before))
