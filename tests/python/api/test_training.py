"""A state in `forward`, and the gates' parameters, in one process."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from contract import script
from layers import BLOCKS, LAYERS, UNCONVOLVED, E, assert_same, each_layer, used_pool
from torch.utils.checkpoint import checkpoint

from linattn.nn import LinearAttention, ShortConvolution

GATES = (
    "A_log",
    "dt_bias",
    "D",
    "linear_log_weight",
    "B_bias",
    "C_bias",
    "mimo_x",
    "mimo_z",
    "mimo_o",
)
each_gated = pytest.mark.parametrize("name", [*BLOCKS, *UNCONVOLVED, "window"])


@each_layer
def test_forward_with_a_state_is_a_step_that_hooks_and_checkpoints_see(name):
    layer, x, seen = LAYERS[name](), torch.randn(1, 9, E), []
    state = used_pool(layer, 2)
    state.kv.requires_grad_()
    options = {"key_padding_mask": x[..., 0] > 1, "cu_seqlens": torch.tensor([0, 4, 9])}
    layer.register_forward_hook(lambda module, args, result: seen.append(result))

    def results(y, new):
        assert type(new) is type(state)
        loss = y.square().sum() + new.kv.square().sum()
        return y, *new, *torch.autograd.grad(loss, [state.kv, *layer.parameters()])

    expected = results(*layer.step(x, state, **options))
    assert_same(results(*layer(x, state=state, **options)), expected, 0)
    assert [len(result) for result in seen] == [2]
    recomputed = checkpoint(layer, x, state=state, **options, use_reentrant=False)
    assert_same(results(*recomputed), expected, 0)


def test_the_convolution_takes_a_state_in_forward():
    conv, x = ShortConvolution(E), torch.randn(2, 9, E)
    first, state = conv(x[:, :4], state=conv.init_state(2))
    assert_same([torch.cat([first, conv(x[:, 4:], state=state)[0]], 1)], [conv(x)])


def test_a_compiled_forward_carries_its_state():
    layers, x = [LAYERS[name]() for name in ("window", "mamba2")], torch.randn(2, 9, E)

    def run(x, states):
        return [layer(x, state=state) for layer, state in zip(layers, states, strict=True)]

    states = [used_pool(layer, 2) for layer in layers]
    results = torch.compile(run, fullgraph=True, backend="eager")(x, states)
    for (y, state), (wanted, wanted_state) in zip(results, run(x, states), strict=True):
        assert type(state) is type(wanted_state)
        assert_same([y, *state], [wanted, *wanted_state])


def test_a_forward_that_cannot_take_a_state_says_so():
    layer, x = LAYERS["linear"](), torch.randn(2, 9, E)
    with pytest.raises(RuntimeError, match="is_causal=True"):
        LinearAttention(E, 4, is_causal=False)(x, state=layer.init_state(2))
    with pytest.raises(Exception, match="a scripted layer takes a state in step"):
        script(layer)(x, state=layer.init_state(2))


def assert_flagged(layer):
    flags = {key: getattr(x, "_no_weight_decay", False) for key, x in layer.named_parameters()}
    assert flags == {key: key in GATES for key in flags}
    assert any(flags.values())


@each_gated
@pytest.mark.parametrize("swaps", [False, True])
def test_the_gates_keep_their_flag(name, swaps, request):
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    layer = LAYERS[name]()
    assert_flagged(layer)
    assert_flagged(copy.deepcopy(layer))
    assert_flagged(pickle.loads(pickle.dumps(layer)))
    assert_flagged(layer.bfloat16())
    assert_flagged(layer.to("meta").to_empty(device="cpu"))
    for assign in (False, True):
        layer.load_state_dict(LAYERS[name]().state_dict(), assign=assign)
        assert_flagged(layer)


@pytest.mark.parametrize("name", ["gated_delta_net", "kda", "mamba2", "windowed"])
def test_the_gates_of_an_old_pickle_get_the_flag(name):
    file = Path(__file__).parents[1] / "stored" / "0.2.0" / f"{name}.pickle"
    assert_flagged(torch.load(file, weights_only=False))


@each_gated
def test_reset_gates_leaves_all_else_alone(name):
    layer = LAYERS[name]()
    for x in layer.state_dict().values():
        x.fill_(torch.nan)
    layer.reset_gates()
    for key, x in layer.named_parameters():
        assert (x.isfinite() if key in GATES else x.isnan()).all(), key
