"""Replaces GPT-2's softmax attention with windowed attention, and measures what that costs.

The model's own weights never change. Only each layer's feature map and linear weight are fitted:
first to reproduce that layer's softmax output, and then all together the model's predictions.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import corpus
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, scaled_dot_product_attention

import linattn

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # of the layer's index, q, k and v
Tokens = tuple[Tensor, Tensor, Tensor]


def softmax(_layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return scaled_dot_product_attention(query, key, value, is_causal=True)


class Hybrid(nn.Module):
    """One layer's windowed attention, with the parameters to fit."""

    def __init__(self, heads: int, head_dim: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.feature_map = linattn.feature_maps.Learned(heads, head_dim, 2 * head_dim)
        self.log_weight = nn.Parameter(torch.zeros(heads))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Softmax does not change when all keys shift alike. GPT-2 parks much of its weight on the
        # first token, and this gives that token the same weight, 1, under every query.
        key = key - key[:, :, :1]
        return linattn.windowed_attention(
            query, key, value, window=self.window, feature_map=self.feature_map,
            linear_log_weight=self.log_weight,
        )  # fmt: skip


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
def activations(model: Any, rows: Tensor) -> tuple[list[list[Tokens]], list[Tensor]]:
    """Under softmax attention: each layer's q, k and v for each row, and each row's last states."""
    layers: list[list[Tokens]] = [[] for _ in range(model.config.n_layer)]

    def record(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layers[layer].append((query, key.contiguous(), value.contiguous()))
        return softmax(layer, query, key, value)

    use(model, record)
    return layers, [last_states(model, row) for row in rows]


def last_states(model: Any, row: Tensor) -> Tensor:
    return model.transformer(row[None], use_cache=False).last_hidden_state[0]


def minimise(
    name: str, loss_at: Callable[[int], Tensor], hybrids: list[Hybrid], steps: int, rate: float
) -> None:
    groups = [
        {"params": [hybrid.get_parameter(name) for hybrid in hybrids], "lr": rate * factor}
        for name, factor in (
            ("feature_map.weight", 1),
            ("feature_map.bias", 10),
            ("log_weight", 15),
        )
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 32 == 0 or step == steps:
            recent, seconds = statistics.mean(losses[-32:]), time.perf_counter() - start
            print(f"{name}, step {step}/{steps}: loss {recent:.4f}, {seconds:.0f} s", flush=True)


def fit_layer(layer: int, samples: list[Tokens], window: int, steps: int) -> Hybrid:
    _, heads, _, head_dim = samples[0][0].shape
    hybrid = Hybrid(heads, head_dim, window)
    targets = [softmax(layer, *sample) for sample in samples]

    def error(step: int) -> Tensor:
        index = step % len(samples)
        return (hybrid(*samples[index]) - targets[index]).square().mean()

    minimise(f"layer {layer}", error, [hybrid], steps, 0.02)
    return hybrid


def fit_together(
    model: Any, hybrids: list[Hybrid], rows: Tensor, targets: list[Tensor], steps: int
) -> None:
    def divergence(step: int) -> Tensor:
        index = step % len(rows)
        some = torch.randperm(rows.size(1))[:256]  # the output layer is half of the model
        ours, theirs = (
            model.lm_head(x[some]).log_softmax(1)
            for x in (last_states(model, rows[index]), targets[index])
        )
        return kl_div(ours, theirs, reduction="batchmean", log_target=True)

    minimise("all layers", divergence, hybrids, steps, 0.004)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=192, help="for each layer, and for all")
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

    layers, targets = activations(model.requires_grad_(False), training)
    for layer, samples in enumerate(layers):
        report = linattn.parity.compare(*samples[0], is_causal=True)
        print(f"\nLayer {layer}, plain elu against softmax\n{report}", flush=True)
        if layer == len(layers) // 2:
            arguments.plot.parent.mkdir(parents=True, exist_ok=True)
            report.plot().savefig(arguments.plot, dpi=90)
    print(f"\nDrew {arguments.plot}\n")

    hybrids = [fit_layer(n, samples, window, arguments.steps) for n, samples in enumerate(layers)]
    variants: dict[str, Attention] = {
        "plain elu": lambda _, q, k, v: linattn.linear_attention(q, k, v, is_causal=True),
        f"window of {window} alone": lambda _, q, k, v: linattn.windowed_attention(
            q, k, v, window=window, linear_log_weight=-math.inf
        ),
        "fitted hybrid": lambda layer, q, k, v: hybrids[layer](q, k, v),
    }
    use(model, variants["fitted hybrid"])
    fit_together(model, hybrids, training, targets, arguments.steps)
    for name, attention in variants.items():
        use(model, attention)
        results[name] = perplexity(model, held_out)
    print(f"\n| attention | perplexity at {length:,} tokens | against softmax |\n|---|---|---|")
    for name, value in results.items():
        print(f"| {name} | {value:,.1f} | {value / results['softmax']:.2f}x |")


if __name__ == "__main__":
    main()
