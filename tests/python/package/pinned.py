"""The layers, programs and models that pin_release.py stores, and the calls that it records."""

import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import linattn
from linattn import models
from linattn.feature_maps import Learned, RandomFeatures, Taylor
from linattn.integrations.transformers import accelerate, fit, linearize
from linattn.nn import (
    GatedDeltaNet,
    LinearAttention,
    Mamba2,
    MultiheadLinearAttention,
    WindowedAttention,
    convert,
)

T, E, VOCABULARY = 6, 8, 12
BLOCKS = ("gated_delta_net", "kda", "mamba2")  # which TorchScript does not compile

MODEL = {"vocab_size": VOCABULARY, "hidden_size": E, "num_hidden_layers": 2}
MODEL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
ATTENTION = MODEL | {"intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = ATTENTION | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
MAMBA = ATTENTION | {"mamba_d_state": 4, "mamba_dt_rank": 2}
# Between them, these have each function, forward and hook that accelerate installs.
FAMILIES = {
    "mamba2": MODEL | {"num_heads": 2, "head_dim": 8, "state_size": 4, "n_groups": 1},
    "qwen3_5_text": HYBRID
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "mamba": MODEL | {"state_size": 4},
    "jamba": MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "zamba": MAMBA | {"layers_block_type": ["mamba", "hybrid"], "tie_word_embeddings": False},
    "rwkv": MODEL,
    "recurrent_gemma": ATTENTION | {"block_types": ["recurrent", "attention"]},
    "minimax": HYBRID | {"num_local_experts": 2},
    "xlstm": MODEL | {"num_heads": 2, "ffn_round_up_to_multiple_of": 8},
}


def jittered(module):
    """With no constant parameter, so that losing a norm's weight or a bias would show."""
    for x in module.parameters():
        x.data += 0.1 * torch.randn_like(x)
    return module


def layers():
    """Each layer by name, with the (method, arguments) to call it with."""
    x, heads = torch.randn(2, T, E), torch.randn(1, 2, 3, 4)
    mask = torch.arange(T) >= torch.tensor([[T], [4]])
    additive = torch.zeros(2, T).masked_fill(mask, -torch.inf)
    causal = nn.Transformer.generate_square_subsequent_mask(T)

    def with_steps(layer):
        state = layer.step(x)[1]
        return layer, [
            ("forward", (x, mask)),
            ("step", (x, state, mask)),
            ("forward", (x[:1], None, torch.tensor([0, 2, T]))),
            ("step_", (x[:, :1], state)),
            ("step_", (x[:, :1], state, None, torch.tensor([1, -1]))),
        ]

    bare = {"feature_map": "l2norm", "normalize": False, "scale": 2.0, "bias": False}
    encoder = nn.TransformerEncoderLayer(E, 2, 8, 0.0, batch_first=True)
    return {
        "linear": with_steps(LinearAttention(E, 2, is_causal=True, num_kv_heads=1)),
        "linear_random": with_steps(
            LinearAttention(E, 2, is_causal=True, feature_map=RandomFeatures(4, 6))
        ),
        "linear_bare": (LinearAttention(E, 2, is_causal=False, **bare), [("forward", (x, mask))]),
        "windowed": with_steps(WindowedAttention(E, 2, window=3)),
        "windowed_learned": with_steps(
            WindowedAttention(E, 2, window=3, feature_map=Learned(2, 4, 6), linear_log_weight=0.0)
        ),
        "windowed_sinks": with_steps(WindowedAttention(E, 2, window=2, sinks=2, num_kv_heads=1)),
        "gated_delta_net": with_steps(jittered(GatedDeltaNet(E, 1, num_value_heads=2, head_dim=4))),
        "kda": with_steps(jittered(GatedDeltaNet(E, 2, decay="channel", conv_size=3))),
        "mamba2": with_steps(jittered(Mamba2(E, head_dim=4, state_size=3, num_groups=2))),
        "multihead": (
            MultiheadLinearAttention(E, 2, batch_first=True, feature_map=Taylor(4, 2)),
            [("forward", (x, x, x, additive, False, causal))],
        ),
        "converted": (convert(encoder), [("forward", (x, causal, additive))]),
        "random": (RandomFeatures(4, 6), [("forward", (heads,))]),
        "taylor": (Taylor(4, 2), [("forward", (heads,))]),
        "learned": (Learned(2, 4, 6), [("forward", (heads,))]),
    }


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def operators():
    """For each operator: its plain call, its call with a state, its step, and their tensors."""
    heads_first, tokens_first, flat = (1, 2, T, 4), (1, T, 2, 4), (1, T, 4)
    unit = {"feature_map": "l2norm", "normalize": False}
    window = {"window": 2, "sinks": 1}

    def drawn(count, shape):
        return [torch.randn(shape) for _ in range(count)]

    def delta_rule(call, **options):
        return lambda q, k, v, g, beta, *state: call(
            q, k, v, *state, log_decay=g, beta=beta, **unit, **options
        )

    def with_options(call, **options):
        return lambda *tensors: call(*tensors, **options)

    def model(name):
        call = getattr(models, name)
        with_state = with_options(call, output_final_state=True)
        return lambda *tensors: call(*tensors)[0], with_state, getattr(models, f"{name}_step")

    return {
        "attention": (
            delta_rule(linattn.linear_attention, is_causal=True),
            delta_rule(linattn.linear_attention_with_state),
            delta_rule(linattn.decode_step),
            [*drawn(3, heads_first), -torch.rand(1, 2, T), torch.rand(1, 2, T)],
        ),
        "window": (
            with_options(linattn.windowed_attention, **window),
            with_options(linattn.windowed_attention_with_state, **window),
            with_options(linattn.windowed_decode_step, **window),
            drawn(3, heads_first),
        ),
        "convolution": (
            linattn.causal_conv1d,
            linattn.causal_conv1d_with_state,
            linattn.causal_conv1d_step,
            [torch.randn(flat), torch.randn(4, 3), torch.randn(4)],
        ),
        "rwkv7": (
            *model("rwkv7"),
            [*drawn(3, tokens_first), -torch.rand(tokens_first)]
            + [0.3 * x for x in drawn(2, tokens_first)],
        ),
        "gated_scan": (*model("gated_scan"), [torch.randn(flat), -torch.rand(flat)]),
        "rwkv4": (*model("rwkv4"), [*drawn(2, flat), -torch.rand(4), torch.randn(4)]),
        "selective_scan": (
            models.selective_scan,
            with_options(models.selective_scan, return_final_states=True),
            models.selective_scan_step,
            [torch.randn(flat), torch.rand(flat), -torch.rand(4, 3), *drawn(2, (1, T, 1, 3))],
        ),
    }


def operator_programs(plain, with_state, step, tensors):
    """A program of an operator's three calls, and one of its gradients, with their arguments."""

    def three_calls(tensors, state):
        token = [x.narrow(x.shape.index(T), 0, 1) if T in x.shape else x for x in tensors]
        return plain(*tensors), with_state(*tensors), step(*token, state)

    def gradients(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(plain(*leaves).square().sum(), leaves)

    with torch.enable_grad():
        training_step = make_fx(gradients)(*tensors)
    return (Call(three_calls), (tensors, with_state(*tensors)[1])), (training_step, tuple(tensors))


class Steps(nn.Module):
    """A layer's calls that take a state."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, state):
        return self.layer.step(x, state), self.layer.step_(x[:, :1], state)


class UnderAutocast(nn.Module):
    """Its program names the operator that casts. In float64 that rounds nothing."""

    def __init__(self):
        super().__init__()
        self.layer = LinearAttention(E, 2, is_causal=True, feature_map=RandomFeatures(4, 6))

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layer(x)


def programs(layers):
    """Modules to export, with their arguments. Between them they name every operator."""
    x = torch.randn(2, T, E)
    made = {"multihead": (layers["multihead"][0], layers["multihead"][1][0][1])}
    made["autocast"] = UnderAutocast().double(), (x.double(),)
    for name in BLOCKS:
        layer = layers[name][0]
        made[name] = Steps(layer), (x, layer.step(x)[1])
    for name, description in operators().items():
        made[name], made[f"{name}_gradients"] = operator_programs(*description)
    return made


def token_ids():
    return torch.randint(2, VOCABULARY, (2, 2 * T))


def model_calls():
    """A padded batch, a packed one, and generation."""
    ids, positions = token_ids(), torch.arange(2 * T)
    mask = (positions >= torch.tensor([[0], [3]])).long()
    greedy = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    return [
        ("__call__", {"input_ids": ids, "attention_mask": mask}),
        ("__call__", {"input_ids": ids, "position_ids": (positions % 7)[None]}),
        ("generate", {"input_ids": ids, "attention_mask": mask} | greedy),
    ]


def random_model(family, options):
    config = transformers.AutoConfig.for_model(family, **options)
    return jittered(transformers.AutoModelForCausalLM.from_config(config)).eval()


def accelerated(family):
    return accelerate(random_model(family, FAMILIES[family]))


def linearized():
    """Fitted, and with one layer that keeps its softmax."""
    model = random_model("llama", ATTENTION)
    linearize(model, window=3, sinks=1, num_features=4, softmax_layers=[1])
    return fit(model, token_ids(), steps=3, progress=False)
