"""Times whole models of transformers, accelerated and untouched, with random weights."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.bench import Bench
from harness.problem import Check, Contender, relative_error
from harness.tables import Ratio, Rows, Table, grid, label, milliseconds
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
    "xlstm": Model(
        "xlstm",  # 400M parameters, with the 7B model's heads of 256 x 512
        {"vocab_size": 50304, "hidden_size": 1024, "num_heads": 2},
        {"vocab_size": 64, "hidden_size": 128, "chunk_size": 16},
        {"prefill": 1, "generation": 1, "training": 1.1},
    ),
}


def prefill(model: Any, ids: Tensor) -> Task:
    kept = 0 if model.config.model_type == "xlstm" else 1  # untouched, xLSTM makes all logits
    return torch.no_grad()(lambda: model.eval()(ids, use_cache=True, logits_to_keep=kept).logits)


@torch.no_grad()
def generation(model: Any, ids: Tensor) -> Task:
    """All models are fed the same tokens, so that a near tie cannot part them."""
    cache = model.eval()(ids[:, :-NEW_TOKENS], use_cache=True, logits_to_keep=1).cache
    steps = ids[:, -NEW_TOKENS:].split(1, 1)
    return torch.no_grad()(lambda: torch.cat([model(x, cache=cache).logits for x in steps], 1))


def training(model: Any, ids: Tensor) -> Task:
    """Forward and backward. The result is the first layer's gradients, which depend on all."""
    parameters = list(model.train().parameters())
    layers = next(x for x in model.base_model.children() if isinstance(x, torch.nn.ModuleList))
    first = set(layers[0].parameters())

    def task() -> Tensor:
        grads = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, parameters)
        return torch.cat(
            [g.flatten() for x, g in zip(parameters, grads, strict=True) if x in first]
        )

    return task


TASKS = {"prefill": prefill, "generation": generation, "training": training}


@torch.no_grad()
def open_gates(xlstm: Any) -> None:
    """A new xLSTM has gates without weights and input gates that are nearly shut, so its result
    would hardly depend on the recurrence. Input gates that are wide open would divide by sums that
    nearly cancel, and the untouched model's own gradients would then be 1% off."""
    for name, x in xlstm.named_parameters():
        if "gate" in name and name.endswith("weight"):
            x.normal_(std=x.size(1) ** -0.5)
        elif "igate" in name:
            x.fill_(-4)


def make_models(bench: Bench, name: str, dtype: torch.dtype) -> tuple[str, list[Any]]:
    """A label, and the model untouched, with ``linear=False`` and accelerated. They share their
    weights, and so where those lie in memory."""
    transformers = import_quietly()
    from linattn.integrations.transformers import accelerate

    model, layers = MODELS[name], bench.options.layers or bench.size(LAYERS, 4)
    config = transformers.AutoConfig.for_model(
        model.family,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
        **model.sizes | bench.size({}, model.quick_sizes),
    )
    untouched = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if model.family == "xlstm":
        open_gates(untouched)
    copies = [
        accelerate(copy.deepcopy(untouched, {id(x): x for x in untouched.parameters()}), linear=on)
        for on in (False, True)
    ]
    return name if layers == LAYERS else f"{name}, {layers} layers", [untouched, *copies]


def beside_wider(
    task: Callable[[Any, Tensor], Task], untouched: Any, ids: Tensor, dtype: torch.dtype
) -> Check:
    """A check against the untouched model in a wider dtype. Random weights amplify rounding, so the
    bound follows the untouched model's own error."""
    exact = task(copy.deepcopy(untouched).to(dtype), ids)()
    return Check(exact, 1e-3 + 1.5 * relative_error(task(untouched, ids)(), exact))


def against_untouched(bench: Bench, name: str, task: str) -> Rows:
    title, models = make_models(bench, name, torch.float32)
    lengths = {"generation": PROMPT + NEW_TOKENS, "training": MODELS[name].training_length}
    length = lengths.get(task, LENGTH)
    ids = torch.randint(models[0].config.vocab_size, (1, bench.size(length, 24)))
    calls = [TASKS[task](x, ids) for x in models]
    check = Check(calls[0](), 1e-3)
    if (name, task) == ("mamba", "training"):  # whose untouched gradients are themselves 1e-3 off
        check = beside_wider(training, models[0], ids, torch.float64)
    contenders = {
        "untouched": Contender(calls[0], None),
        "`linear=False`": Contender(calls[1], check),
        "accelerated": Contender(calls[2], check),
    }
    is_generation = task == "generation"
    untouched, recurrence, both = (
        times := bench.time(contenders, 9 if is_generation else 3)
    ).values()
    tokens = NEW_TOKENS if is_generation else 1
    yield {
        "model": title,
        "task": task if is_generation or length == LENGTH else f"{task}, {length} tokens",
        **{name: milliseconds(seconds / tokens) for name, seconds in times.items()},
        "the recurrence's gain": Ratio(untouched / recurrence, at_least=MODELS[name].goals[task]),
        "the linear layers' gain": Ratio(recurrence / both, at_least=1),
    }


@torch.no_grad()
def against_reading(bench: Bench, name: str, dtype: torch.dtype) -> Rows:
    """Reading takes the time of the faster of two ways: torch's sum, and linattn's product of each
    matrix with one row."""
    title, (untouched, _, model) = make_models(bench, name, dtype)
    ids = torch.randint(model.config.vocab_size, (1, bench.size(PROMPT + NEW_TOKENS, 24)))
    matrices = [x for x in model.parameters() if x.dim() == 2]
    words = [x.view(torch.float32) for x in matrices]
    products = [(x.new_ones(x.size(1)), x, None) for x in matrices]
    multiply = torch.ops.linattn._streamed_linear.default
    check = beside_wider(generation, untouched, ids, torch.float32)
    contenders = {
        "linattn": Contender(generation(model, ids), check),
        "sum": Contender(lambda: [x.sum() for x in words * NEW_TOKENS], None),
        "product": Contender(lambda: [multiply(*x) for x in products * NEW_TOKENS], None),
    }
    generating, *ways = bench.time(contenders, 9).values()
    token, reading = generating / NEW_TOKENS, min(ways) / NEW_TOKENS
    yield {
        "model": title,
        "dtype": label(dtype),
        "a token": milliseconds(token),
        "reading the weights": milliseconds(reading),
        "GB/s": f"{sum(x.nbytes for x in matrices) / reading / 1e9:.0f}",
        "readings": Ratio(token / reading, at_most=2.0 if dtype == torch.float32 else 2.5),
    }


TABLES = [
    Table(
        "accelerated",
        "cpu",
        f"Models of {LAYERS} layers in float32, ms for {LENGTH:,} tokens or for each generated one",
        against_untouched,
        [(name, task) for name, model in MODELS.items() for task in model.goals],
    ),
    Table(
        "generation",
        "cpu",
        "Generation by accelerated models, against reading their weights once, ms",
        against_reading,
        grid(("mamba2", "qwen3.5"), (torch.float32, torch.bfloat16)),
    ),
]
