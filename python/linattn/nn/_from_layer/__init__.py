"""Makes a block from another package's layer, without importing that package.

``source`` reads the layer's parts, and refuses those that are more than their weights. ``delta``
and ``mamba2`` know where each layer keeps its weights and options.
"""

import copy

import torch
from torch import Tensor, nn

from linattn.nn._gated_delta_net import GatedDeltaNet
from linattn.nn._mamba2 import Mamba2

from . import delta, mamba2
from .source import Recipe, Source, find_class

_READERS = delta.READERS | mamba2.READERS
_TRIAL_SHAPE = (2, 70)  # longer than one of the other packages' chunks


def from_layer(layer: nn.Module) -> GatedDeltaNet | Mamba2:
    """The block that computes the same function as another package's layer.

    Args:
        layer: a Gated DeltaNet, KDA or Mamba-2 layer of ``transformers`` or
            flash-linear-attention, or mamba_ssm's ``Mamba2``. It is left as it was.

    Returns:
        A block with the layer's options and training mode, and with copies of its weights that
        keep their device, dtype and ``requires_grad``. Those that every block holds in float32
        are widened.

    Raises:
        TypeError: if it is no such layer.
        ValueError: if the block cannot honour one of its options or parts, such as an adapter, a
            quantised projection or a hook. The message names it.
    """
    kind = find_class(layer, _READERS) if isinstance(layer, nn.Module) else None
    if kind is None or kind.__module__.startswith("linattn."):
        given = type(layer)
        raise TypeError(
            "linattn: from_layer takes one Gated DeltaNet, KDA or Mamba-2 layer of transformers, "
            f"flash-linear-attention or mamba_ssm, got {given.__module__}.{given.__qualname__}"
        )
    # In grad mode, slicing and joining the weights passes their requires_grad on.
    with torch.inference_mode(False), torch.enable_grad():
        source = Source(layer, kind)
        recipe = _READERS[kind.__name__](source)
        source.check_all_is_read()
        block = _build(source, recipe).train(layer.training)
        if source.copied_classes:
            _compare(source, block)
    return block


def _build(source: Source, recipe: Recipe) -> GatedDeltaNet | Mamba2:
    """The recipe's block. It is made on the meta device, which draws no random numbers."""
    dtype = recipe.weights["out_proj.weight"].dtype
    block = recipe.kind(**recipe.options, device="meta", dtype=dtype)
    for name, empty in list(block.named_parameters()):
        weight = recipe.weights[name]
        if weight.shape != empty.shape:
            source.refuse(
                f"its sizes need a {name} of shape {list(empty.shape)}, "
                f"but its weights give {list(weight.shape)}"
            )
        wide = torch.promote_types(weight.dtype, empty.dtype)
        data = weight.detach().to(wide, copy=True, memory_format=torch.contiguous_format)
        owner, _, key = name.rpartition(".")
        block.get_submodule(owner).register_parameter(key, nn.Parameter(data, weight.requires_grad))
    return block


@torch.no_grad()
def _compare(source: Source, block: GatedDeltaNet | Mamba2) -> None:
    """Run the layer and the block on the same tokens, and refuse the layer if they differ.

    A copy of a known class may have been edited, so its name does not tell what it computes.
    """
    reason = f"{', '.join(source.copied_classes)} is a copy of a known class"
    device, generator = block.A_log.device, torch.Generator().manual_seed(0)
    if device.type == "meta":
        source.refuse(f"{reason}, and has no weights to run a comparison with")
    x = torch.randn(*_TRIAL_SHAPE, block.embed_dim, generator=generator, device="cpu")
    x = x.to(device, torch.float32)

    def run(module: nn.Module) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            out = copy.deepcopy(module).float().eval()(x)
        return out if isinstance(out, Tensor) else out[0]

    try:
        expected = run(source.layer)
    except Exception as error:
        source.refuse(f"{reason}, and running it for a comparison raised {error!r}")
    difference = float((run(block) - expected).norm() / expected.norm().clamp(min=1e-30))
    if not difference <= (1e-3 if x.is_cpu else 1e-2):  # Triton's kernels multiply in TF32
        source.refuse(f"{reason}, and its output differs by {difference:.2%}")
