"""Saves a TorchScript layer for run_saved.cpp, with an input and the output that it gives here."""

import argparse

import torch

import linattn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
path = parser.parse_args().path

layer = linattn.nn.LinearAttention(32, 4, is_causal=True)
x = torch.randn(2, 20, 32)
layer.register_buffer("example_input", x)
layer.register_buffer("example_output", layer(x).detach())
torch.jit.script(layer).save(path)
