"""Associative recall: read n key-value pairs, then give the value of each key, in a new order."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention

import linattn
from harness.tables import print_table
from linattn.feature_maps import Taylor
from linattn.nn import LinearAttention, WindowedAttention

SYMBOLS = 256  # keys, and as many values
PAIRS = [4, 8, 16, 32, 64, 128]
WIDTH, HEADS, WINDOW = 64, 4, 32
QUERIES_PER_STEP = 1024


class SoftmaxAttention(LinearAttention):
    """The same projections around softmax."""

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.out_proj(
            scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


VARIANTS: dict[str, Callable[[], nn.Module]] = {
    "softmax": lambda: SoftmaxAttention(WIDTH, HEADS, is_causal=True),
    "elu": lambda: LinearAttention(WIDTH, HEADS, is_causal=True),
    "Taylor": lambda: LinearAttention(
        WIDTH, HEADS, is_causal=True, feature_map=Taylor(WIDTH // HEADS, None)
    ),
    f"window of {WINDOW}, elu": lambda: WindowedAttention(WIDTH, HEADS, window=WINDOW),
}


class Model(nn.Module):
    """One attention layer. A position also embeds the token before, so a value knows its key."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.current = nn.Embedding(2 * SYMBOLS, WIDTH)
        self.previous = nn.Embedding(2 * SYMBOLS, WIDTH)
        for table in (self.current, self.previous):
            nn.init.normal_(table.weight, std=0.1)
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), attention)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits at the queries, which are the last third."""
        x = self.current(tokens) + pad(self.previous(tokens[:, :-1]), (0, 0, 1, 0))
        return self.head(self.attention(x)[:, -tokens.size(1) // 3 :]).flatten(0, 1)


def draw(pairs: int) -> tuple[Tensor, Tensor]:
    """Fresh sequences, and the right answers."""
    batch = QUERIES_PER_STEP // pairs
    keys = torch.rand(batch, SYMBOLS).argsort(1)[:, :pairs]
    values = torch.randint(SYMBOLS, (batch, pairs))
    order = torch.rand(batch, pairs).argsort(1)
    listing = torch.stack([keys, values + SYMBOLS], 2).flatten(1)
    return torch.cat([listing, keys.gather(1, order)], 1), values.gather(1, order).flatten()


def train(name: str, steps: int, rate: float) -> Model:
    torch.manual_seed(0)
    model = Model(VARIANTS[name]())
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.11)
    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        tokens, answers = draw(PAIRS[step % len(PAIRS)])
        loss = cross_entropy(model(tokens), answers)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 300 == 0 or step == steps:
            recent, seconds = torch.tensor(losses[-60:]).mean(), time.perf_counter() - start
            print(f"{name}: step {step}/{steps}, loss {recent:.3f}, {seconds:.0f} s", flush=True)
    return model


@torch.no_grad()
def accuracy(model: Model, pairs: int) -> float:
    torch.manual_seed(pairs)
    right = [model(tokens).argmax(1) == answers for tokens, answers in map(draw, [pairs] * 8)]
    return 100 * float(torch.cat(right).float().mean())


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("run.py recall", description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rate", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--plot", type=Path, default=Path("build/recall.png"))
    arguments = parser.parse_args(argv)
    print(f"{linattn.build_info()['cpu_isa']}, torch {torch.__version__}")
    models = {name: train(name, arguments.steps, arguments.rate) for name in VARIANTS}
    curves = {name: [accuracy(model, pairs) for pairs in PAIRS] for name, model in models.items()}
    rows = (
        {"attention": name, "parameters": f"{sum(p.numel() for p in models[name].parameters()):,}"}
        | {f"{pairs} pairs": f"{x:.1f}" for pairs, x in zip(PAIRS, curve, strict=True)}
        for name, curve in curves.items()
    )
    print_table("Accuracy, %", rows)

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(list(map(str, PAIRS)), curve, "o-", label=name)
    axes.set(
        xlabel="key-value pairs", ylabel="accuracy, %", title="Associative recall", ylim=(0, 103)
    )
    axes.legend()
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=100)
    print(f"\nDrew {arguments.plot}")
    if min(curves["softmax"]) < 99:
        raise SystemExit("Softmax did not solve the task, so the comparison says nothing")
