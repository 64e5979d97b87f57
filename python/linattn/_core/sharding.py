"""The operators on DTensors. Importing this registers them.

Each dimension of the mesh splits one **axis** of a call, a capital letter of dimensions.py, or
none. Every tensor is brought to the placements that follow, and each rank runs the operator on its
own shards. torch's ``register_sharding`` would not do: it takes no plain tensors, and its rules see
one dimension of the mesh at a time, while shared heads must divide by all that split them.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from linattn._core.dimensions import DESCRIPTIONS, Description
from linattn._core.dtensors import replicated_like
from linattn._core.tables import Arguments, Table, as_tuple, bind, name_of, read_tables

Axes = list[str | None]  # for each dimension of the mesh


class _Shape(NamedTuple):
    """What decides how a tensor can be split."""

    layout: str
    sizes: tuple[int, ...]
    width: int  # the adjacent numbers of dimension H that belong to one head

    def units(self, axis: str | None) -> int | None:
        """Its sequences or heads. None if it has no such axis, or one head that all share."""
        if axis is None or axis not in self.layout:
            return None
        count = self.sizes[self.layout.index(axis)] // (self.width if axis == "H" else 1)
        return None if axis == "H" and count == 1 else count

    def placement(self, axis: str | None, *, is_gradient: bool = False) -> Placement:
        """A tensor that the ranks of an axis share gets a part of its gradient from each."""
        if axis is None or self.layout == ".":
            return Replicate()
        if self.units(axis) is None:
            return Partial() if is_gradient else Replicate()
        return Shard(self.layout.index(axis))


def _shapes(
    description: Description, arguments: Arguments, tensors: Arguments
) -> dict[str, _Shape]:
    widths = description.widths(arguments)
    return {
        name: _Shape(
            description.layout(name, x), x.shape, widths.get(name.removeprefix("grad_"), 1)
        )
        for name, x in tensors.items()
    }


def _can_split(shapes: list[_Shape], axis: str, parts: list[int]) -> bool:
    """Whether splitting the axis into each number of ``parts`` in turn leaves every rank some of
    it, and the same sequences or heads of each tensor."""
    if axis == "B" and any(shape.layout == "n" for shape in shapes):
        return False
    split = [(count, shape.width) for shape in shapes if (count := shape.units(axis)) is not None]
    if not split:
        return False
    if all(count > 0 and count % prod(parts) == 0 for count, _ in split):
        return True
    # Uneven shards, of the size of the first but for the last, match only between equal sizes.
    count, ranks = split[0][0], parts[-1]
    is_alike = len(parts) == 1 and all(other == (count, 1) for other in split)
    return is_alike and -(-count // ranks) * (ranks - 1) < count


def _choose_axes(
    mesh: DeviceMesh, shapes: dict[str, _Shape], given: dict[str, DTensor], written: list[str]
) -> Axes:
    """For each dimension of the mesh, the axis along which most of the given numbers are split
    already, of those that the call allows and that leave the ``written`` tensors where they are."""
    axes: Axes = []
    for dim in range(mesh.ndim):
        numbers: dict[str, int] = {}
        for name, x in given.items():
            if type(placement := x.placements[dim]) is Shard:
                axis = shapes[name].layout[placement.dim]
                numbers[axis] = numbers.get(axis, 0) + x.numel()
        allowed = []
        for axis in filter(str.isupper, numbers):
            parts = [mesh.size(d) for d, other in enumerate([*axes, axis]) if other == axis]
            stay = all(given[x].placements[dim] == shapes[x].placement(axis) for x in written)
            if stay and _can_split(list(shapes.values()), axis, parts):
                allowed.append(axis)
        axes.append(max(allowed, key=numbers.__getitem__, default=None))
    for name in written:
        if given[name].placements != tuple(shapes[name].placement(axis) for axis in axes):
            raise ValueError(
                f"linattn: {name} is updated in place, but this step cannot be split as it is, "
                f"{given[name].placements}. All of a state must be split alike, by head or by row. "
                "Shared heads must divide by the ranks, and slots or cu_seqlens rule out rows"
            )
    return axes


def _shard_of(x: DTensor, shape: _Shape, axes: Axes, *, is_gradient: bool) -> Tensor:
    """This rank's part of an argument.

    The gradient of a result that several ranks have computed must count once. So unless it is a
    partial sum already, each of them takes an equal share.
    """
    wanted, sharers = [shape.placement(axis, is_gradient=is_gradient) for axis in axes], 1
    for dim, placement in enumerate(wanted):
        if placement.is_partial() and x.placements[dim] != placement:
            wanted[dim], sharers = Replicate(), sharers * x.device_mesh.size(dim)
    if tuple(wanted) != x.placements:
        x = cast(DTensor, x.detach()).redistribute(placements=wanted)
    return x.to_local() if sharers == 1 else x.to_local() / sharers


def _assemble(
    shard: Tensor, mesh: DeviceMesh, placements: list[Placement], whole: Tensor
) -> DTensor:
    """A result with the sizes of ``whole``. Its dimensions lie in the shard's order, so that each
    view which the DTensor allows is possible on the shard."""
    strides, step = [1] * whole.dim(), 1
    for dim in reversed(shard.dim_order()):
        strides[dim], step = step, step * torch.sym_max(whole.size(dim), 1)
    return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=tuple(strides))


def _check_distribution(
    tensors: Arguments, mesh: DeviceMesh, written: list[str], *, is_differentiated: bool
) -> None:
    """Refuse other meshes, and the plain tensors that cannot just count as replicated."""
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise ValueError(
                    f"linattn: all DTensors must be on one mesh, {mesh}, but {name} is on "
                    f"{x.device_mesh}"
                )
        elif name in written or (is_differentiated and x.requires_grad):
            reason = "is updated in place" if name in written else "needs a gradient"
            raise TypeError(f"linattn: beside DTensors, {name} must be one too, since it {reason}")


@torch.no_grad()  # autograd has seen the call already
def _run(table: Table, _: type, op: Any, types: Any, values: Any, named: Arguments) -> Any:
    """Any form of the operator, on arguments of which at least one is a DTensor."""
    description = DESCRIPTIONS[name_of(table.plain)]
    arguments = bind(op, values) | named
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    like = next(x for x in tensors.values() if isinstance(x, DTensor))
    mesh = like.device_mesh

    def call(change: Callable[[str, Tensor], Tensor]) -> dict[str, Tensor]:
        changed = arguments | {name: change(name, x) for name, x in tensors.items()}
        return dict(zip(table.result_names(op), as_tuple(op(*changed.values())), strict=False))

    # On the meta device, every rank refuses a wrong call alike, and names the whole shapes.
    wholes = call(lambda _, x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    written = [row.name for row in table.arguments if row.is_state and op is table.step]
    _check_distribution(tensors, mesh, written, is_differentiated=op is table.forward)
    shapes = _shapes(description, arguments, tensors)
    # The table's arguments alone decide, so that the backward call is split as the forward was.
    names = [row.name for row in table.arguments if isinstance(tensors.get(row.name), DTensor)]
    axes = _choose_axes(mesh, shapes, {name: arguments[name] for name in names}, written)

    def shard(name: str, x: Tensor) -> Tensor:
        is_gradient = name.startswith("grad_")
        return _shard_of(replicated_like(x, like), shapes[name], axes, is_gradient=is_gradient)

    if mesh.get_coordinate() is None:  # this rank is outside the mesh, and holds empty shards
        shards = {name: x.new_empty(0, device=like.device) for name, x in wholes.items()}
    else:
        shards = call(shard)
    torch.autograd.graph.increment_version([tensors[name] for name in written])
    results = []
    for name, shape in _shapes(description, arguments, wholes).items():
        placements = [shape.placement(axis, is_gradient=op is table.backward) for axis in axes]
        results.append(_assemble(shards[name], mesh, placements, wholes[name]))
    return results[0] if len(results) == 1 else tuple(results)


def _register() -> torch.library.Library:
    library = torch.library.Library("linattn", "FRAGMENT")
    for table in read_tables("linattn"):
        for op in table.forms():
            torch.library.register_torch_dispatch(op, DTensor, partial(_run, table), lib=library)
    return library


_registrations = _register()
