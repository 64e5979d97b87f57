"""Runs one case on a device and on its reference, and measures the errors and the times."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linattn.check._operators import Call, Draw, Operator, Tensors, map_state, state_parts
from linattn.check._serving import serve, serve_exactly

# The bounds of docs/numerics.md. In float32 a decay's gradient has wider ones.
BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}
FLOAT32_TOKEN_DECAY = 2e-5
FLOAT32_CONSTANT_DECAY = 1e-4
LAST_TOKENS = 256  # on which the bounds hold again

FIRST_CALL = 5  # tokens; a second call continues from their state
STEPS = 3


class Case(NamedTuple):
    """An operator with ``heads`` heads of ``size`` numbers, on ``batch`` rows of ``length`` tokens.

    ``variant`` changes how the kernels are called, but not what they must compute. ``serves``
    adds the steps of a server.
    """

    operator: Callable[[Draw], Operator]
    dtype: torch.dtype
    size: int
    length: int = 300
    heads: int = 2
    batch: int = 2
    variant: Callable[[Operator], Operator] | None = None
    serves: bool = False

    def draw(self) -> Operator:
        """The operator with its inputs, which are the same on every device."""
        torch.manual_seed(0)
        operator = self.operator(Draw(self.dtype, self.batch, self.length, self.heads, self.size))
        return self.variant(operator) if self.variant else operator

    def __str__(self) -> str:
        name = self.operator.__name__ + (f" {self.variant.__name__}" if self.variant else "")
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{name}, {dtype}, B,H,T,D = {self.batch},{self.heads},{self.length},{self.size}"


class Error(NamedTuple):
    name: str
    value: float
    bound: float

    @property
    def passes(self) -> bool:
        return self.value <= self.bound  # False for NaN


class Phase(NamedTuple):
    name: str
    seconds: float
    errors: list[Error]


class Run(NamedTuple):
    """The results and the seconds of a forward and a backward pass."""

    out: Tensor
    state: Any
    gradients: Tensors
    forward_seconds: float
    backward_seconds: float


def measure(case: Case, device: torch.device) -> list[Phase]:
    """The errors and times of a case's forward pass, backward pass and steps."""
    operator = case.draw()
    with _one_thread():
        expected = _differentiate(operator, operator.reference, _exact)
    for _ in range(2):  # the first run loads the kernels
        actual = run_kernels(operator, device)

    bound = BOUNDS[case.dtype]
    forward = [Error("out", _token_error(actual.out, expected.out), bound)]
    backward = []
    for name, gradient in actual.gradients.items():
        error = _token_error if name in operator.tokens else _error
        own_bound = bound
        if case.dtype == torch.float32 and name == operator.decay:
            own_bound = FLOAT32_TOKEN_DECAY if name in operator.tokens else FLOAT32_CONSTANT_DECAY
        backward.append(Error(f"d{name}", error(gradient, expected.gradients[name]), own_bound))
    phases = [
        Phase("forward", actual.forward_seconds, forward),
        Phase("backward", actual.backward_seconds, backward),
    ]
    if operator.step is not None:
        forward.append(Error("state", _state_error(operator, actual.state, expected.state), bound))
        prefix = map_state(lambda x: x[:1].detach().to("cpu", copy=True), actual.state)
        phases.append(_measure_steps(operator, operator.step, actual, expected))
        if case.serves:
            phases.append(_measure_serving(operator, operator.step, prefix, device))
    return phases


def run_kernels(operator: Operator, device: torch.device) -> Run:
    """Run forward and backward. An operator with a state takes the tokens in two calls, so that
    the state and its gradient pass from one to the other."""

    def in_two_calls(state: Any, tokens: Tensors, weights: Tensors) -> tuple[Tensor, Any]:
        first, state = operator.call(state, _slice(tokens, 0, FIRST_CALL), weights)
        second, state = operator.call(state, _slice(tokens, FIRST_CALL, None), weights)
        return torch.cat([first, second], 1), state

    call = operator.call if operator.step is None else in_two_calls
    return _differentiate(operator, call, lambda x: x.to(device))


def _differentiate(operator: Operator, call: Call, convert: Callable[[Tensor], Tensor]) -> Run:
    """Run ``call`` on the converted inputs, and backward from the output and the final state."""
    tokens, weights = (
        {name: convert(x).detach().requires_grad_() for name, x in inputs.items()}
        for inputs in (operator.tokens, operator.weights)
    )
    leaves = tokens | weights
    device = next(iter(tokens.values())).device
    start = _clock(device)
    out, state = call(None, tokens, weights)
    forward_seconds = _clock(device) - start

    results = [out, *(x for x in operator.state_tensors(state) if x.requires_grad)]
    dtype = next(iter(operator.tokens.values())).dtype
    generator = torch.Generator().manual_seed(1)  # the same gradients on both sides
    upstream = [torch.randn(x.shape, generator=generator).to(dtype).to(x) for x in results]
    start = _clock(device)
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    backward_seconds = _clock(device) - start
    named = dict(zip(leaves, gradients, strict=True))
    return Run(out, state, named, forward_seconds, backward_seconds)


@torch.no_grad()
def _measure_steps(
    operator: Operator, step: Callable[..., Tensor], actual: Run, expected: Run
) -> Phase:
    """Continue from the reference's final state token by token, and time the last step."""
    device, state = actual.out.device, actual.state
    for own, exact in zip(state_parts(state), state_parts(expected.state), strict=True):
        exact.copy_(own.copy_(exact))  # both start from the same rounded numbers
    inputs = _slice(operator.tokens, 0, STEPS), operator.weights
    expected_out, expected_state = operator.reference(
        expected.state, *({name: _exact(x) for name, x in group.items()} for group in inputs)
    )

    tokens, weights = ({name: x.to(device) for name, x in group.items()} for group in inputs)
    outs = []
    for t in range(STEPS):
        start = _clock(device)
        outs.append(step(state, _slice(tokens, t, t + 1), weights))
        seconds = _clock(device) - start

    dtype = actual.out.dtype
    state_bound = BOUNDS[state_parts(state)[0].dtype]
    errors = [
        Error("out", _error(torch.cat(outs, 1), expected_out), BOUNDS[dtype]),
        Error("state", _state_error(operator, state, expected_state), state_bound),
    ]
    return Phase("step", seconds, errors)


def _measure_serving(
    operator: Operator, step: Callable[..., Tensor], prefix: Any, device: torch.device
) -> Phase:
    with _one_thread():
        expected_out, expected_pool = serve_exactly(operator, prefix)
    for _ in range(2):
        start = _clock(device)
        out, pool = serve(operator, step, prefix, device)
        seconds = _clock(device) - start
    bound = BOUNDS[out.dtype]
    errors = [
        Error("out", _error(out, expected_out), bound),
        Error("pool", _state_error(operator, pool, expected_pool), bound),
    ]
    return Phase("serving", seconds, errors)


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"a result has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = _exact(actual.detach()), expected.detach()
    return float((actual - expected).norm() / expected.norm())


def _worst(errors: list[float]) -> float:
    """The largest error, or NaN if any is NaN. Python's ``max`` would pass over it."""
    return float(torch.tensor(errors, dtype=torch.float64).max())


def _token_error(actual: Tensor, expected: Tensor) -> float:
    last = _error(actual[:, -LAST_TOKENS:], expected[:, -LAST_TOKENS:])
    return _worst([_error(actual, expected), last])


def _state_error(operator: Operator, actual: Any, expected: Any) -> float:
    pairs = zip(operator.state_tensors(actual), operator.state_tensors(expected), strict=True)
    return _worst([_error(*pair) for pair in pairs])


def _slice(tokens: Tensors, begin: int, end: int | None) -> Tensors:
    return {name: x[:, begin:end] for name, x in tokens.items()}


def _exact(x: Tensor) -> Tensor:
    """x for the reference. That runs on the CPU: it loops over tokens, which on a GPU would take
    dozens of launches for each, and most cards are slow in float64."""
    return x.cpu().double()


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextmanager
def _one_thread() -> Iterator[None]:
    """The references' many small operations would spend their time waiting for other threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
