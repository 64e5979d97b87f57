"""Times whole models of transformers, accelerated and untouched: float32, random weights."""

import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import linear

from harness.bench import Bench
from harness.problem import Check, Contender
from harness.tables import Ratio, Rows, Table, milliseconds
from peers.transformers_loops import import_quietly

Task = Callable[[], Tensor]
LAYERS = 24
LENGTH = 1024  # of a prefill and of a training batch
PROMPT, NEW_TOKENS = 128, 8  # a cache is filled once, and each call generates more from it


class Model(NamedTuple):
    family: str
    sizes: dict[str, Any]
    quick_sizes: dict[str, Any]  # what a quick run changes
    goals: dict[str, float]  # by task
    training_length: int = LENGTH


MODELS = {
    "mamba": Model(
        "mamba",  # 130M parameters
        {"vocab_size": 50280, "hidden_size": 768},
        {"vocab_size": 64, "hidden_size": 32},
        {"prefill": 2.5, "generation": 1, "training": 4},
        training_length=128,  # the untouched model's backward pass is quadratic in the length
    ),
    "mamba2": Model(
        "mamba2",  # 130M parameters
        {"vocab_size": 50288, "hidden_size": 768, "num_heads": 24, "n_groups": 1},
        {"vocab_size": 64, "hidden_size": 64, "num_heads": 2, "state_size": 16, "chunk_size": 16},
        {"prefill": 2.6, "generation": 1.5, "training": 2.2},
    ),
    "qwen3.5": Model(
        "qwen3_5_text",  # 750M parameters, a third of them in the head
        {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
        {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        {"prefill": 1.25, "generation": 1.05},
    ),
}


def prefill(model: Any, ids: Tensor) -> Task:
    return torch.no_grad()(lambda: model.eval()(ids, use_cache=True, logits_to_keep=1).logits)


@torch.no_grad()
def generation(model: Any, ids: Tensor) -> Task:
    """Both models are fed the same tokens, so that a near tie cannot part them."""
    cache = model.eval()(ids[:, :-NEW_TOKENS], use_cache=True, logits_to_keep=1).cache
    steps = ids[:, -NEW_TOKENS:].split(1, 1)
    return torch.no_grad()(lambda: torch.cat([model(x, cache=cache).logits for x in steps], 1))


def training(model: Any, ids: Tensor) -> Task:
    """Forward and backward. The result is the first layer's gradients, which depend on all."""
    parameters = list(model.train().parameters())
    first = set(model.base_model.layers[0].parameters())

    def task() -> Tensor:
        grads = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, parameters)
        return torch.cat(
            [g.flatten() for x, g in zip(parameters, grads, strict=True) if x in first]
        )

    return task


TASKS = {"prefill": prefill, "generation": generation, "training": training}


class Timing(NamedTuple):
    seconds: float
    in_products: float  # the seconds in the linear layers' matrix products, forward and backward

    def outside(self) -> str:
        return f"{100 * (1 - self.in_products / self.seconds):.0f}%"


def timed(task: Task) -> Timing:
    """torch's profiler would add more to a decode step than our kernels take."""
    starts: list[float] = []
    ends: list[float] = []

    def timed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        starts.append(time.perf_counter())
        out = linear(x, weight, bias)
        ends.append(time.perf_counter())
        node: Any = out.grad_fn
        if node is not None:
            while "mBackward" not in node.name():  # past views, to that of mm or addmm
                node = node.next_functions[0][0]
            node.register_prehook(lambda _: starts.append(time.perf_counter()))
            node.register_hook(lambda *_: ends.append(time.perf_counter()))
        return out

    with mock.patch("torch.nn.functional.linear", timed_linear):
        start = time.perf_counter()
        task()
        seconds = time.perf_counter() - start
    return Timing(seconds, sum(end - start for start, end in zip(starts, ends, strict=True)))


def make_pair(family: str, sizes: dict[str, Any], layers: int) -> tuple[Any, Any]:
    """Accelerated and untouched. They share their weights, and so where those lie in memory."""
    transformers = import_quietly()
    from linattn.integrations.transformers import accelerate

    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, tie_word_embeddings=True, **sizes
    )
    untouched = transformers.AutoModelForCausalLM.from_config(config)
    shared = {id(x): x for x in untouched.parameters()}
    return accelerate(copy.deepcopy(untouched, shared)), untouched


def against_untouched(bench: Bench, name: str, task: str) -> Rows:
    model, layers = MODELS[name], bench.options.layers or bench.size(LAYERS, 4)
    sizes = model.sizes | bench.size({}, model.quick_sizes)
    pair = make_pair(model.family, sizes, layers)
    lengths = {"generation": PROMPT + NEW_TOKENS, "training": model.training_length}
    length = lengths.get(task, LENGTH)
    ids = torch.randint(sizes["vocab_size"], (1, bench.size(length, 24)))
    accelerated, untouched = calls = [TASKS[task](x, ids) for x in pair]
    Contender(accelerated, Check(untouched(), 1e-3)).verify("linattn or transformers")

    is_generation = task == "generation"
    rounds, tokens = (
        bench.rounds(3) * (3 if is_generation else 1),
        NEW_TOKENS if is_generation else 1,
    )
    turns = [list(map(timed, calls)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*turns, strict=True))
    yield {
        "model": name if layers == LAYERS else f"{name}, {layers} layers",
        "task": task if is_generation or length == LENGTH else f"{task}, {length} tokens",
        "accelerated": milliseconds(ours.seconds / tokens),
        "untouched": milliseconds(theirs.seconds / tokens),
        "gain": Ratio(theirs.seconds / ours.seconds, at_least=model.goals[task]),
        "outside matrix products": ours.outside(),
        "in the untouched model": theirs.outside(),
    }


TABLES = [
    Table(
        "accelerated",
        "cpu",
        f"Models of {LAYERS} layers, ms for {LENGTH:,} tokens or for each generated one",
        against_untouched,
        [(name, task) for name, model in MODELS.items() for task in model.goals],
    )
]
