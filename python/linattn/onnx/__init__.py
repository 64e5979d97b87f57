"""Export to ONNX. It needs the ``onnx`` extra, which is imported only by :func:`translations`."""

from collections.abc import Callable
from typing import Any, Literal

__all__ = ["translations"]


def translations(*, runtime: Literal["onnxruntime"] | None = None) -> dict[Any, Callable[..., Any]]:
    """A ``custom_translation_table`` for ``torch.onnx.export(..., opset_version=27)``.

    Attention with all its gates, ``ssd``, ``gated_scan`` and ``selective_scan`` become the standard
    ``LinearAttention``, and the short convolution becomes ``CausalConvWithState``. What those
    cannot express fails the export with an error that names it.

    Args:
        runtime: ``"onnxruntime"`` writes that runtime's own ``com.microsoft.LinearAttention``, for
            which it has a kernel, and the convolution in the form that it runs fastest. The file
            then runs nowhere else.
    """
    if runtime not in (None, "onnxruntime"):
        raise ValueError(f"linattn: runtime must be None or 'onnxruntime', got {runtime!r}")
    from linattn.onnx._table import make_table

    return make_table(runtime)
