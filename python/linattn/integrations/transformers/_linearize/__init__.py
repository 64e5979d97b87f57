"""Windowed attention in a pretrained softmax model.

``converting`` gives each attention layer a ``hybrid.Hybrid``, and selects the attention function of
``calls``, which keeps its state in a ``cache.WindowLayer``. ``loading`` does the same for a saved
model. ``observing`` runs a model on its own softmax, for ``survey``, ``comparing`` and ``fitting``.
Those modules import transformers, so the public functions here import them only when they are
called.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from linattn.parity import Report

from .._version import require_transformers

_Model = TypeVar("_Model", bound=nn.Module)


def compare(
    model: nn.Module, input_ids: Tensor, *, attention_mask: Tensor | None = None, **options: Any
) -> Mapping[int, Report]:
    """Compare linear attention with the model's own softmax, for each layer and head.

    Each layer gets the queries, keys and values that it has under softmax, so errors do not add up.

    Args:
        input_ids: ``[rows, T]``.
        attention_mask: ``[rows, T]``, 0 for padding and 1 for a token.
        options: those of :func:`linattn.parity.compare`, such as ``window``, ``sinks`` and
            ``feature_map``. Without any, a linearized model measures its converted layers.

    Returns:
        A :class:`linattn.parity.Report` by layer index. Printed, it is a table of the errors.
    """
    require_transformers()
    from . import comparing

    return comparing.compare(model, input_ids, attention_mask, options)


def linearize(
    model: _Model,
    *,
    window: int = 64,
    sinks: int = 4,
    num_features: int = 64,
    softmax_layers: Iterable[int] = (),
) -> _Model:
    """Replace the model's softmax attention with :func:`linattn.windowed_attention`, in place.

    Until :func:`fit`, the linear part has no weight, so the model is the window with its sinks.

    Args:
        window: how many of the latest tokens keep their exact softmax weight.
        sinks: how many of a sequence's first tokens keep theirs.
        num_features: the size of the linear state for all other tokens. 0 leaves it out.
        softmax_layers: indices of layers that keep full attention and their growing cache. So does
            a layer whose own ``sliding_window`` is at most ``window``.

    Returns:
        The model, with a config of its own.

    Raises:
        ValueError: naming what cannot be converted. The model is then left as it was.
    """
    require_transformers()
    from . import converting

    converting.linearize(model, window, sinks, num_features, softmax_layers)
    return model


def fit(
    model: _Model,
    input_ids: Tensor,
    *,
    steps: int = 100,
    layer_steps: int | None = None,
    learning_rate: float = 0.01,
    label_weight: float = 0.5,
    seed: int = 0,
    progress: bool = True,
) -> _Model:
    """Train what :func:`linearize` added, and nothing else, to stand in for softmax.

    Each layer is fitted alone, to its own softmax output. Then all layers are fitted together, to
    the softmax model's predictions. A step takes one row. A later call continues from the fitted
    maps, and a call that fails or is interrupted leaves the model as it was.

    Args:
        input_ids: ``[rows, T]`` without padding, as long as the sequences that the model will see.
        steps: of all layers together. Each is a forward and a backward pass through the model.
        layer_steps: of each layer alone; by default three times ``steps``, less those that earlier
            calls have made.
        learning_rate: Adam's highest rate for all layers together. A layer alone gets thrice that.
        label_weight: the share, from 0 to 1, of the loss on the text's own next token. The rest is
            the divergence from softmax. Above 0, the model also adapts to this kind of text.
        seed: of the starting maps and the rows' order. Torch's global generator is not used.
        progress: whether to show progress bars on stderr.

    Returns:
        The model, with its ``training`` and ``requires_grad`` flags as they were.
    """
    require_transformers()
    from . import fitting

    recipe = fitting.Recipe(steps, layer_steps, learning_rate, label_weight, seed, progress)
    fitting.fit(model, input_ids, recipe)
    return model


def load(folder: str | os.PathLike[str], **options: Any) -> Any:
    """The linearized model that ``save_pretrained`` wrote to a folder or to a Hub repository.

    ``options`` go to ``from_pretrained``: ``dtype`` and ``device_map``, for example.
    """
    require_transformers()
    from . import loading

    return loading.load(folder, options)
