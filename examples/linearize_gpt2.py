"""Replaces GPT-2's softmax attention with windowed attention, and measures what that costs.

The model's own weights never change. Only each layer's feature map and linear weight are fitted, to
reproduce that layer's softmax output.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import corpus
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention

import linattn

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # of the layer's index, q, k and v
Tokens = tuple[Tensor, Tensor, Tensor]


def softmax(_layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return scaled_dot_product_attention(query, key, value, is_causal=True)


class Hybrid(nn.Module):
    """One layer's windowed attention, with the parameters to fit.

    GPT-2 parks much of its weight on the first token, so one feature is kept for that token alone.
    Softmax does not change when all keys shift alike. With the first key shifted to zero, its weight
    is 1 under every query, which that feature gives exactly.
    """

    def __init__(self, heads: int, head_dim: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.learned = linattn.feature_maps.Learned(heads, head_dim, 2 * head_dim)
        self.log_weight = nn.Parameter(torch.full((heads, 1, 1), -2.0))

    def features(self, x: Tensor) -> Tensor:
        learned = self.learned(x[..., :-2]) * (self.log_weight / 2).exp()
        return torch.cat([learned, x[..., -2:].sum(3, keepdim=True)], 3)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Two more channels, whose products are 0, mark every query and the first key.
        scale = query.size(3) ** -0.5
        query = pad(pad(query, (0, 1), value=1), (0, 1))
        key = pad(key - key[:, :, :1], (0, 2))
        key[:, :, 0, -1] = 1
        return linattn.windowed_attention(
            query, key, value, window=self.window, feature_map=self.features, softmax_scale=scale
        )


def use(model: Any, attention: Attention) -> None:
    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
    ) -> tuple[Tensor, None]:
        query = query * (scaling * query.size(3) ** 0.5)  # 1, unless the model scales otherwise
        return attention(module.layer_idx, query, key, value).transpose(1, 2), None

    transformers.AttentionInterface.register("linattn_example", attend)
    model.set_attn_implementation("linattn_example")


@torch.no_grad()
def perplexity(model: Any, rows: Tensor) -> float:
    losses = [
        cross_entropy(model(row[None], use_cache=False).logits[0, :-1], row[1:]) for row in rows
    ]
    return math.exp(torch.stack(losses).mean())


@torch.no_grad()
def activations(model: Any, rows: Tensor) -> list[list[Tokens]]:
    """Each layer's query, key and value for each row, under softmax attention."""
    layers: list[list[Tokens]] = [[] for _ in range(model.config.n_layer)]

    def record(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layers[layer].append((query, key.contiguous(), value.contiguous()))
        return softmax(layer, query, key, value)

    use(model, record)
    for row in rows:
        model.transformer(row[None], use_cache=False)
    return layers


def fit(layer: int, samples: list[Tokens], window: int, steps: int) -> Hybrid:
    _, heads, _, head_dim = samples[0][0].shape
    hybrid = Hybrid(heads, head_dim, window)
    targets = [softmax(layer, *sample) for sample in samples]
    sizes = torch.stack([x.square().mean((0, 2, 3)) for x in targets]).mean(0)
    rates = [
        (hybrid.learned.weight, 0.02),
        (hybrid.learned.bias, 0.2),
        (hybrid.log_weight, 0.3),
    ]
    optimizer = torch.optim.Adam(
        [{"params": [p], "lr": rate} for p, rate in rates], betas=(0.9, 0.95)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    start = time.perf_counter()
    for step in range(steps):
        index = step % len(samples)
        errors = (hybrid(*samples[index]) - targets[index]).square().mean((0, 2, 3))
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps - 1:
            error, seconds = (errors.sum() / sizes.sum()).sqrt(), time.perf_counter() - start
            where = f"layer {layer}, step {step + 1:3}/{steps}"
            print(f"{where}: output error {error:.3f}, {seconds:.0f} s", flush=True)
    return hybrid


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=300, help="per layer")
    parser.add_argument("--plot", type=Path, default=Path("build/gpt2_attention.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1 or not 0 < arguments.window < arguments.length:
        parser.error("--steps must be positive, and --window between 0 and --length")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    window, length = arguments.window, arguments.length
    torch.manual_seed(0)
    text = corpus.read(arguments.text).decode()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    if model.config.model_type != "gpt2" or model.config.n_positions < length:
        raise SystemExit(f"{arguments.model} is not a GPT-2 model that takes {length} tokens")
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    if len(ids) < 5 * length:
        raise SystemExit(f"The text must have at least {5 * length} tokens, got {len(ids)}")
    rows = torch.tensor(ids).unfold(0, length, length)
    is_held_out = torch.arange(len(rows)) % 5 == 4
    training, held_out = rows[~is_held_out][:32], rows[is_held_out][:8]
    print(f"Fitting on {training.numel():,} tokens, measuring on {held_out.numel():,} others")
    results = {"softmax": perplexity(model, held_out)}  # as the model came

    layers = activations(model, training)
    for layer, samples in enumerate(layers):
        report = linattn.parity.compare(*samples[0], is_causal=True)
        print(f"\nLayer {layer}, plain elu against softmax\n{report}", flush=True)
        if layer == len(layers) // 2:
            arguments.plot.parent.mkdir(parents=True, exist_ok=True)
            report.plot().savefig(arguments.plot, dpi=90)
    print(f"\nDrew {arguments.plot}\n")

    hybrids = [fit(layer, samples, window, arguments.steps) for layer, samples in enumerate(layers)]
    unfitted = copy.deepcopy(hybrids[0]).requires_grad_(False)
    unfitted.log_weight.fill_(-math.inf)
    variants: dict[str, Attention] = {
        "plain elu": lambda _, q, k, v: linattn.linear_attention(q, k, v, is_causal=True),
        f"window of {window} alone": lambda _, q, k, v: linattn.windowed_attention(
            q, k, v, window=window, linear_log_weight=-math.inf
        ),
        "window and first token": lambda _, q, k, v: unfitted(q, k, v),
        "fitted hybrid": lambda layer, q, k, v: hybrids[layer](q, k, v),
    }
    for name, attention in variants.items():
        use(model, attention)
        results[name] = perplexity(model, held_out)
    print(f"\n| attention | perplexity at {length:,} tokens | against softmax |\n|---|---|---|")
    for name, value in results.items():
        print(f"| {name} | {value:,.1f} | {value / results['softmax']:.2f}x |")


if __name__ == "__main__":
    main()
