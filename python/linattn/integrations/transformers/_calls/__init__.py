"""Reads a call of a model or a layer: its arguments, cache, padding and documents."""
