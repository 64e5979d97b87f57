"""The operators on DTensors. Importing this registers them.

Each dimension of the mesh splits one **axis** of a call, a capital letter of dimensions.py, or
none. Every tensor is brought to the placements that follow, and each rank runs the operator on its
own shards. torch's ``register_sharding`` would not do: it takes no plain tensors, and its rules see
one dimension of the mesh at a time, while shared heads must divide by all that split them.
"""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from linattn._core.dimensions import DESCRIPTIONS, Description
from linattn._core.dtensors import replicated_like
from linattn._core.tables import Arguments, Table, as_tuple, bind, name_of, read_tables

Axes = list[str | None]  # for each dimension of the mesh


class _Shape(NamedTuple):
    """What decides how a tensor can be split."""

    layout: str
    sizes: tuple[int, ...]
    width: int  # the adjacent numbers of dimension H that belong to one head

    def count(self, axis: str | None) -> int | None:
        """Its sequences or heads. None if it has no such axis, or one head that all share."""
        if axis is None or axis not in self.layout:
            return None
        count = self.sizes[self.layout.index(axis)] // (self.width if axis == "H" else 1)
        return None if axis == "H" and count == 1 else count

    def placement(self, axis: str | None, *, is_gradient: bool = False) -> Placement:
        """A tensor that the ranks of an axis share gets a part of its gradient from each."""
        if axis is None or self.layout == ".":
            return Replicate()
        if self.count(axis) is None:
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
    split = [(count, shape.width) for shape in shapes if (count := shape.count(axis)) is not None]
    if not split:
        return False
    if all(count > 0 and count % prod(parts) == 0 for count, _ in split):
        return True
    # Uneven shards, of the size of the first but for the last, match only between equal sizes.
    count, ranks = split[0][0], parts[-1]
    is_alike = len(parts) == 1 and all(other == (count, 1) for other in split)
    return is_alike and -(-count // ranks) * (ranks - 1) < count


def _choose_axes(mesh: DeviceMesh, shapes: dict[str, _Shape], placed: dict[str, DTensor]) -> Axes:
    """For each dimension of the mesh, the axis along which most numbers of ``placed`` are split
    already, of those that the call allows."""
    axes: Axes = []
    for dim in range(mesh.ndim):
        numbers: dict[str, int] = {}
        for name, x in placed.items():
            if type(placement := x.placements[dim]) is Shard:
                axis = shapes[name].layout[placement.dim]
                numbers[axis] = numbers.get(axis, 0) + x.numel()
        allowed = []
        for axis in filter(str.isupper, numbers):
            parts = [mesh.size(d) for d, other in enumerate([*axes, axis]) if other == axis]
            if _can_split(list(shapes.values()), axis, parts):
                allowed.append(axis)
        axes.append(max(allowed, key=numbers.__getitem__, default=None))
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
        x = x.detach().redistribute(placements=wanted)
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


def _check_distribution(table: Table, op: Any, tensors: Arguments, mesh: DeviceMesh) -> None:
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise ValueError(
                    f"linattn: all DTensors must be on one mesh, {mesh}, but {name} is on "
                    f"{x.device_mesh}"
                )
        elif op is table.forward and x.requires_grad:
            raise TypeError(
                f"linattn: beside DTensors, {name} must be one too, since it needs a gradient"
            )


def _check_states(states: Arguments, shapes: dict[str, _Shape], axes: Axes) -> None:
    """A step writes to its states' own shards, so it cannot redistribute them."""
    for name, x in states.items():
        if not isinstance(x, DTensor):
            raise TypeError(
                f"linattn: beside DTensors, {name} must be one too, since it is updated in place"
            )
        if x.placements != (wanted := tuple(shapes[name].placement(axis) for axis in axes)):
            raise ValueError(
                f"linattn: {name} is updated in place, and this step cannot be split as its "
                f"placements are, {x.placements}; it could run on {wanted}. Shared heads must "
                "divide by the ranks, and slots or cu_seqlens rule out splitting the rows"
            )


@torch.no_grad()  # autograd has seen the call already
def _run(table: Table, _: type, op: Any, types: Any, values: Any, named: Arguments) -> Any:
    description = DESCRIPTIONS[name_of(table.plain)]
    arguments = bind(op, values) | named
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    like = next(x for x in tensors.values() if isinstance(x, DTensor))
    mesh = like.device_mesh
    _check_distribution(table, op, tensors, mesh)

    def call(replaced: Arguments) -> dict[str, Tensor]:
        results = as_tuple(op(*(arguments | replaced).values()))
        return dict(zip(table.result_names(op), results, strict=False))

    # On the meta device, every rank refuses a wrong call alike, and names the whole shapes.
    wholes = call(
        {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()}
    )
    shapes = _shapes(description, arguments, tensors)
    # The table's arguments alone decide, so that the backward call is split as the forward was.
    deciding = [row.name for row in table.arguments if row.is_state or op is not table.step]
    own = {name: tensors[name] for name in deciding if name in tensors}
    axes = _choose_axes(
        mesh, shapes, {name: x for name, x in own.items() if isinstance(x, DTensor)}
    )
    if op is table.step:
        _check_states(own, shapes, axes)

    if mesh.get_coordinate() is None:  # this rank is outside the mesh, and holds empty shards
        results = {
            name: torch.empty_like(x.new_empty(0), device=like.device) for name, x in wholes.items()
        }
    else:
        results = call(
            {
                name: _shard_of(
                    replicated_like(x, like),
                    shapes[name],
                    axes,
                    is_gradient=name.startswith("grad_"),
                )
                for name, x in tensors.items()
            }
        )
    if op is table.step:
        torch.autograd.graph.increment_version(list(own.values()))
    assembled = []
    for name, shape in _shapes(description, arguments, wholes).items():
        placements = [shape.placement(axis, is_gradient=op is table.backward) for axis in axes]
        assembled.append(_assemble(results[name], mesh, placements, wholes[name]))
    return assembled[0] if len(assembled) == 1 else tuple(assembled)


def _register() -> torch.library.Library:
    library = torch.library.Library("linattn", "FRAGMENT")
    for table in read_tables("linattn"):
        for op in table.forms():
            torch.library.register_torch_dispatch(op, DTensor, partial(_run, table), lib=library)
    return library


_registrations = _register()
