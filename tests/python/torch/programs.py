"""Scripted and exported programs, after saving and loading them."""

import io

import torch
from contract import script


def saved_and_loaded(thing, save, load):
    file = io.BytesIO()
    save(thing, file)
    return load(io.BytesIO(file.getvalue()))


def scripted(module):
    return saved_and_loaded(script(module), torch.jit.save, torch.jit.load)


def exported(module, example, **options):
    program = torch.export.export(module, example, **options)
    return saved_and_loaded(program, torch.export.save, torch.export.load)
