"""Export to ONNX. It needs the ``onnx`` extra, which is imported only by :func:`translations`."""

from collections.abc import Callable
from typing import Any

__all__ = ["translations"]


def translations() -> dict[Any, Callable[..., Any]]:
    """A ``custom_translation_table`` for ``torch.onnx.export(..., opset_version=27)``.

    Attention with all its gates, ``ssd``, ``gated_scan`` and ``selective_scan`` become the standard
    ``LinearAttention``, and the short convolution becomes ``CausalConvWithState``. What those
    cannot express fails the export with an error that names it.
    """
    from linattn.onnx._table import make_table

    return make_table()
