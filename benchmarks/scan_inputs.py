"""The diagonal scans as models call them, for the benchmarks of both devices."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

import linattn

STATE_SIZE = 16  # of Mamba-1


def draw(
    name: str, shape: tuple[int, int, int], device: str = "cpu", dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """The arguments of :func:`scan`, for shape B,T,C. The weights are float32."""

    def tokens(*last: int) -> Tensor:
        return torch.randn(*shape[:2], *last, device=device, dtype=dtype)

    channels = shape[2]
    x, gate = tokens(channels), tokens(channels)
    rate, bias = -torch.rand(channels, device=device), torch.randn(channels, device=device)
    if name == "gated_scan":
        return [x, -0.1 * gate.abs()]
    if name == "rwkv4":
        return [gate, x, rate, bias]
    A = rate[:, None] - torch.arange(STATE_SIZE, device=device)
    B, C = tokens(1, STATE_SIZE), tokens(1, STATE_SIZE)
    return [x, gate, A, B, C, torch.randn_like(bias), tokens(channels), bias - 4]


def draw_state(name: str, rows: int, channels: int, device: torch.device | str) -> Tensor:
    sizes = {"selective_scan": (channels, STATE_SIZE), "rwkv4": (3, channels)}
    return 1 + torch.rand(rows, *sizes.get(name, (channels,)), device=device)


def options_of(inputs: Sequence[Tensor]) -> dict[str, Tensor | bool]:
    """The keywords of the selective scan. The other scans have none."""
    if len(inputs) < 5:
        return {}
    return {"D": inputs[5], "z": inputs[6], "dt_bias": inputs[7], "dt_softplus": True}


def scan(library: ModuleType, name: str, *inputs: Tensor, state: Tensor | None = None) -> Tensor:
    """The output alone. ``library`` is ``linattn.models`` or ``linattn.reference``."""
    if name == "selective_scan":
        return library.selective_scan(*inputs[:5], initial_states=state, **options_of(inputs))
    return getattr(library, name)(*inputs, state)[0]


def step(name: str, inputs: Sequence[Tensor], state: Tensor, slots: Tensor | None) -> Tensor:
    function = getattr(linattn.models, f"{name}_step")
    return function(*inputs[:5], state, slots=slots, **options_of(inputs))
