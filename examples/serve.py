"""A small server loop on a pool of states, and its speed with and without each of its techniques.

It first trains a byte-level model on lines of JSON for a few seconds. Their keys repeat and their
values do not, so drafts that are looked up in a request's own text are often right, but not always.
"""

import argparse
import gc
import itertools
import json
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import linattn
from linattn.nn import GatedDeltaNet, Mamba2, Pending

BYTES, WIDTH = 256, 64
BLOCK = 64  # batch_invariant keeps a prompt's bits if it is cut only at multiples of this
PIECE = 2 * BLOCK  # the most of one prompt that a round reads
DRAFT, NGRAM = 5, 3  # a draft's tokens, and the last tokens that are looked up to find it


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.mamba = Mamba2(WIDTH, head_dim=16, state_size=16)
        self.delta = GatedDeltaNet(WIDTH, 4)
        self.layers: list[Mamba2 | GatedDeltaNet] = [self.mamba, self.delta]
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in self.layers)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor, calls: Iterable[Callable[[Tensor], Tensor]]) -> Tensor:
        """The input of ``head``. ``calls`` has one call of each layer."""
        x = self.embedding(tokens)
        for norm, call in zip(self.norms, calls, strict=True):
            x = x + call(norm(x))
        return x


@dataclass(eq=False)
class Request:
    arrival: int  # the round in which it comes
    prompt: bytes  # at least one token
    noise: Tensor  # [tokens to generate, BYTES]; Gumbel noise, which makes argmax draw a sample
    reply: bytearray = field(default_factory=bytearray)
    logits: list[Tensor] = field(default_factory=list)  # those of each token of the reply

    def emit(self, logits: Tensor) -> int:
        self.logits.append(logits)
        self.reply.append(int((logits + self.noise[len(self.reply)]).argmax()))
        return self.reply[-1]

    def draft(self) -> bytes:
        """Prompt lookup: what followed the last few tokens when they last occurred."""
        text = self.prompt + self.reply
        found = text.rfind(text[-NGRAM:], 0, -1)
        room = min(DRAFT, len(self.noise) - len(self.reply) - 1)
        return text[found + NGRAM :][:room] if self.reply and found >= 0 else b""


@dataclass(frozen=True)
class Options:
    slots: int = 8  # how many requests run at once
    pieces: bool = True  # read long prompts a piece a round, so that decoding goes on
    prefix: bytes = b""  # read once for all the prompts that start with it
    drafts: bool = True


@dataclass(eq=False)
class Running:
    request: Request
    slot: int  # its row of every layer's pool
    source: int  # the row that holds its state now: its slot, the prefix's row, or -1 for none
    read: int  # how many tokens that state has seen

    def unread(self) -> bytes:
        """The rest of the prompt, and after that the reply's last token."""
        return (self.request.prompt + self.request.reply)[self.read :]


class Server:
    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options = model, options
        # One row for each slot, and a last one for the prefix.
        self.pools = [(layer, layer.init_state(options.slots + 1)) for layer in model.layers]
        self.prefix = options.prefix[: len(options.prefix) // BLOCK * BLOCK]
        self.prefix_row, self.has_prefix = options.slots, False
        self.free = list(range(options.slots))
        self.running: list[Running] = []
        self.prompt_tokens = self.drafted = self.accepted = 0
        self.longest_round = 0.0

    @torch.no_grad()
    def serve(self, requests: list[Request]) -> Iterator[Request]:
        """Yield each request when it is finished."""
        waiting = deque(sorted(requests, key=lambda x: x.arrival))
        for now in itertools.count():
            while waiting and waiting[0].arrival <= now and self.admit(waiting[0]):
                waiting.popleft()
            start = time.perf_counter()
            self.run_round()
            self.longest_round = max(self.longest_round, time.perf_counter() - start)
            for x in [x for x in self.running if len(x.request.reply) == len(x.request.noise)]:
                self.running.remove(x)
                self.free.append(x.slot)  # the row needs no clearing
                yield x.request
            if not waiting and not self.running:
                return

    def admit(self, request: Request) -> bool:
        """Give the request a slot, unless it must wait for one, or for the prefix to be read."""
        shares = self.shares_prefix(request)
        is_on_its_way = not self.has_prefix and any(
            self.shares_prefix(x.request) for x in self.running
        )
        if not self.free or (shares and is_on_its_way):
            return False
        source, read = (
            (self.prefix_row, len(self.prefix)) if shares and self.has_prefix else (-1, 0)
        )
        self.running.append(Running(request, self.free.pop(), source, read))
        return True

    def shares_prefix(self, request: Request) -> bool:
        return 0 < len(self.prefix) < len(request.prompt) and request.prompt.startswith(self.prefix)

    def run_round(self) -> None:
        """Advance every running request. Without any draft that is one call of the model."""
        reading = [x for x in self.running if not x.request.reply]
        decoding = [x for x in self.running if x.request.reply]
        drafts = [x.request.draft() for x in decoding] if self.options.drafts else []
        if any(drafts):
            self.speculate(decoding, drafts)
            decoding = []
        if reading or decoding:
            self.step(reading + decoding)

    def step(self, batch: list[Running]) -> None:
        """Read pieces of prompts and single tokens in one packed call, in place on the pools."""
        pieces = [x.unread()[: PIECE if self.options.pieces else None] for x in batch]
        snapshots = [self.snapshot_at(x, len(y)) for x, y in zip(batch, pieces, strict=True)]
        offsets = [0, *itertools.accumulate(map(len, pieces))]
        vectors = {
            "cu_seqlens": self.tensor(offsets),
            "slots": self.tensor([x.slot for x in batch]),
            "read_slots": self.tensor([x.source for x in batch]),
            "snapshot_at": self.tensor(snapshots),
            "snapshot_slots": self.tensor([-1 if x < 0 else self.prefix_row for x in snapshots]),
        }
        calls = [partial(layer.step_, state=pool, **vectors) for layer, pool in self.pools]
        hidden = self.model(self.tensor(list(b"".join(pieces)))[None], calls)
        logits = self.model.head(hidden[0, vectors["cu_seqlens"][1:] - 1]).cpu()
        self.has_prefix |= max(snapshots) >= 0
        for x, piece, last in zip(batch, pieces, logits, strict=True):
            self.prompt_tokens += 0 if x.request.reply else len(piece)
            x.source, x.read = x.slot, x.read + len(piece)
            if not x.unread():
                x.request.emit(last)

    def snapshot_at(self, x: Running, length: int) -> int:
        """Where the prefix ends in the request's next piece, or -1 if no snapshot is due."""
        end = len(self.prefix) - x.read
        return end if 0 < end <= length and self.shares_prefix(x.request) else -1

    def speculate(self, batch: list[Running], drafts: list[bytes]) -> None:
        """Run each last token with its draft, and keep the draft as far as the model agrees."""
        rows = [x.unread() + draft for x, draft in zip(batch, drafts, strict=True)]
        width, slots = max(map(len, rows)), self.tensor([x.slot for x in batch])
        pending: list[Pending] = []

        def verify(index: int, x: Tensor) -> Tensor:
            layer, pool = self.pools[index]
            y, kept = layer.verify(x, pool, slots)
            pending.append(kept)
            return y

        # Padding on the right needs no mask: no earlier token reads it, and it is never accepted.
        tokens = self.tensor([list(row.ljust(width, b"\0")) for row in rows])
        hidden = self.model(tokens, [partial(verify, i) for i in range(len(self.pools))])
        counts = []
        for x, draft, logits in zip(batch, drafts, self.model.head(hidden).cpu(), strict=True):
            right = 0
            while draft[right : right + 1] == bytes([x.request.emit(logits[right])]):
                right += 1
            counts.append(1 + right)
            x.read += 1 + right
            self.drafted, self.accepted = self.drafted + len(draft), self.accepted + right
        accepted = self.tensor(counts)
        for (layer, pool), kept in zip(self.pools, pending, strict=True):
            layer.commit_(kept, pool, accepted, slots)

    def tensor(self, numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, device=self.model.embedding.weight.device)


def orders(count: int, rng: random.Random) -> bytes:
    """Lines of JSON, of about 60 bytes each."""
    cities, items = ["Oslo", "Lima", "Kyoto", "Accra"], ["pears", "nails", "tea", "rope"]
    lines = [
        {"order": rng.randrange(1000), "city": rng.choice(cities), "item": rng.choice(items)}
        | {"paid": rng.random() < 0.5}
        for _ in range(count)
    ]
    return "".join(json.dumps(x) + "\n" for x in lines).encode()


def trained_model(steps: int) -> Model:
    model, text = Model(), torch.tensor(list(orders(500, random.Random(0))))
    optimizer, windows = torch.optim.Adam(model.parameters(), 1e-2), text.unfold(0, 65, 1)
    for _ in range(steps):
        rows = windows[torch.randint(len(windows), (8,))]
        logits = model.head(model(rows[:, :-1], model.layers))
        optimizer.zero_grad()
        cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).backward()
        optimizer.step()
    return model


def random_requests(count: int, prefix: bytes, most_tokens: int) -> list[Request]:
    """Each prompt is the prefix and some lines of its own. Every call gives the same requests."""
    rng, generator = random.Random(1), torch.Generator().manual_seed(1)
    requests = []
    for n in range(count):
        uniform = torch.rand(rng.randint(1, most_tokens), BYTES, generator=generator)
        prompt = prefix + orders(rng.choice([1, 2, 3, most_tokens // 4]), rng)
        requests.append(Request(rng.randint(0, 2 * n), prompt, -(-uniform.log()).log()))
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=200, help="in the longest reply")
    parser.add_argument("--steps", type=int, default=150, help="of training")
    parser.add_argument("--invariant", action="store_true", help="serve under batch_invariant")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.slots, arguments.tokens) < 1:
        parser.error("--requests, --slots and --tokens must be positive")
    torch.manual_seed(0)
    model = trained_model(arguments.steps).to(arguments.device)
    everything = Options(arguments.slots, prefix=orders(32, random.Random(2)))
    runs = {
        "with everything": everything,
        "without batching": replace(everything, slots=1),
        "without pieces": replace(everything, pieces=False),
        "without the prefix": replace(everything, prefix=b""),
        "without drafts": replace(everything, drafts=False),
    }
    list(Server(model, everything).serve(random_requests(2, everything.prefix, 8)))  # warms up
    print(f"{'':18}  tokens/s  longest round  prompt tokens read  drafts accepted")
    for name, options in runs.items():
        requests = random_requests(arguments.requests, everything.prefix, arguments.tokens)
        gc.collect()  # or a full collection would stall some round
        server, start = Server(model, options), time.perf_counter()
        with linattn.batch_invariant() if arguments.invariant else nullcontext():
            tokens = sum(len(x.reply) for x in server.serve(requests))
        print(
            f"{name:18}  {tokens / (time.perf_counter() - start):8,.0f}"
            f"  {1000 * server.longest_round:10.1f} ms  {server.prompt_tokens:18,}"
            f"  {f'{server.accepted:,} of {server.drafted:,}':>15}"
        )
    print(f"\nA reply:\n{max((x.reply for x in requests), key=len).decode(errors='replace')}")


if __name__ == "__main__":
    main()
