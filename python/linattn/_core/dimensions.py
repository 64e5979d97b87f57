"""What the dimensions of each operator's tensors mean. sharding.py and flops.py derive their rules
from this and from the operators' tables.

A **layout** has a letter for each dimension of a tensor. Ranks may split the capital ones:

    B   the batch, or a state's rows
    H   heads, groups of heads, or channels; a tensor may have fewer than another, and shares them
    *   any number of leading dimensions, all independent
    t   tokens
    n   sequences of a vector that names any rows or tokens, so that the batch cannot be split
    .   a size that no rule needs

The other letters name sizes in ``products``. A tensor with several forms has a layout for each
rank, separated by spaces. A gradient has the layout of its tensor.
"""

from collections.abc import Callable
from string import ascii_uppercase
from typing import NamedTuple

import torch
from torch import Tensor

from linattn._core.tables import Arguments


def _nothing(_: Arguments) -> dict[str, int]:
    return {}


class Description(NamedTuple):
    layouts: dict[str, str]  # of the tensor arguments and the results, by name
    # The forward pass's multiply-adds. ("out", "kv") is k·v for each token and head of `out`, and
    # none in a call without that tensor.
    products: list[tuple[str, str]]
    sizes: Callable[[Arguments], dict[str, int]] = _nothing  # letters that no tensor shows
    # For the tensors whose dimension H has several adjacent numbers for each head, how many.
    widths: Callable[[Arguments], dict[str, int]] = _nothing

    def layout(self, name: str, x: Tensor) -> str:
        """A letter for each of x's dimensions."""
        forms = (SEQUENCES | self.layouts)[name.removeprefix("grad_")]
        if x.shape == (0,):  # a result that the call does not have
            return "."
        leading = ascii_uppercase.replace("H", "")[1 : x.dim()]
        return next(form for form in forms.replace("*", leading).split() if len(form) == x.dim())


def _window_sizes(arguments: Arguments) -> dict[str, int]:
    """w counts the keys of a query's softmax, and f the features of the linear part."""
    keys = arguments["sinks"] + arguments["window"]
    query, features = arguments["query"], arguments["query_features"]
    count = (query if features is None else features).size(3)
    return {
        "w": torch.sym_min(keys, query.size(2)) if arguments.get("kv") is None else keys,
        "f": 0 if arguments["feature_map"] is None else count,
    }


def _bias_width(arguments: Arguments) -> dict[str, int]:
    """With a decay per channel, ``dt_bias`` is ``[H·K]``."""
    g = arguments["g"]
    return {"dt_bias": g.size(3)} if g is not None and g.dim() == 4 else {}


def _group_widths(arguments: Arguments) -> dict[str, int]:
    """The norm's heads are its groups of channels."""
    size = arguments["group_size"] or arguments["x"].size(-1) or 1
    return dict.fromkeys(("x", "gate", "weight", "out"), size)


def _each(layout: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), layout)


#: The layouts of the arguments that mean the same in every operator.
SEQUENCES = (
    {"key_padding_mask": "Bt"}
    | _each("B", "accepted snapshot_at")
    | _each("n", "cu_seqlens slots read_slots snapshot_slots")
)
_HEADS_FIRST = _each("BHtk", "query key") | _each("BHtv", "value out") | {"kv": "BH..", "z": "BH."}
_TOKENS_FIRST = _each("BtHk", "q r k") | _each("BtHv", "v out") | {"state": "BH..", "saved": "BH."}
_WRITE_AND_READ = [("v", "kv"), ("out", "kv")]

#: By the name of the plain operator.
DESCRIPTIONS = {
    "linear_attention": Description(
        _HEADS_FIRST | {"log_decay": "H BHt BHtk", "beta": "BHt", "centre": "BH."},
        [("value", "kv"), ("out", "kv"), ("beta", "kv")],
    ),
    "gated_attention": Description(
        _TOKENS_FIRST | {"g": "H BtH BtHk", "beta": "BtH"} | _each("H", "A_log dt_bias"),
        [*_WRITE_AND_READ, ("beta", "kv")],
        widths=_bias_width,
    ),
    "weighted_attention": Description(
        _TOKENS_FIRST | _each("BtH", "g weight own_weight divisor"), _WRITE_AND_READ
    ),
    "rwkv6": Description(_TOKENS_FIRST | {"w": "BtHk", "u": "Hk"}, _WRITE_AND_READ),
    "rwkv7": Description(
        _TOKENS_FIRST | _each("BtHk", "w a b"), [*_WRITE_AND_READ, ("a", "kv"), ("b", "kv")]
    ),
    "ssd": Description(
        _each("BtHv", "x z out")
        | _each("BtHk", "B C")
        | _each("H", "A dt_bias")
        | {"dt": "BtH", "D": "H Hv", "state": "BH..", "saved": "BH."},
        [("x", "kv"), ("out", "kv")],
    ),
    "windowed_attention": Description(
        _HEADS_FIRST
        | _each("BH..", "state_key state_value query_features key_features state_key_features")
        | _each("BH..", "near far mixes")
        | {"length": "B", "head_log_weights": "H"},
        [("out", "wk"), ("out", "wv"), ("value", "fv"), ("out", "fv")],
        sizes=_window_sizes,
    ),
    "selective_scan": Description(
        _each("BtH", "x dt z out")
        | _each("BtHs", "B C")
        | _each("H", "D dt_bias")
        | _each("BHs", "state final_state")
        | {"A": "Hs"},
        [("x", "s"), ("out", "s")],
    ),
    "gated_scan": Description(
        _each("BtH", "x g out") | _each("BH", "state final_state"), [("x", "")]
    ),
    "rwkv4": Description(
        _each("BtH", "k v out") | _each("H", "w u") | _each("B.H", "state final_state"),
        [("v", "s"), ("out", "s")],
        sizes=lambda _: {"s": 2},  # the numerator and the denominator
    ),
    "mlstm_gates": Description(
        _each("BtH", "i f m g weight") | _each("BH", "state final_state"), []
    ),
    "mlstm_divisor": Description(_each("BtH", "denominator m out"), []),
    "causal_conv1d": Description(
        _each("BtH", "x out") | {"weight": "Hw", "bias": "H", "state": "BH."}, [("out", "w")]
    ),
    "gated_rms_norm": Description(
        _each("*H", "x gate out") | {"weight": "H"}, [("x", "")], widths=_group_widths
    ),
}
