"""Windowed attention in a pretrained softmax model. Importing these modules imports transformers.

``converting`` gives each attention layer a ``hybrid.Hybrid``, and selects the attention function of
``calls``, which keeps its state in a ``cache.WindowLayer``. ``observing`` runs a model on its own
softmax, for ``converting``, ``comparing`` and ``fitting``.
"""
