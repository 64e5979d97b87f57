"""Attention layers."""

from linattn.nn._linear_attention import LinearAttention

__all__ = ["LinearAttention"]

for _name in __all__:  # pickled models refer to the public name
    globals()[_name].__module__ = __name__
