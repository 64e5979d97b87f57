"""Fits what ``linearize`` added: first each layer alone, then all of them together.

The teacher is the same model on softmax attention, so no second copy of the weights is needed.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from tqdm.auto import tqdm

from linattn._core.checks import check_counts
from linattn._core.dtypes import state_dtype, widen

from .converting import hybrids
from .descent import descend
from .hybrid import Hybrid
from .layer_fit import Sample, fit_layer
from .observing import Observation, backbone, check_input_ids, evaluating, input_device, observe

_RECORDED_BYTES = 4 << 30  # held at once; layers beyond that wait for another pass of the teacher
_PREDICTIONS = 512  # of a row in one step, since a small model's head costs as much as its layers
_LEAST_LOGIT = -1e30  # for a token that the head forbids, since -inf would make the loss NaN
_LAYER_RATE = 3  # times the learning rate
_LAYER_STEPS = 3  # times the steps of all layers together, by default


class Recipe(NamedTuple):
    steps: int
    layer_steps: int | None
    learning_rate: float
    label_weight: float
    seed: int
    progress: bool


def fit(model: Any, input_ids: Tensor, recipe: Recipe) -> None:
    parts = _checked(model, input_ids, recipe)
    stored = backbone(model).config.linattn
    is_new = not all(part.has_statistics() for part in parts.values())
    usual = _LAYER_STEPS * recipe.steps
    # Maps that came without their config, or from 0.2.0, count as having had the usual steps.
    made = 0 if is_new else stored.get("layer_steps", usual)
    layer_steps = max(usual - made, 0) if recipe.layer_steps is None else recipe.layer_steps
    with _all_or_nothing(parts.values()), _training_only(model, parts.values()):
        fitting = _Fitting(model, input_ids, recipe, layer_steps)
        if is_new or layer_steps > 0:
            for group in fitting.groups(parts):
                fitting.fit_layers(group)
        fitting.fit_together(list(parts.values()))
    stored["layer_steps"] = int(made + layer_steps)


def _checked(model: Any, input_ids: Tensor, recipe: Recipe) -> dict[int, Hybrid]:
    check_counts(0, steps=recipe.steps)
    check_counts(-(2**63), 2**64 - 1, seed=recipe.seed)
    if recipe.layer_steps is not None:
        check_counts(0, layer_steps=recipe.layer_steps)
    if not 0 < recipe.learning_rate < torch.inf:
        raise ValueError(f"linattn: learning_rate must be positive, got {recipe.learning_rate}")
    if not 0 <= recipe.label_weight <= 1:
        raise ValueError(f"linattn: label_weight must be from 0 to 1, got {recipe.label_weight}")
    name = type(model).__name__
    if not (parts := hybrids(model)):
        raise ValueError(f"linattn: {name} has no converted layer to fit; call linearize first")
    first = next(iter(parts.values()))
    if first.num_features == 0:
        raise ValueError("linattn: there is nothing to fit, since num_features is 0")
    if model.get_output_embeddings() is None:
        raise ValueError(f"linattn: fit needs a language-modelling head, which {name} lacks")
    if any(part.log_weight.is_meta for part in parts.values()):
        raise ValueError("linattn: fit cannot train offloaded layers; choose another device_map")
    check_input_ids(model, input_ids)
    if input_ids.size(1) < (least := first.window + first.sinks + 2):
        raise ValueError(
            f"linattn: input_ids must have rows of at least {least} tokens, to reach beyond the "
            f"window and the sinks, got {input_ids.size(1)}"
        )
    return parts


@contextmanager
def _all_or_nothing(parts: Iterable[Hybrid]) -> Iterator[None]:
    """Puts the parts' tensors back after an error or an interruption."""
    before = {part: copy.deepcopy(part.state_dict()) for part in parts}
    try:
        yield
    except BaseException:
        for part, tensors in before.items():
            part.load_state_dict(tensors)
        raise


@contextmanager
def _training_only(model: Any, parts: Iterable[Hybrid]) -> Iterator[None]:
    """No dropout, and gradients for these parts alone, which are in float32 at least meanwhile."""
    flags = {x: x.requires_grad for x in model.parameters()}
    dtypes = {part: part.log_weight.dtype for part in parts}
    with torch.inference_mode(False), torch.enable_grad(), evaluating(model):
        try:
            model.requires_grad_(False)
            for part, dtype in dtypes.items():
                part.to(state_dtype(dtype)).requires_grad_()
            yield
        finally:
            for part, dtype in dtypes.items():
                part.to(dtype).zero_grad()
            for parameter, flag in flags.items():
                parameter.requires_grad_(flag)


def _predictions(model: Any, states: Tensor, token: Tensor) -> Tensor:
    """``[n, vocabulary]``, the model's log probabilities for its backbone's outputs ``[n, E]``.

    Only the model's ``forward`` knows how it scales, caps or masks its logits. So it runs on one
    token, and ``states`` take the place of its backbone's output.
    """

    def substitute(_module: Any, _args: Any, output: Any) -> None:
        output.last_hidden_state = states[None]

    with backbone(model).register_forward_hook(substitute):
        logits = model(input_ids=token[None], use_cache=False, return_dict=True).logits
    if logits.shape[:-1] != (1, len(states)):
        raise ValueError(
            f"linattn: fit needs a head that predicts from the backbone's last hidden states, "
            f"which that of {type(model).__name__} does not"
        )
    return widen(logits[0]).clamp(min=_LEAST_LOGIT).log_softmax(1)


class _Fitting:
    def __init__(self, model: Any, input_ids: Tensor, recipe: Recipe, layer_steps: int) -> None:
        self.model, self.recipe, self.layer_steps = model, recipe, layer_steps
        self.generator = torch.Generator().manual_seed(int(recipe.seed))
        self.rows = input_ids[self._shuffled(len(input_ids))].to(input_device(model), torch.int64)
        self.layer_rows = min(len(self.rows), max(layer_steps, 1))
        self.targets: dict[int, Tensor] = {}  # the teacher's last hidden states, by row

    def groups(self, parts: dict[int, Hybrid]) -> Iterator[dict[int, Hybrid]]:
        """As many layers as can be recorded at once."""
        group: dict[int, Hybrid] = {}
        size = 0
        for index, part in parts.items():
            channels = 2 * (part.query_mean.numel() + part.key_mean.numel())  # q, out, k and v
            needed = 2 * channels * self.rows[: self.layer_rows].numel()
            if group and size + needed > _RECORDED_BYTES:
                yield group
                group, size = {}, 0
            group[index], size = part, size + needed
        if group:
            yield group

    def fit_layers(self, parts: dict[int, Hybrid]) -> None:
        samples: dict[int, list[Sample]] = {index: [] for index in parts}

        def record(call: Observation) -> None:
            if call.layer.layer_idx in samples:
                samples[call.layer.layer_idx].append(Sample.record(call))

        with self._bar("recording softmax", self.layer_rows) as bar:
            for row in range(self.layer_rows):
                self._teach(row, record)
                bar.update()
        steps, rate = self.layer_steps, _LAYER_RATE * self.recipe.learning_rate
        with self._bar("fitting each layer", steps * len(parts)) as bar:
            for index, part in parts.items():
                for error in fit_layer(part, samples.pop(index), steps, rate, self.generator):
                    bar.set_postfix(layer=index, error=error, refresh=False)
                    bar.update()

    def fit_together(self, parts: list[Hybrid]) -> None:
        first = parts[0].window + parts[0].sinks  # earlier predictions have no linear part
        steps, rate = self.recipe.steps, self.recipe.learning_rate
        with self._bar("fitting all layers", steps) as bar:
            for loss in descend(
                parts, lambda n: self._loss(n % len(self.rows), first), steps, rate
            ):
                bar.set_postfix(loss=loss, refresh=False)
                bar.update()

    def _loss(self, row: int, first: int) -> Tensor:
        """The divergence from the teacher's predictions, mixed with the loss on the next token."""
        ids = self.rows[row]
        target = self.targets[row] if row in self.targets else self._teach(row, lambda _: None)
        chosen = first + self._shuffled(len(ids) - 1 - first)[:_PREDICTIONS]
        output = backbone(self.model)(input_ids=ids[None], use_cache=False, return_dict=True)
        states = output.last_hidden_state[0, chosen]
        student = _predictions(self.model, states, ids[:1])
        with torch.no_grad():
            teacher = _predictions(self.model, target[chosen].to(states), ids[:1])
        divergence = kl_div(student, teacher, reduction="batchmean", log_target=True)
        cross_entropy = nll_loss(student, ids[chosen + 1].to(student.device))
        return torch.lerp(divergence, cross_entropy, self.recipe.label_weight)

    def _teach(self, row: int, observer: Any) -> Tensor:
        """The teacher's last hidden states, which are kept if a later step needs them."""
        states = observe(self.model, self.rows[row][None], observer).last_hidden_state[0].cpu()
        if row < self.recipe.steps and len(self.targets) * states.nbytes < _RECORDED_BYTES:
            self.targets[row] = states
        return states

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device="cpu")

    def _bar(self, stage: str, total: int) -> Any:
        return tqdm(desc=stage, total=total, mininterval=1, disable=not self.recipe.progress)
