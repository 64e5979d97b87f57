"""A file for each family of models, and the one table that joins their entries."""

from ..family import Family
from . import delta, mamba, mamba2, minimax, norms, recurrent_gemma, rwkv, xlstm, zamba

_FILES = (delta, mamba, mamba2, minimax, norms, recurrent_gemma, rwkv, xlstm, zamba)

TABLE = Family._make(
    {name: entry for entries in field for name, entry in entries.items()}
    for field in zip(*(x.FAMILY for x in _FILES), strict=True)
)
