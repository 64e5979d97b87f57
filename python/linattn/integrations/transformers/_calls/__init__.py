"""The one reading of a call of a model or a layer, which ``accelerate`` and ``linearize`` share.

``layout.read_call`` turns every form of mask and of mark into a ``Layout`` that all layers use, so
that each row and each document gets the result that it would get alone. Or it refuses the call.
"""
