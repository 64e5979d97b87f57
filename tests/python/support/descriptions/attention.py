"""Linear attention, plain or with one of RULES."""

import batched_reference
from contract import F32, FLOAT32_DECAY_GRAD, GATES, RULES, gates, random_state, tokens

from descriptions.arguments import attention_call, without
from descriptions.base import Operator, ones_upstream


class Attention(Operator):
    name = "attention"
    schemas = ("linear_attention", "linear_attention_with_state", "decode_step")
    tokens = ("query", "key", "value", *GATES)
    lowered = ("query", "key", "value")
    queries = ("query",)
    time_axis = 2
    reference = batched_reference

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=2,
        shared=None,
        key_dim=16,
        value_dim=None,
        rule="plain",
        values_first=False,
    ):
        """`shared` is (Hq, Hk). `values_first` stores the state with V before K."""
        size = (shape[0], heads, shape[1], key_dim)
        inputs = tokens(size, device, dtype, heads=shared, value_dim=value_dim)
        options = gates(rule, inputs)
        state = random_state(*inputs[1:], rows=rows, normalize="beta" not in options)
        if values_first:
            state = state._replace(kv=state.kv.mT.contiguous().mT)
        return attention_call(inputs, state, is_causal=True, **options)

    def call(self, inputs, library=None):
        return super().call(without(inputs, "is_causal") if "state" in inputs else inputs, library)

    def step(self, inputs):
        return super().step(without(inputs, "is_causal"))

    def vary(self, random):
        sizes = {name: random.choice([2, 16, 40]) for name in ("key_dim", "value_dim")}
        return sizes | {"rule": random.choice(["plain", *RULES])}

    def bound(self, name, result, dtype):
        if (name, dtype) == ("dlog_decay", F32):
            return FLOAT32_DECAY_GRAD[result.dim()]
        return super().bound(name, result, dtype)

    def norm(self, name, norm_of, inputs, floor):
        if floor:
            return max(floor, norm_of(name), norm_of("dvalue") * name.startswith("d"))
        return norm_of(name)


ATTENTION = Attention()


def cancelling(name, norm_of, *_):
    """For a dquery and dkey that vanish, whose errors are measured against dvalue."""
    return norm_of("dvalue" if name in ("dquery", "dkey") else name)


def check(inputs, state=False, *, ones=False, cancels=False, floor=0, **options):
    """ATTENTION.check on a query, key and value. `ones` makes the upstream gradient all ones."""
    return ATTENTION.check(
        attention_call(inputs, state, **options),
        upstream=ones_upstream if ones else None,
        floor=floor,
        norm=cancelling if cancels else None,
    )


def check_decode(inputs, state, floor=0, **options):
    ATTENTION.check_steps(attention_call(inputs, state, **options), floor)


def decode(inputs, state, **options):
    return ATTENTION.decode(attention_call(inputs, state, **options))
