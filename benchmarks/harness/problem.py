"""A call on its inputs, and the check that its results must pass before it is timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

Results = Tensor | Sequence[Tensor]  # the output alone, or the output and then the gradients
Call = Callable[[], Results]
Function = Callable[..., Tensor]

FORWARD, BACKWARD, STEP = "forward", "with backward", "step"
PASSES = (FORWARD, BACKWARD)
BOUNDS = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}  # of docs/numerics.md


class WrongResultError(Exception):
    """A result is beyond its error bound."""


def as_list(results: Results) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def output_only(results: Sequence[Tensor]) -> Sequence[Tensor]:
    return results[:1]


def whole(x: Tensor) -> Tensor:
    return x


def total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def relative_error(actual: Tensor, expected: Tensor, *, least_norm: float = 0.0) -> float:
    norm = expected.detach().norm().clamp(min=least_norm)
    return float((actual.detach() - expected.detach()).norm() / norm)


def as_call(pass_name: str, function: Function, inputs: Sequence[Tensor], upstream: Tensor) -> Call:
    """One pass of ``function``. ``upstream`` is the output's gradient in a backward pass."""
    if pass_name != BACKWARD:
        return partial(function, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]

    def call() -> Results:
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, upstream)

    return call


class Check(NamedTuple):
    expected: Results
    bound: float  # of each result's relative error
    select: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list  # the parts that are expected
    # For a result that may be near 0 by chance, the result that has its usual size; both by index.
    usual_sizes: Mapping[int, int] = MappingProxyType({})


class Contender(NamedTuple):
    call: Call
    check: Check | None  # None for a yardstick that computes something else, such as softmax

    def verify(self, name: str) -> float:
        """Runs the check, and returns the largest error. Raises if one is beyond the bound."""
        if self.check is None:
            return 0.0
        expected, bound = as_list(self.check.expected), self.check.bound
        pairs = zip(self.check.select(as_list(self.call())), expected, strict=True)
        usual = self.check.usual_sizes
        errors = [
            relative_error(
                *pair, least_norm=float(expected[usual[i]].norm()) if i in usual else 0.0
            )
            for i, pair in enumerate(pairs)
        ]
        if not all(error <= bound for error in errors):
            listed = ", ".join(f"{error:.1e}" for error in errors)
            raise WrongResultError(f"{name} is wrong: relative errors {listed}, bound {bound:g}")
        return max(errors)


@dataclass
class Problem:
    """linattn's function and its reference, on inputs of which one is shaped like the output.

    The reference is slow, so it gets only the part ``given`` of each input, in float64. Of that
    part of a result, ``kept`` returns what is compared, or None to leave the result out.
    """

    function: Function
    reference: Function
    inputs: Sequence[Tensor]
    given: Callable[[Tensor], Tensor] = whole
    kept: Callable[[Tensor], Tensor | None] = whole
    state_traffic: int | None = None  # of a step: the bytes moved, beyond its inputs and output
    like_output: int = 0  # that input's index
    usual_sizes: Mapping[int, int] = field(default_factory=dict)  # as in Check
    _expected: list[Tensor] = field(default_factory=list, init=False)

    @property
    def passes(self) -> Sequence[str]:
        return PASSES if self.state_traffic is None else (STEP,)

    @cached_property
    def upstream(self) -> Tensor:
        return torch.randn_like(self.inputs[self.like_output])

    def call(self, pass_name: str, function: Function | None = None) -> Call:
        return as_call(pass_name, function or self.function, self.inputs, self.upstream)

    def expected(self, pass_name: str) -> Sequence[Tensor]:
        """The reference's results. Those of a backward pass also serve a later forward one."""
        count = 1 + len(self.inputs) * (pass_name == BACKWARD)
        if len(self._expected) < count:
            *inputs, upstream = (self.given(x).double() for x in (*self.inputs, self.upstream))
            results = as_call(pass_name, self.reference, inputs, upstream)()
            self._expected = [x.detach() for x in as_list(results)]
        return self._kept_parts(self._expected[:count])

    def check(self, pass_name: str, bound: float | None = None) -> Check:
        """The default bound is that of the first input's dtype."""
        return Check(
            self.expected(pass_name),
            BOUNDS[self.inputs[0].dtype] if bound is None else bound,
            lambda results: self._kept_parts([self.given(x) for x in results]),
            self.usual_sizes,
        )

    def contender(
        self, pass_name: str, function: Function | None = None, bound: float | None = None
    ) -> Contender:
        """linattn's call, or a peer's ``function`` of the same inputs."""
        return Contender(self.call(pass_name, function), self.check(pass_name, bound))

    def yardstick(self, pass_name: str, function: Function | None = None) -> Contender:
        """The same, without a check."""
        return Contender(self.call(pass_name, function), None)

    def least_traffic(self, pass_name: str) -> int:
        """The bytes that a pass moves if it reads each operand and writes each result once."""
        inputs, output = total_bytes(self.inputs), self.inputs[self.like_output].nbytes
        if pass_name == BACKWARD:  # the inputs twice and their gradients; the output and its own
            return 3 * inputs + 2 * output
        return inputs + output + (self.state_traffic or 0)

    def _kept_parts(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [part for x in results if (part := self.kept(x)) is not None]
