"""linattn inside other libraries. Each module here needs its library only when it is used."""

from linattn.integrations import transformers

__all__ = ["transformers"]
