"""Times whole models of transformers, accelerated and untouched: float32, random weights."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from timing import Rows, against, milliseconds, print_table, require_close
from torch import Tensor
from torch.nn.functional import linear

import linattn
from linattn.integrations.transformers import accelerate

Task = Callable[[], Tensor]
LENGTH = 1024  # of a prefill and of a training batch
PROMPT, NEW_TOKENS = 128, 8  # a cache is filled once, and each call generates more from it


class Model(NamedTuple):
    family: str
    sizes: dict[str, Any]
    goals: dict[str, float]  # by task
    training_length: int = LENGTH


MODELS = {
    "mamba": Model(
        "mamba",  # 130M parameters
        {"vocab_size": 50280, "hidden_size": 768},
        {"prefill": 2.5, "generation": 1, "training": 4},
        training_length=128,  # the untouched model's backward pass is quadratic in the length
    ),
    "mamba2": Model(
        "mamba2",  # 130M parameters
        {"vocab_size": 50288, "hidden_size": 768, "num_heads": 24, "n_groups": 1},
        {"prefill": 2.6, "generation": 1.5, "training": 2.2},
    ),
    "qwen3.5": Model(
        "qwen3_5_text",  # 750M parameters, a third of them in the head
        {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
        {"prefill": 1.25, "generation": 1.05},
    ),
}


def prefill(model: Any, ids: Tensor) -> Task:
    return torch.no_grad()(lambda: model.eval()(ids, use_cache=True, logits_to_keep=1).logits)


@torch.no_grad()
def generation(model: Any, ids: Tensor) -> Task:
    """Both models are fed the same tokens, so that a near tie cannot part them."""
    cache = model.eval()(ids[:, :PROMPT], use_cache=True, logits_to_keep=1).cache
    steps = ids[:, PROMPT : PROMPT + NEW_TOKENS].split(1, 1)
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


def make_pair(model: Model, layers: int) -> tuple[Any, Any]:
    """Accelerated and untouched. They share their weights, and so where those lie in memory."""
    config = transformers.AutoConfig.for_model(
        model.family, num_hidden_layers=layers, tie_word_embeddings=True, **model.sizes
    )
    untouched = transformers.AutoModelForCausalLM.from_config(config)
    shared = {id(x): x for x in untouched.parameters()}
    return accelerate(copy.deepcopy(untouched, shared)), untouched


def model_rows(name: str, tasks: Sequence[str], layers: int, rounds: int) -> Rows:
    model = MODELS[name]
    pair = make_pair(model, layers)
    ids = torch.randint(model.sizes["vocab_size"], (1, LENGTH))
    for task in (task for task in model.goals if task in tasks):
        length = model.training_length if task == "training" else LENGTH
        calls = [TASKS[task](x, ids[:, :length]) for x in pair]
        require_close(f"linattn or transformers, in {task},", calls[0](), calls[1](), 1e-3)
        is_generation = task == "generation"
        turns = [list(map(timed, calls)) for _ in range(rounds * (3 if is_generation else 1))]
        ours, theirs = map(min, zip(*turns, strict=True))
        yield [
            name,
            task if length == LENGTH else f"{task}, {length} tokens",
            *(
                milliseconds(x.seconds / (NEW_TOKENS if is_generation else 1))
                for x in (ours, theirs)
            ),
            against(theirs.seconds / ours.seconds, model.goals[task]),
            ours.outside(),
            theirs.outside(),
        ]


def compare(
    names: Sequence[str] = tuple(MODELS),
    tasks: Sequence[str] = tuple(TASKS),
    layers: int = 24,
    rounds: int = 3,
) -> None:
    transformers.logging.set_verbosity_error()  # the untouched models warn of their slow path
    header = ["model", "task", "accelerated", "untouched", "gain"]
    print_table(
        f"Models of {layers} layers, ms for {LENGTH:,} tokens or for each generated one",
        [*header, "outside matrix products", "in the untouched model"],
        (row for name in names for row in model_rows(name, tasks, layers, rounds)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print(
        f"{linattn.build_info()['cpu_isa']}, {arguments.threads} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    compare(arguments.models, arguments.tasks, arguments.layers, arguments.rounds)


if __name__ == "__main__":
    main()
