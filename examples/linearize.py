"""Makes a softmax model linear, fits it on a text, and measures what that costs on unseen rows.

The rival is a plain window with sinks whose cache is as large as the hybrid's whole state.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import corpus
import torch
import transformers
from torch import Tensor

from linattn.integrations.transformers import compare, fit, linearize


@torch.no_grad()
def perplexity(model: Any, rows: Tensor) -> float:
    losses = [model(row[None], labels=row[None], use_cache=False).loss for row in rows]
    return math.exp(torch.stack(losses).mean())


@torch.no_grad()
def rival_window(hybrid: Any) -> int:
    """The narrowest plain window that, with the same sinks, holds as many numbers as the hybrid."""
    cache = hybrid(torch.tensor([[1]]), use_cache=True).cache
    state = next(layer.state for layer in cache.layers if hasattr(layer, "state"))
    per_token = state.key[:, :, 0].numel() + state.value[:, :, 0].numel()
    linear = state.kv.numel() + state.z.numel()
    return hybrid.config.linattn["window"] + math.ceil(linear / per_token)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--length", type=int, default=1024, help="of a row, in tokens")
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--sinks", type=int, default=4)
    parser.add_argument("--num-features", type=int, default=64)
    parser.add_argument("--softmax-layers", type=int, nargs="*", default=[])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--label-weight", type=float, default=0.5)
    parser.add_argument("--save", type=Path, help="a folder for the fitted model")
    arguments = parser.parse_args()
    if arguments.length < arguments.window + arguments.sinks + 2:
        parser.error("--length must exceed --window and --sinks together by at least 2")
    if arguments.num_features < 1:
        parser.error("--num-features must be positive")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    length, window = arguments.length, arguments.window

    def pretrained() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")

    text = corpus.read(arguments.text).decode(errors="replace")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < 5 * length:
        raise SystemExit(f"The text must have at least {5 * length} tokens, got {len(ids)}")
    rows = ids.unfold(0, length, length)
    is_held_out = torch.arange(len(rows)) % 5 == 4
    training, held_out = rows[~is_held_out], rows[is_held_out][:8]
    print(f"Fitting on {training.numel():,} tokens, measuring on {held_out.numel():,} others")

    model = pretrained()
    if length > getattr(model.config, "max_position_embeddings", length):
        raise SystemExit(f"--length must be at most {model.config.max_position_embeddings}")
    results = {"softmax": perplexity(model, held_out)}
    shared = {"sinks": arguments.sinks, "softmax_layers": arguments.softmax_layers}
    linearize(model, window=window, num_features=arguments.num_features, **shared)
    results[f"window of {window}, before fitting"] = perplexity(model, held_out)
    fit(model, training, steps=arguments.steps, label_weight=arguments.label_weight)
    results["fitted hybrid"] = perplexity(model, held_out)
    if arguments.save is not None:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)

    wider = rival_window(model)
    rival = linearize(pretrained(), window=wider, num_features=0, **shared)
    results[f"window of {wider}, as large a state"] = perplexity(rival, held_out)
    print(f"\n| attention | perplexity at {length:,} tokens | against softmax |\n|---|---|---|")
    for name, value in results.items():
        print(f"| {name} | {value:,.2f} | {value / results['softmax'] - 1:+.1%} |")

    within_its_window = held_out[:1, : getattr(model.config, "sliding_window", None)]
    print(f"\n{compare(model, within_its_window)}")
    prompt = held_out[:1, : length // 2]
    continued = model.generate(prompt, max_new_tokens=min(40, length // 2), do_sample=False)
    print(f"\n...{tokenizer.decode(prompt[0, -20:])} >>> ", end="")
    print(tokenizer.decode(continued[0, prompt.size(1) :]))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:  # a model that is missing, or refused
        raise SystemExit(error) from None
