"""Attention layers."""

from linattn.nn._linear_attention import LinearAttention
from linattn.nn._multihead import MultiheadLinearAttention, convert

__all__ = ["LinearAttention", "MultiheadLinearAttention", "convert"]

for _name in __all__:  # pickled models refer to the public name
    globals()[_name].__module__ = __name__
