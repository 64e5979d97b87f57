"""Each operator's random inputs, call, step and reference, in one convention.

Tokens are ``[B, T, ...]``. A call and a reference take ``(state, tokens, weights)`` and return the
output and the new state. A step takes the same, updates the state, and returns the output.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

import linattn
from linattn import models, reference

Tensors = dict[str, Tensor]
Call = Callable[..., tuple[Tensor, Any]]


class Draw(NamedTuple):
    """Random inputs. Gates and weights are float32 beside half precision."""

    dtype: torch.dtype
    batch: int
    length: int
    heads: int
    size: int

    def tokens(self, *shape: int) -> Tensor:
        """``[B, T, *shape]``, by default ``[B, T, H, D]``."""
        shape = shape or (self.heads, self.size)
        return torch.randn(self.batch, self.length, *shape).to(self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape).to(torch.promote_types(self.dtype, torch.float32))

    def rates(self, *shape: int) -> Tensor:
        """``[B, T, *shape]``, from 0 to 1."""
        return self.uniform(self.batch, self.length, *shape)

    def decays(self, *shape: int) -> Tensor:
        """Log decays that grow along the last axis, up to 1 a token. The first is so weak that a
        state keeps 1/e over the whole length, so a carry that is lost shows in all later tokens."""
        strengths = torch.logspace(math.log10(2 / self.length), 0, shape[-1])
        return self.rates(*shape) * -strengths


def state_parts(state: Any) -> list[Tensor]:
    """The tensors of a state, which is one tensor, a tuple of them or None."""
    return [state] if isinstance(state, Tensor) else list(state or [])


def map_state(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    """A state of the same type, with each of its tensors changed."""
    if isinstance(state, tuple):
        return type(state)(*map(change, state))
    return None if state is None else change(state)


def _floating_parts(state: Any) -> list[Tensor]:
    return [x for x in state_parts(state) if x.is_floating_point() and x.numel() > 0]


class Operator(NamedTuple):
    tokens: Tensors
    weights: Tensors
    call: Call
    step: Callable[..., Tensor] | None  # None if there is no state
    reference: Call
    decay: str | None = None  # the input whose gradient has a decay's bound
    state_tensors: Callable[[Any], list[Tensor]] = _floating_parts  # by which states compare


def _state_last(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Adapt ``function(*tokens, *weights, state, **options)`` to the convention."""
    return lambda state, tokens, weights, **more: function(
        *tokens.values(), *weights.values(), state, **options, **more
    )


def _heads_first(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Adapt a function of ``[B, H, T, D]`` tensors and a state to the convention."""

    def adapted(state: Any, tokens: Tensors, weights: Tensors, **more: Any) -> Any:
        transposed = {name: x.transpose(1, 2) for name, x in tokens.items()}
        result = function(state=state, **transposed, **weights, **options, **more)
        if isinstance(result, Tensor):
            return result.transpose(1, 2)
        return result[0].transpose(1, 2), result[1]

    return adapted


def _fla_call(function: Callable[..., Any], **options: Any) -> Call:
    """Adapt a function that has flash-linear-attention's arguments to the convention."""
    return lambda state, tokens, weights, **more: function(
        **tokens, **weights, initial_state=state, output_final_state=True, **options, **more
    )


def _named_model(name: str, **options: Any) -> tuple[Call, Callable[..., Tensor]]:
    """The call and the step of such a function in ``linattn.models``."""
    call, step = getattr(models, name), getattr(models, f"{name}_step")
    return _fla_call(call, **options), _state_last(step, **options)


def _mamba_call(function: Callable[..., Any]) -> Call:
    """Adapt a function that has Mamba's arguments to the convention."""
    return lambda state, tokens, weights, **more: function(
        **tokens,
        **weights,
        dt_softplus=True,
        initial_states=state,
        return_final_states=True,
        **more,
    )


def _mamba_step(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda state, tokens, weights, **more: function(
        **tokens, **weights, dt_softplus=True, state=state, **more
    )


def _gated_reference(
    state: Tensor | None, x: Tensors, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The reference of ``linear_attention`` as the named models use it, on q, k, v, g and beta."""
    x = {name: y if y.dim() == 1 else y.transpose(1, 2) for name, y in x.items()}
    out, final = reference.linear_attention_with_state(
        x["q"],
        x["k"],
        x["v"],
        None if state is None else (state, state[..., :0, 0]),
        feature_map="l2norm" if "beta" in x else "identity",
        normalize=False,
        scale=scale,
        log_decay=x["g"],
        beta=x.get("beta"),
    )
    return out.transpose(1, 2), final.kv


def _fla_reference(state: Any, x: Tensors, _: Tensors) -> tuple[Tensor, Tensor]:
    return _gated_reference(state, x, None)


def attention(draw: Draw, log_decay: Tensor | None = None, **options: Any) -> Operator:
    tokens = {"query": draw.tokens(), "key": draw.tokens(), "value": draw.tokens()}
    return Operator(
        tokens if log_decay is None else tokens | {"log_decay": log_decay},
        {},
        _heads_first(linattn.linear_attention_with_state, **options),
        _heads_first(linattn.decode_step, **options),
        _heads_first(reference.linear_attention_with_state, **options),
        decay="log_decay",
    )


def linear_attention(draw: Draw) -> Operator:
    return attention(draw)


def attention_with_token_decay(draw: Draw) -> Operator:
    return attention(draw, draw.decays(draw.heads))


def attention_with_channel_decay(draw: Draw) -> Operator:
    return attention(draw, draw.decays(draw.heads, draw.size))


def non_causal_attention(draw: Draw) -> Operator:
    """The query heads share one key and value head."""

    def stateless(function: Callable[..., Tensor]) -> Call:
        return _heads_first(lambda state, **tensors: (function(**tensors), None))

    key, value = draw.tokens(1, draw.size), draw.tokens(1, draw.size)
    tokens = {"query": draw.tokens(), "key": key, "value": value}
    call, plain = stateless(linattn.linear_attention), stateless(reference.linear_attention)
    return Operator(tokens, {}, call, None, plain)


def windowed_attention(draw: Draw) -> Operator:
    sinks = 4
    options = {"window": 64, "sinks": sinks, "linear_log_weight": -4.0}  # both parts weigh alike
    return attention(draw)._replace(
        call=_heads_first(linattn.windowed_attention_with_state, **options),
        step=_heads_first(linattn.windowed_decode_step, **options),
        reference=_heads_first(reference.windowed_attention_with_state, **options),
        state_tensors=lambda state: _floating_parts(state.in_order(sinks)),
    )


def retention(draw: Draw) -> Operator:
    def plain(state: Any, x: Tensors, _: Tensors) -> tuple[Tensor, Tensor]:
        gamma = 1 - 2 ** (-5 - torch.arange(draw.heads, dtype=torch.float64))
        return _gated_reference(state, x | {"g": gamma.log()}, None)

    tokens = {"q": draw.tokens(), "k": draw.tokens(), "v": draw.tokens()}
    return Operator(tokens, {}, *_named_model("retention"), plain)


def gla(draw: Draw) -> Operator:
    tokens = {"q": draw.tokens(), "k": draw.tokens(), "v": draw.tokens()}
    tokens["g"] = draw.decays(draw.heads, draw.size)
    return Operator(tokens, {}, *_named_model("gla"), _fla_reference, decay="g")


def _delta_rule(name: str, draw: Draw, g: Tensor) -> Operator:
    """The value heads share one query and key head. A write erases beta / K of the state, so beta
    is scaled down in a long call."""
    beta = draw.rates(draw.heads) * min(1, 4 * draw.size / draw.length)
    q, k = draw.tokens(1, draw.size), draw.tokens(1, draw.size)
    tokens = {"q": q, "k": k, "v": draw.tokens(), "g": g, "beta": beta}
    call, step = _named_model(name, use_qk_l2norm_in_kernel=True)
    return Operator(tokens, {}, call, step, _fla_reference, decay="g")


def gated_delta_rule(draw: Draw) -> Operator:
    return _delta_rule("gated_delta_rule", draw, draw.decays(draw.heads))


def kda(draw: Draw) -> Operator:
    return _delta_rule("kda", draw, draw.decays(draw.heads, draw.size))


def kda_on_raw_gates(draw: Draw) -> Operator:
    """The gates are a layer's projections. dt_bias makes the channels' decays weak to strong."""
    flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    options: dict[str, Any] = dict.fromkeys(flags, True)

    def step(state: Any, tokens: Tensors, weights: Tensors, **more: Any) -> Tensor:
        given: dict[str, Any] = tokens | weights
        return models.kda_step(**given, state=state, **options, **more)

    tokens = kda(draw).tokens | {"g": draw.tokens(), "beta": draw.tokens(draw.heads)}
    bias = draw.uniform(draw.heads * draw.size) * -math.log(draw.length)
    call, plain = _fla_call(models.kda, **options), _fla_call(reference.gated_delta_rule, **options)
    return Operator(tokens, {"dt_bias": bias}, call, step, plain, decay="g")


def gated_delta_product(draw: Draw) -> Operator:
    """Two writes a token. So that all inputs have T tokens, the writes are ``[B, T, 2, ...]``."""

    def on_writes(function: Callable[..., Any]) -> Callable[..., Any]:
        def adapted(state: Any, tokens: Tensors, weights: Tensors, **more: Any) -> Any:
            writes = {name: tokens[name].flatten(1, 2) for name in ("k", "v", "beta")}
            return function(state, tokens | writes, weights, **more)

        return adapted

    first, second = gated_delta_rule(draw).tokens, gated_delta_rule(draw).tokens
    tokens = first | {
        name: torch.stack([first[name], second[name]], 2) for name in ("k", "v", "beta")
    }
    options = {"num_householder": 2, "use_qk_l2norm_in_kernel": True}
    call, step = _named_model("gated_delta_product", **options)
    plain = _fla_call(reference.gated_delta_product, **options)
    return Operator(tokens, {}, on_writes(call), on_writes(step), on_writes(plain), decay="g")


def gdn2(draw: Draw) -> Operator:
    tokens = kda(draw).tokens
    tokens["b"] = tokens.pop("beta")[..., None] * draw.rates(draw.heads, draw.size)
    tokens["w"] = draw.rates(draw.heads, draw.size)
    plain = _fla_call(reference.gdn2, use_qk_l2norm_in_kernel=True)
    return Operator(
        tokens, {}, *_named_model("gdn2", use_qk_l2norm_in_kernel=True), plain, decay="g"
    )


def rwkv6(draw: Draw) -> Operator:
    tokens = {"r": draw.tokens(), "k": draw.tokens(), "v": draw.tokens()}
    tokens["w"] = draw.decays(draw.heads, draw.size)
    weights = {"u": draw.uniform(draw.heads, draw.size)}
    return Operator(tokens, weights, *_named_model("rwkv6"), _fla_call(reference.rwkv6), decay="w")


def rwkv7(draw: Draw) -> Operator:
    unit = normalize(draw.tokens(), dim=3)
    tokens = {"r": draw.tokens(), "k": draw.tokens(), "v": draw.tokens()}
    tokens |= {"w": draw.decays(draw.heads, draw.size), "a": -unit}
    tokens["b"] = (unit * draw.rates(draw.heads, draw.size)).to(draw.dtype)
    plain = _fla_call(reference.rwkv7)
    return Operator(tokens, {}, *_named_model("rwkv7"), plain, decay="w")


def ssd(draw: Draw) -> Operator:
    """Mamba-2's sizes: a state of 128 for each number of a head, and one group."""
    tokens = {"x": draw.tokens(), "dt": draw.tokens(draw.heads)}
    tokens |= {"B": draw.tokens(1, 128), "C": draw.tokens(1, 128), "z": draw.tokens()}
    weights = {"A": -0.02 * draw.uniform(draw.heads), "D": draw.uniform(draw.heads)}
    call, step = _mamba_call(models.ssd), _mamba_step(models.ssd_step)
    return Operator(tokens, weights, call, step, _mamba_call(reference.ssd), decay="A")


def mamba3(draw: Draw) -> Operator:
    tokens = {"q": draw.tokens(), "k": draw.tokens(), "v": draw.tokens()}
    tokens["g"] = draw.decays(draw.heads)
    tokens |= {"dt": draw.rates(draw.heads), "lam": draw.rates(draw.heads)}
    return Operator(tokens, {}, *_named_model("mamba3"), _fla_call(reference.mamba3), decay="g")


def mlstm(draw: Draw) -> Operator:
    """Queries and keys are not negative, as the bounds ask of a normalised call. The last head's
    input gate is so low that exp(-m) is its divisor."""
    tokens = {"q": draw.tokens().abs(), "k": draw.tokens().relu(), "v": draw.tokens()}
    tokens["i"] = draw.rates(draw.heads) + torch.linspace(3, -8, draw.heads)
    tokens["f"] = 4 * draw.rates(draw.heads) + 2
    return Operator(tokens, {}, *_named_model("mlstm"), _fla_call(reference.mlstm), decay="f")


def selective_scan(draw: Draw) -> Operator:
    """Mamba's sizes: a state of 16 for each channel, and one group."""
    tokens = {name: draw.tokens(draw.size) for name in ("x", "dt", "z")}
    tokens |= {"B": draw.tokens(1, 16), "C": draw.tokens(1, 16)}
    weights = {"A": -0.1 * draw.uniform(draw.size, 16), "D": draw.uniform(draw.size)}
    call, step = _mamba_call(models.selective_scan), _mamba_step(models.selective_scan_step)
    return Operator(tokens, weights, call, step, _mamba_call(reference.selective_scan), decay="A")


def gated_scan(draw: Draw) -> Operator:
    tokens = {"x": draw.tokens(draw.size), "g": draw.decays(draw.size)}
    plain = _fla_call(reference.gated_scan)
    return Operator(tokens, {}, *_named_model("gated_scan"), plain)


def rwkv4(draw: Draw) -> Operator:
    def sums(state: Tensor) -> list[Tensor]:
        """The numerator and the denominator, which make up for the rounding of their exponent."""
        return [state[:, :2] * state[:, 2:].exp()]

    tokens = {"k": draw.tokens(draw.size), "v": draw.tokens(draw.size)}
    weights = {"w": -0.1 * draw.uniform(draw.size), "u": draw.uniform(draw.size)}
    plain = _fla_call(reference.rwkv4)
    return Operator(tokens, weights, *_named_model("rwkv4"), plain, decay="w", state_tensors=sums)


def causal_conv1d(draw: Draw) -> Operator:
    return Operator(
        {"x": draw.tokens(draw.size)},
        {"weight": draw.uniform(draw.size, 4) - 0.5, "bias": draw.uniform(draw.size)},
        _state_last(linattn.causal_conv1d_with_state, activation="silu"),
        _state_last(linattn.causal_conv1d_step, activation="silu"),
        _state_last(reference.causal_conv1d_with_state, activation="silu"),
    )


def gated_rms_norm(draw: Draw) -> Operator:
    def stateless(function: Callable[..., Tensor]) -> Call:
        return lambda _, tokens, weights: (function(**tokens, **weights), None)

    tokens = {"x": draw.tokens(), "gate": draw.tokens()}
    call, plain = stateless(linattn.gated_rms_norm), stateless(reference.gated_rms_norm)
    return Operator(tokens, {"weight": draw.uniform(draw.size)}, call, None, plain)
