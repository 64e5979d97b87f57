"""Trains a small byte-level language model made of one of linattn's layers, and samples it.

With --save it also compiles the model for examples/libtorch/generate.cpp, which needs no Python.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import corpus
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

import linattn

BYTES = 256
WIDTH, HEADS, LAYERS = 128, 4, 2
RECENT = 4  # bytes that the embedding of a position covers
BATCH, LENGTH = 8, 256
SAMPLED = 400  # bytes

State = linattn.State | linattn.WindowState | linattn.nn.LayerState | linattn.nn.Mamba3LayerState
MIXERS: dict[str, Callable[[], Any]] = {
    "linear": lambda: linattn.nn.LinearAttention(WIDTH, HEADS, is_causal=True),
    "windowed": lambda: linattn.nn.WindowedAttention(WIDTH, HEADS, window=16),
    "gated_deltanet": lambda: linattn.nn.GatedDeltaNet(WIDTH, HEADS),
    "kda": lambda: linattn.nn.GatedDeltaNet(WIDTH, HEADS, decay="channel"),
    "mamba2": lambda: linattn.nn.Mamba2(WIDTH, head_dim=32, state_size=32),
    "mamba3": lambda: linattn.nn.Mamba3(WIDTH, head_dim=32, state_size=32),
    "mamba3_mimo": lambda: linattn.nn.Mamba3(WIDTH, head_dim=32, state_size=32, mimo_rank=2),
}


class Block(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = MIXERS[layer]()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.ReLU(), nn.Linear(3 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, state: State | None = None) -> Tensor:
        """A whole sequence, or one token that goes into ``state``."""
        normed = self.norm(x)
        x = x + (self.attention(normed) if state is None else self.attention.step_(normed, state))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """Plain linear attention's state is a sum, so it has no sense of order. Each position therefore
    embeds the last few bytes, and the layers supply all that came before them."""

    def __init__(self, layer: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(RECENT * BYTES, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(layer) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def embed(self, text: Tensor) -> Tensor:
        recent = pad(text, (RECENT - 1, 0)).unfold(1, RECENT, 1)
        return self.embedding(recent + BYTES * torch.arange(RECENT, device=text.device)).sum(2)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embed(text)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def init_states(self, n: int) -> list[State]:
        return [x.attention.init_state(n) for x in self.blocks if isinstance(x, Block)]

    def step(self, text: Tensor, states: list[State]) -> Tensor:
        """The logits after the last byte of ``text``, at a cost that does not grow with it."""
        x = self.embed(text[:, -RECENT:])[:, -1:]
        for block, state in zip(self.blocks, states, strict=True):
            x = block(x, state)
        return self.head(x)


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """Rows of LENGTH + 1 bytes. Every tenth is held out."""
    if len(text) < 10 * (LENGTH + 1):
        raise SystemExit(f"The text must have at least {10 * (LENGTH + 1)} bytes, got {len(text)}")
    rows = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH + 1)
    held_out = torch.arange(len(rows)) % 10 == 9
    return rows[~held_out], rows[held_out][:256]


def bits_per_byte(logits: Tensor, rows: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()) / math.log(2)


def bigram_bits(training: Tensor, held_out: Tensor) -> float:
    """The baseline, with the smoothing that suits the held-out text best."""
    pairs = (training[:, :-1] * BYTES + training[:, 1:]).flatten()
    counts = pairs.bincount(minlength=BYTES**2).view(BYTES, BYTES)[held_out[:, :-1]]
    return min(float(bits_per_byte((counts + a).log(), held_out)) for a in (0.003, 0.01, 0.03, 0.1))


def train(model: LanguageModel, training: Tensor, steps: int) -> None:
    # Weight decay would pull the gates from the spread of time scales that they start with.
    kept = {x for x in model.parameters() if getattr(x, "_no_weight_decay", False)}
    groups: list[dict[str, Any]] = [
        {"params": [x for x in model.parameters() if x not in kept], "weight_decay": 0.1},
        {"params": [x for x in model.parameters() if x in kept], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, pct_start=0.11)
    windows = training.flatten().unfold(0, LENGTH + 1, 1)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        rows = windows[torch.randint(len(windows), (BATCH,))]
        loss = bits_per_byte(model(rows[:, :-1]), rows)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps:
            seconds = time.perf_counter() - start
            print(f"step {step:4}/{steps}  {loss:.3f} bits/byte  {seconds:3.0f} s", flush=True)


def probabilities(logits: Tensor) -> Tensor:
    """Of the next byte, at a temperature of 0.6."""
    return (logits[0] / 0.6).softmax(-1)


def generate(model: LanguageModel, prompt: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Continue ``prompt`` through the recurrent state; return the text and every step's logits."""
    states, generator = model.init_states(1), torch.Generator().manual_seed(0)
    text, logits = prompt, []
    for length in range(1, prompt.size(1) + count):
        logits.append(model.step(text[:, :length], states))
        if length == text.size(1):
            byte = probabilities(logits[-1]).cpu().multinomial(1, generator=generator)
            text = torch.cat([text, byte.to(text.device)], 1)
    return text, torch.cat(logits, 1)


class Decoder(nn.Module):
    """From the last RECENT bytes to the next one's probabilities. It updates the states."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, recent: Tensor, states: list[State]) -> Tensor:
        return probabilities(self.model.step(recent, states))


def save(model: LanguageModel, path: Path) -> None:
    """Compile one step for the CPU, as an AOTInductor package.

    All its inputs start as zeros. Its metadata has a line for each, with the dtype and the shape.
    """
    recent, states = torch.zeros(1, RECENT, dtype=torch.int64), model.cpu().init_states(1)
    inputs = [recent, *(x for state in states for x in state)]
    lines = [" ".join(map(str, (x.dtype, *x.shape))) for x in inputs]
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            torch.export.export(Decoder(model), (recent, states)),
            package_path=str(path),
            inductor_configs={"aot_inductor.metadata": {"inputs": "\n".join(lines)}},
        )


def can_use_gpu() -> bool:
    built = linattn.build_info()["cuda"] and torch.cuda.is_available()
    return built and torch.cuda.get_device_capability() >= (8, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--layer", choices=MIXERS, default="linear")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--prompt", default="A function ")
    parser.add_argument("--device", default="cuda" if can_use_gpu() else "cpu")
    parser.add_argument("--save", type=Path, metavar="MODEL.pt2", help="an AOTInductor package")
    arguments = parser.parse_args()
    if arguments.steps < 1 or not arguments.prompt:
        parser.error("--steps must be positive, and --prompt not empty")
    if arguments.save and not (arguments.save.suffix == ".pt2" and arguments.save.parent.is_dir()):
        parser.error("--save must name a .pt2 file in a folder that exists")
    source = corpus.read(arguments.text)
    torch.manual_seed(0)
    device = torch.device(arguments.device)
    training, held_out = (rows.to(device) for rows in split(source))
    kernels = linattn.build_info()["cpu_isa"] if device.type == "cpu" else device.type
    print(f"Training on {training.numel():,} bytes with the {kernels} kernels")
    model = LanguageModel(arguments.layer).to(device)
    train(model, training, arguments.steps)

    with torch.no_grad():
        bits = float(bits_per_byte(model(held_out[:, :-1]), held_out))
        prompt = torch.tensor([list(arguments.prompt.encode())], device=device)
        text, stepwise = generate(model, prompt, SAMPLED)
        gap = float((stepwise - model(text[:, :-1])).abs().max())
    baseline = bigram_bits(training, held_out)
    print(f"\n{bytes(text[0].tolist()).decode(errors='replace')}\n")
    print(f"Held-out loss: {bits:.3f} bits/byte; bigram baseline: {baseline:.3f}")
    print(f"Stepwise and parallel logits differ by at most {gap:.1e}")
    if not bits < baseline:
        raise SystemExit("The model did not beat the baseline")
    if not gap < 1e-3:
        raise SystemExit("Stepwise and parallel logits disagree")
    if arguments.save:
        save(model, arguments.save)
        print(f"Saved {arguments.save}")


if __name__ == "__main__":
    main()
