"""Softmax attention over sinks and a window, with linear attention between them."""

import copy

import torch
from contract import F32, tokens

import linattn
from descriptions.arguments import attention_call
from descriptions.attention import ATTENTION
from descriptions.base import Operator


def weights(heads, device):
    """With these as linear_log_weight, both parts matter beside elu features."""
    return torch.linspace(-6, -3, heads).to(device)


def squares(x):
    """A feature map that changes K."""
    return torch.cat([x * x, x[..., :3].abs()], -1)


def used_state(inputs, lengths, **options):
    """The states after so many earlier tokens, one for each of `lengths`."""
    query, key, value = inputs
    shape = (len(lengths), value.size(1), max(lengths, default=0), key.size(3))
    heads = (query.size(1), key.size(1))
    sizes = {name: options[name] for name in ("window", "sinks", "feature_map") if name in options}
    # A module's parameters are on the device. All else is cheaper on the CPU.
    device = key.device if isinstance(sizes.get("feature_map"), torch.nn.Module) else "cpu"
    earlier = tokens(shape, device, key.dtype, heads=heads, value_dim=value.size(3))
    mask = (torch.arange(shape[2]) >= torch.tensor(lengths, dtype=int)[:, None]).to(device)
    with torch.no_grad():
        return linattn.reference.windowed_attention_with_state(
            *earlier, key_padding_mask=mask, **sizes
        )[1].to(key.device)


class Window(Operator):
    name = "window"
    schemas = ("windowed_attention", "windowed_attention_with_state", "windowed_decode_step")
    tokens = lowered = ("query", "key", "value")
    queries = ("query",)
    copied = ("state.key", "state.value", "state.length")
    time_axis = 2

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=2,
        shared=None,
        key_dim=8,
        value_dim=None,
        held=(9, 0, 2),
        weighted_heads=None,
        weight_dtype=F32,
        **options,
    ):
        """The state's rows have seen `held` tokens, in turn. `weighted_heads` is the length of a
        tensor as linear_log_weight."""
        size = (shape[0], heads, shape[1], key_dim)
        inputs = tokens(size, device, dtype, heads=shared, value_dim=value_dim)
        options = {"window": 3, "sinks": 2, "linear_log_weight": -2.0} | options
        if weighted_heads:
            options["linear_log_weight"] = weights(weighted_heads, device).to(weight_dtype)
        if isinstance(options.get("feature_map"), torch.nn.Module):
            options["feature_map"] = copy.deepcopy(options["feature_map"]).to(device)
        lengths = [held[n % len(held)] for n in range(shape[0] if rows is None else rows)]
        return attention_call(inputs, used_state(inputs, lengths, **options), **options)

    def vary(self, random):
        heads = random.choice([1, 2])
        return {name: random.choice([2, 8, 17, 40, 80]) for name in ("key_dim", "value_dim")} | {
            "heads": heads,
            "shared": (random.choice([1, heads, 2 * heads]), random.choice([1, heads])),
            "held": [random.randint(0, 100) for _ in range(4)],
            "window": random.choice([0, 1, 3, 17, 66]),
            "sinks": random.choice([0, 0, 1, 4, 20]),
            "feature_map": random.choice(["elu", "elu", None]),
            "linear_log_weight": -5.0,
            "weighted_heads": random.choice([None, heads]),
        }

    def in_order(self, inputs):
        return inputs["state"].in_order(inputs.get("sinks", 0))

    def decode(self, inputs):
        """Afterwards it puts the state in order, as the whole calls return theirs."""
        out, state = super().decode(inputs), inputs["state"]
        for field, ordered in zip(state, self.in_order(inputs), strict=True):
            field.copy_(ordered)
        return out

    def schema_arguments(self, inputs):
        given = super().schema_arguments(inputs) | self.per_token(inputs)
        if state := inputs.get("state"):
            given |= {"state_key": state.key, "state_value": state.value}
        if torch.is_tensor(given["linear_log_weight"]):
            given["head_log_weights"] = given.pop("linear_log_weight")
        return given

    def norm(self, name, norm_of, inputs, floor):
        norm = ATTENTION.norm(name, norm_of, inputs, floor)
        # The weight's gradient is one sum over all tokens, usually of this size.
        return max(norm, norm_of("dvalue") / 4) if name == "dlinear_log_weight" else norm


WINDOW = Window()


def check(inputs, state=False, *, floor=0, **options):
    """WINDOW.check on a query, key and value."""
    return WINDOW.check(attention_call(inputs, state, **options), floor=floor)


def check_decode(inputs, state, floor=0, **options):
    WINDOW.check_steps(attention_call(inputs, state, **options), floor)
