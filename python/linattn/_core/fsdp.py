"""What layers and states need under FSDP: its parameters are shards, and it casts all inputs."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.dtensors import is_dtensor


@torch.no_grad()
def fill_(parameter: Any, values: Tensor) -> None:
    """Copy the whole ``values`` into a parameter. A sharded one takes its part of the first rank's,
    so all ranks must call this."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements)
    parameter.copy_(values)


def call_for_shape(function: Any, x: Tensor) -> Tensor:
    """``function(x)`` for the result's shape only. Zeros stand in for a module's sharded
    parameters, which are whole only while the sharded model runs."""
    parameters = function.named_parameters() if isinstance(function, nn.Module) else ()
    zeros = {name: x.new_zeros(y.shape, dtype=y.dtype) for name, y in parameters if is_dtensor(y)}
    y: Tensor = torch.func.functional_call(function, zeros, x) if zeros else function(x)
    return y


def keep_float32_through_casts(state: Any) -> None:
    """Make the float32 and float64 fields of this class of named tuples survive mixed precision.

    FSDP casts every tensor in a module's arguments and results, which would round a state's sums
    in every call. It rebuilds a named tuple from the cast fields alone, but a dataclass with
    ``dataclasses.replace``, which also passes on each ``InitVar``. So the class becomes a dataclass
    too, whose ``InitVar`` is the state before the cast.
    """
    make = state.__new__

    @functools.wraps(make)
    def new(cls: type, *fields: Tensor, _before_cast: Any = None, **named: Tensor) -> Any:
        made = make(cls, *fields, **named)
        return made if _before_cast is None else make(cls, *map(_unrounded, made, _before_cast))

    fields = [*state._fields, ("_before_cast", dataclasses.InitVar, None)]
    twin: Any = dataclasses.make_dataclass(state.__name__, fields, repr=False, eq=False)
    state.__dataclass_fields__ = twin.__dataclass_fields__
    state.__dataclass_params__ = twin.__dataclass_params__
    state._before_cast = property(lambda self: self)
    state.__new__ = staticmethod(new)


def _unrounded(cast: Any, before: Tensor) -> Any:
    is_wide = before.dtype in (torch.float32, torch.float64)
    is_rounded = is_wide and isinstance(cast, Tensor) and cast.itemsize < before.itemsize
    return before if is_rounded else cast
