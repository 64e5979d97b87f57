"""Store what users can store, as the installed linattn writes it, for test_stored to open.

    python tests/python/package/pin_release.py VERSION

Run it once for a release, on a build of that release. It writes stored/VERSION/:

    NAME.pickle      a layer or an accelerated model, from torch.save
    NAME.jit         TorchScript
    NAME.pt2         an exported program
    calls.pt         for each file, calls: (method, arguments, result, arguments after the call)
    interface.json   the signatures and schemas, for test_released
"""

import copy
import io
import json
import sys
import zipfile
from pathlib import Path

import torch
import transformers
from interface import describe
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import linattn
from linattn.feature_maps import Learned, RandomFeatures, Taylor
from linattn.integrations.transformers import accelerate
from linattn.nn import LinearAttention, MultiheadLinearAttention, WindowedAttention, convert

T, E = 6, 8
MODEL = {"vocab_size": 12, "hidden_size": E, "num_hidden_layers": 1, "initializer_range": 0.2}
MODELS = {
    "mamba2": MODEL | {"num_heads": 2, "head_dim": 8, "state_size": 4, "n_groups": 1},
    "qwen3_5_text": MODEL
    | {"intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1}
    | {"linear_num_value_heads": 2, "layer_types": ["linear_attention"]},
}


def layers():
    """Each layer by name, with the (method, arguments) to call it with."""
    x, heads = torch.randn(2, T, E), torch.randn(1, 2, 3, 4)
    mask = torch.arange(T) >= torch.tensor([[T], [4]])
    additive = torch.zeros(2, T).masked_fill(mask, -torch.inf)
    causal = nn.Transformer.generate_square_subsequent_mask(T)

    def with_steps(layer):
        state = layer.step(x)[1]
        calls = [("forward", (x, mask)), ("step", (x, state, mask))]
        if isinstance(layer, LinearAttention):
            calls += [("forward", (x[:1], None, torch.tensor([0, 2, T])))]
            calls += [("step_", (x[:, :1], state))]
        return layer, calls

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
        "multihead": (
            MultiheadLinearAttention(E, 2, batch_first=True, feature_map=Taylor(4, 2)),
            [("forward", (x, x, x, additive, False, causal))],
        ),
        "converted": (convert(encoder), [("forward", (x, causal, additive))]),
        "random": (RandomFeatures(4, 6), [("forward", (heads,))]),
        "taylor": (Taylor(4, 2), [("forward", (heads,))]),
        "learned": (Learned(2, 4, 6), [("forward", (heads,))]),
    }


class Decoder(nn.Module):
    """The calls that take a state, with both gates."""

    def forward(self, q, k, v, g, beta, state):
        options = {"feature_map": "l2norm", "normalize": False}
        out, new_state = linattn.linear_attention_with_state(
            q, k, v, state, log_decay=g, beta=beta, **options
        )
        q, k, v, g, beta = (x[:, :, :1] for x in (q, k, v, g, beta))
        return (
            out,
            new_state,
            linattn.decode_step(q, k, v, state, log_decay=g, beta=beta, **options),
        )


def gradients(*inputs):
    q, k, v, g = leaves = [x.detach().requires_grad_() for x in inputs]
    out = linattn.linear_attention(q, k, v, is_causal=True, log_decay=g)
    return torch.autograd.grad(out.square().sum(), leaves)


def programs(made):
    """Modules to export, with their arguments. Between them they name every operator."""
    q, k, v = (torch.randn(1, 2, T, 4) for _ in range(3))
    g, beta = -torch.rand(1, 2, T), torch.rand(1, 2, T)
    state = linattn.State(torch.randn(1, 2, 4, 4), torch.zeros(1, 2, 0))
    with torch.enable_grad():
        training_step = make_fx(gradients)(q, k, v, g)
    return {
        "multihead": (made["multihead"][0], made["multihead"][1][0][1]),
        "decoder": (Decoder(), (q, k, v, g, beta, state)),
        "gradients": (training_step, (q, k, v, g)),
    }


def record(module, calls):
    recorded = []
    for method, arguments in calls:
        after = copy.deepcopy(arguments)
        result = getattr(module, method)(*after)
        if isinstance(result, transformers.utils.ModelOutput):
            result = result.logits
        recorded.append((method, arguments, result, after))
    return recorded


def store(save, thing, path):
    """Save compressed, and without TorchScript's debug records, which hold source paths."""
    save(thing, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)


@torch.no_grad()
def main(folder):
    folder.mkdir()  # a pinned release is never rewritten
    torch.manual_seed(0)
    made, calls = layers(), {}

    def add(file, save, thing, module, module_calls):
        calls[file] = record(module, module_calls)
        store(save, thing, folder / file)

    for name, (layer, layer_calls) in made.items():
        add(f"{name}.pickle", torch.save, layer, layer, layer_calls)
        add(f"{name}.jit", torch.jit.save, torch.jit.script(layer), layer, layer_calls)
    for name, (module, arguments) in programs(made).items():
        program = torch.export.export(module, arguments)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        add(f"{name}.pt2", torch.export.save, program, module, [("forward", arguments)])
    for name, options in MODELS.items():
        config = transformers.AutoConfig.for_model(name, use_cache=False, **options)
        model = accelerate(transformers.AutoModelForCausalLM.from_config(config)).eval()
        ids = torch.randint(12, (2, T))
        add(f"accelerated_{name}.pickle", torch.save, model, model, [("forward", (ids,))])
    store(torch.save, calls, folder / "calls.pt")
    (folder / "interface.json").write_text(json.dumps(describe(), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(__file__).parents[1] / "stored" / sys.argv[1])
