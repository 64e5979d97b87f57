"""xLSTM, on ``models.mlstm``.

``blocks`` has the recurrence and the modules around it. ``model`` has the backbone and the head,
and ``cache`` their cache. Those two import the modelling file, so they are loaded on demand.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from ...family import Family
from . import blocks


def _model_members(original: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    from .model import members

    return members(original)


# If the xlstm package is installed, transformers builds its blocks from that one's modules.
_PACKAGE = "xlstm.xlstm_large"
_LAYERS = ("xLSTMLayer", f"{_PACKAGE}.model.mLSTMLayer")
_BACKENDS = ("xLSTMBackend", "mlstm_kernels.torch.backend_module.mLSTMBackend")
_RMS_NORMS = ("xLSTMRMSNorm", f"{_PACKAGE}.components.RMSNorm")
_HEAD_NORMS = ("xLSTMMultiHeadLayerNorm", f"{_PACKAGE}.components.MultiHeadLayerNorm")

FAMILY = Family(
    layers={"xLSTMBlock": blocks.block},
    parts=dict.fromkeys(_LAYERS, blocks.mlstm_layer) | dict.fromkeys(_BACKENDS, blocks.backend),
    norms=dict.fromkeys(_RMS_NORMS, blocks.rms_norm) | dict.fromkeys(_HEAD_NORMS, blocks.head_norm),
    checks=dict.fromkeys(_LAYERS, blocks.check_layer)
    | dict.fromkeys(_BACKENDS, blocks.check_backend),
    models=dict.fromkeys(("xLSTMModel", "xLSTMForCausalLM"), _model_members),
)
