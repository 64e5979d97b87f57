"""Serves requests that join and leave a fixed pool of states, on a small untrained model."""

import argparse
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from linattn.nn import GatedDeltaNet, LayerState, Mamba2

VOCABULARY, WIDTH = 256, 64


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.mamba = Mamba2(WIDTH, head_dim=16, state_size=16)
        self.delta = GatedDeltaNet(WIDTH, 4)
        self.layers: list[Mamba2 | GatedDeltaNet] = [self.mamba, self.delta]
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


@dataclass
class Request:
    arrival: int  # the tick at which it comes
    prompt: list[int]  # at least one token
    count: int  # tokens to generate, at least one
    reply: list[int] = field(default_factory=list)


class Server:
    """Each running request owns one slot: that row of every layer's pool."""

    def __init__(self, model: Model, size: int) -> None:
        self.model = model
        self.pools: list[LayerState] = [layer.init_state(size) for layer in model.layers]
        self.device = model.head.weight.device
        self.free = list(range(size))
        self.running: dict[int, Request] = {}  # by slot

    def admit(self, requests: list[Request]) -> None:
        """Read the prompts in one packed call, and overwrite free slots with their states."""
        slots = [self.free.pop() for _ in requests]
        offsets = self.tensor([0, *itertools.accumulate(len(x.prompt) for x in requests)])
        x = self.model.embedding(self.tensor([t for x in requests for t in x.prompt]))[None]
        for layer, pool in zip(self.model.layers, self.pools, strict=True):
            out, state = layer.step(x, cu_seqlens=offsets)
            pool.assign_(slots, state)
            x = x + out
        self.running.update(zip(slots, requests, strict=True))
        self.emit(requests, x[0, offsets[1:] - 1])

    def decode(self) -> None:
        """One more token for every running request. The states stay where they are."""
        slots, requests = self.tensor(self.running), list(self.running.values())
        x = self.model.embedding(self.tensor(x.reply[-1] for x in requests))[:, None]
        for layer, pool in zip(self.model.layers, self.pools, strict=True):
            x = x + layer.step_(x, pool, slots=slots)
        self.emit(requests, x[:, 0])

    def release(self) -> list[Request]:
        """The finished requests, whose slots are free again."""
        slots = [slot for slot, x in self.running.items() if len(x.reply) == x.count]
        self.free += slots
        return [self.running.pop(slot) for slot in slots]

    def emit(self, requests: list[Request], x: Tensor) -> None:
        for request, token in zip(requests, self.model.head(x).argmax(1).tolist(), strict=True):
            request.reply.append(token)

    def tensor(self, numbers: Iterable[int]) -> Tensor:
        return torch.tensor(list(numbers), device=self.device)


@torch.no_grad()
def serve(model: Model, requests: list[Request], size: int) -> Iterator[tuple[int, Request]]:
    """Yield each request with the tick at which it is finished. At most ``size`` run at a time."""
    server, waiting = Server(model, size), deque(sorted(requests, key=lambda x: x.arrival))
    for tick in itertools.count():
        if server.running:
            server.decode()
        joining: list[Request] = []
        while waiting and waiting[0].arrival <= tick and len(joining) < len(server.free):
            joining.append(waiting.popleft())
        if joining:
            server.admit(joining)
        yield from ((tick, request) for request in server.release())
        if not waiting and not server.running:
            return


def random_requests(count: int) -> list[Request]:
    return [
        Request(arrival, torch.randint(VOCABULARY, [length]).tolist(), tokens)
        for arrival, length, tokens in torch.randint(1, 20, (count, 3)).tolist()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.requests < 1 or arguments.slots < 1:
        parser.error("--requests and --slots must be positive")
    torch.manual_seed(0)
    model, requests = Model().to(arguments.device), random_requests(arguments.requests)
    for tick, request in serve(model, requests, arguments.slots):
        print(f"ticks {request.arrival:2} to {tick:2}: {request.reply}")


if __name__ == "__main__":
    main()
