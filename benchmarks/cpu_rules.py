"""Times RWKV-7 against KDA, and one long head of the delta rule on one thread and on two."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from cpu_gates import DELTA, attend
from timing import (
    PASSES,
    Call,
    Pass,
    Rows,
    against,
    as_pass,
    best_times,
    label,
    milliseconds,
    print_table,
    random_tokens,
    require_close,
)
from torch import Tensor
from torch.nn.functional import normalize

import linattn

Model = Callable[..., Tensor]


def checked(model: Model, reference: Model, inputs: Sequence[Tensor], backward: bool) -> Call:
    """The call on ``[B, T, H, ...]``, once its last head has given the reference's results."""
    upstream = torch.randn_like(inputs[2])
    *head, own_upstream = (x[:, :, -1:].double() for x in (*inputs, upstream))
    ours = as_pass(model, inputs, upstream, backward)
    for actual, expected in zip(
        ours(), as_pass(reference, head, own_upstream, backward)(), strict=True
    ):
        require_close("linattn", actual[:, :, -1:], expected, 2e-5)
    return ours


def rwkv7_rows(shape: tuple[int, int, int, int]) -> Rows:
    r, k, v = random_tokens(shape)
    w, unit = -0.6 * torch.rand(shape), normalize(torch.randn(shape), dim=3)

    def kda_reference(*inputs: Tensor) -> Tensor:
        heads_first = (x.transpose(1, 2) for x in inputs)
        return attend(linattn.reference, DELTA, *heads_first).transpose(1, 2)

    for name, backward in PASSES.items():
        rwkv7 = checked(
            lambda *x: linattn.models.rwkv7(*x)[0],
            lambda *x: linattn.reference.rwkv7(*x)[0],
            [r, k, v, w, -unit, unit * torch.rand(shape)],
            backward,
        )
        kda = checked(
            lambda *x: linattn.models.kda(*x, use_qk_l2norm_in_kernel=True)[0],  # type: ignore
            kda_reference,
            [r, k, v, w, torch.rand(shape[:3])],
            backward,
        )
        mine, other = best_times({"rwkv7": rwkv7, "kda": kda}).values()
        ratio = against(mine / other, 1.5, at_most=True)
        yield [name, milliseconds(mine), milliseconds(other), ratio]


def on_threads(count: int, call: Pass) -> tuple[Tensor, ...]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    results = call()
    torch.set_num_threads(before)
    return results


def long_head_rows(shape: tuple[int, int, int, int]) -> Rows:
    """The reference goes token by token, so the check is against our own unsplit float64 call."""
    inputs = [*random_tokens(shape), -0.1 * torch.rand(shape[:3]), torch.rand(shape[:3])]
    upstream, model = torch.randn(shape), partial(attend, linattn, DELTA)
    for name, backward in PASSES.items():
        call = as_pass(model, inputs, upstream, backward)
        exact = on_threads(
            1, as_pass(model, [x.double() for x in inputs], upstream.double(), backward)
        )
        calls = {count: partial(on_threads, count, call) for count in (1, 2)}
        for contender in calls.values():
            for actual, expected in zip(contender(), exact, strict=True):
                require_close("linattn", actual, expected, 2e-5)
        one, two = best_times(calls).values()
        yield [name, milliseconds(one), milliseconds(two), against(one / two, 1.3)]


def compare() -> None:
    shape = (1, 4096, 32, 64)
    print_table(
        f"RWKV-7 at B,T,H,D = {label(shape)}, ms", ["", "rwkv7", "kda", "time"], rwkv7_rows(shape)
    )
    shape = (1, 1, 65536, 128)
    print_table(
        f"The gated delta rule at B,H,T,D = {label(shape)}, ms",
        ["", "one thread", "two threads", "gain"],
        long_head_rows(shape),
    )
