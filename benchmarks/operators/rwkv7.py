"""RWKV-7. On the CPU it stands beside KDA."""

from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import normalize

import linattn
from harness.bench import Bench, Shape
from harness.problem import PASSES
from harness.tables import Ratio, Rows, Table, grid, milliseconds
from operators._rules import KDA, USUAL_SHAPE, Case, Rule, interleaved, on_card, with_weak_decay


class LowRankRule(Rule):
    """Its gates are w, a and b."""

    def draw(
        self, shape: Shape, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> list[Tensor]:
        unit = normalize(torch.randn(shape, device=device), dim=3)
        low_rank = [x.to(dtype) for x in (-unit, unit * torch.rand_like(unit))]
        return super().draw(shape, device, dtype) + low_rank

    def attend(self, library: ModuleType, *inputs: Tensor, **packing: Tensor) -> Tensor:
        function = (linattn.models if library is linattn else library).rwkv7
        return function(*(x.transpose(1, 2) for x in inputs), **packing)[0].transpose(1, 2)

    def step(self, library: ModuleType, *inputs: Tensor, slots: Tensor | None = None) -> Tensor:
        r, k, v, w, a, b = (x.transpose(1, 2) for x in inputs[:6])
        if library is linattn.reference:
            return library.rwkv7(r, k, v, w, a, b, initial_state=inputs[6])[0].transpose(1, 2)
        return linattn.models.rwkv7_step(r, k, v, w, a, b, inputs[6], slots=slots).transpose(1, 2)


RWKV7 = LowRankRule("rwkv7", "identity", decay_dims=4)
CARD_CASES = [
    Case(RWKV7, USUAL_SHAPE),
    Case(RWKV7, (8, 32, 4096, 64)),
    with_weak_decay(RWKV7),
    Case(RWKV7, (64, 32, 1, 128)),
    Case(RWKV7, (1, 32, 4096, 64)),
]


def kda(*inputs: Tensor) -> Tensor:
    q, k, v, g, beta = (x.transpose(1, 2) for x in inputs)
    return linattn.models.kda(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0].transpose(1, 2)


def against_kda(bench: Bench, pass_name: str) -> Rows:
    shape, contenders = bench.shape((1, 32, 4096, 64), (1, 2, 64, 16)), {}
    for rule, function in ((RWKV7, None), (KDA, kda)):
        inputs = [interleaved(x) for x in replace(rule, decay=0.6).draw(shape)]
        contenders[rule.name] = rule.problem(inputs).contender(pass_name, function, 2e-5)
    mine, other = bench.time(contenders).values()
    yield {
        "": pass_name,
        "`rwkv7`": milliseconds(mine),
        "`kda`": milliseconds(other),
        "time": Ratio(mine / other, at_most=1.5),
    }


TABLES = [
    Table("kda", "cpu", "RWKV-7 at B,T,H,D = 1,4096,32,64, ms", against_kda, grid(PASSES)),
    Table("gpu", "cuda", "RWKV-7 at B,H,T,D", on_card, grid(CARD_CASES)),
]
