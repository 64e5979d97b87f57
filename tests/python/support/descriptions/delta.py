"""Gated DeltaNet and KDA, whose operator also serves RetNet and GLA. Their gates are raw."""

import torch
from contract import F32, FLOAT32_DECAY_GRAD

from descriptions.arguments import without
from descriptions.base import NamedModel


class Delta(NamedModel):
    name = "gated_delta_rule"
    schemas = ("gated_attention", "gated_attention_with_state", "gated_attention_step")
    tokens = ("q", "k", "v", "g", "beta")
    lowered = ("v", "q", "k")

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=4,
        key_heads=2,
        query_heads=None,
        key_dim=16,
        value_dim=8,
        per_channel=False,
        wide=(),
        absent=(),
        **options,
    ):
        """`wide` names gates in float32, and `absent` leaves weights out."""
        decays = (heads, key_dim) if per_channel else (heads,)
        drawn = {"q": torch.randn(*shape, query_heads or key_heads, key_dim)}
        drawn |= {"k": torch.randn(*shape, key_heads, key_dim)}
        drawn |= {"v": torch.randn(*shape, heads, value_dim)}
        drawn |= {"g": torch.randn(*shape, *decays), "beta": torch.randn(*shape, heads)}
        drawn |= {"A_log": -torch.rand(heads), "dt_bias": torch.randn(decays).flatten() - 3}
        drawn["state"] = torch.randn(shape[0] if rows is None else rows, heads, key_dim, value_dim)
        flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
        tensors = self.in_dtypes(without(drawn, *absent), device, dtype, *wide)
        return tensors | dict.fromkeys(flags, True) | options

    def step(self, inputs):
        return self.library.gated_delta_rule_step(**inputs)

    def vary(self, random):
        key_heads = random.choice([1, 2])
        heads = key_heads * random.choice([2, 3])
        return {
            "heads": heads,
            "key_heads": key_heads,
            "query_heads": random.choice([key_heads, key_heads, 2 * heads]),
            "key_dim": random.choice([4, 7, 16, 40]),
            "value_dim": random.choice([3, 16, 40]),
            "per_channel": random.random() < 0.5,
            "wide": [name for name in ("g", "beta") if random.random() < 0.3],
            "absent": [name for name in ("A_log", "dt_bias") if random.random() < 0.2],
            "lower_bound": random.choice([None, None, -1.0]),
            "allow_neg_eigval": random.random() < 0.3,
        }

    def bound(self, name, result, dtype):
        rank = {"dg": result.dim(), "dA_log": 1, "ddt_bias": 1}.get(name)
        if rank is not None and dtype == F32:
            return FLOAT32_DECAY_GRAD[rank]
        return super().bound(name, result, dtype)

    def norm(self, name, norm_of, inputs, floor):
        """A weight's gradient sums all tokens' shares, and may be near 0 by chance. The gates' own
        gradient has about the usual size of such a sum."""
        is_weight = name in ("dA_log", "ddt_bias") and self.dtype(inputs).itemsize == 2
        return max(floor, norm_of(name), norm_of("dg") if is_weight else 0)


class DeltaProduct(Delta):
    """Its k, v and beta are drawn as [B, T, writes, ...], so that all inputs have T tokens."""

    name = "gated_delta_product"
    written = ("k", "v", "beta")

    def draw(self, device, shape, dtype=F32, *, writes=3, **sizes):
        each = [Delta.draw(self, device, shape, dtype, **sizes) for _ in range(writes)]
        return each[0] | {name: torch.stack([x[name] for x in each], 2) for name in self.written}

    def flattened(self, inputs):
        writes = {name: inputs[name].flatten(1, 2) for name in self.written}
        return inputs | writes | {"num_householder": inputs["k"].size(2)}

    def call(self, inputs, library=None):
        return super().call(self.flattened(inputs), library)

    def step(self, inputs):
        return self.library.gated_delta_product_step(**self.flattened(inputs))


class Gdn2(Delta):
    name = "gdn2"
    tokens = ("q", "k", "v", "g", "b", "w")

    def draw(self, device, shape, dtype=F32, **sizes):
        drawn = super().draw(device, shape, dtype, per_channel=True, **sizes)
        gates = {"b": torch.rand_like(drawn["g"]), "w": torch.rand_like(drawn["v"])}
        return without(drawn, "beta", "use_beta_sigmoid_in_kernel") | gates

    def step(self, inputs):
        return self.library.gdn2_step(**inputs)


DELTA = Delta()
# Python composes these from other operators, so they are not in OPERATORS.
DELTA_PRODUCT, GDN2 = DeltaProduct(), Gdn2()
