"""Attention layers."""

from linattn.nn._linear_attention import LinearAttention
from linattn.nn._multihead import MultiheadLinearAttention, convert
from linattn.nn._windowed_attention import WindowedAttention

__all__ = ["LinearAttention", "MultiheadLinearAttention", "WindowedAttention", "convert"]

for _name in __all__:  # pickled models refer to the public name
    globals()[_name].__module__ = __name__
