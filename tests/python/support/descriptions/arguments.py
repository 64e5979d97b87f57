"""A call's arguments, as one dict of tensors and options.

With the key "state", whose value may be None, the call also returns its final state. A state is a
tensor or a tuple of them, whose parts are named "state.kv", "state.z" and so on.
"""

import torch
from contract import F64

import linattn

FORMS = ("stateless", "empty", "given")  # no "state", a "state" of None, and a drawn one


def without(inputs, *names):
    return {name: x for name, x in inputs.items() if name not in names}


def in_form(inputs, form):
    """The call in one of FORMS."""
    forms = {"stateless": without(inputs, "state"), "empty": inputs | {"state": None}}
    return inputs if form == "given" else forms[form]


def parts(state):
    """The tensors of a state by name."""
    if isinstance(state, tuple | list):
        fields = getattr(state, "_fields", linattn.State._fields)
        return {f"state.{field}": x for field, x in zip(fields, state, strict=True)}
    return {} if state is None else {"state": state}


def tensors(inputs):
    """Every tensor by name, with the state in parts."""
    others = {name: x for name, x in without(inputs, "state").items() if torch.is_tensor(x)}
    return others | parts(inputs.get("state"))


def floating(inputs):
    return {name: x for name, x in tensors(inputs).items() if x.is_floating_point()}


def replace(inputs, changes):
    """The call with some of its `tensors` replaced."""
    replaced = inputs | {name: x for name, x in changes.items() if name in inputs}
    if isinstance(state := inputs.get("state"), tuple | list):
        kind = type(state) if hasattr(state, "_fields") else linattn.State
        replaced["state"] = kind(*[changes.get(name, x) for name, x in parts(state).items()])
    return replaced


def on_tensors(change, inputs):
    return replace(inputs, {name: change(x) for name, x in tensors(inputs).items()})


def on_state(change, inputs):
    return replace(inputs, {name: change(x) for name, x in parts(inputs.get("state")).items()})


def as_leaves(inputs):
    """The call on new leaves of the autograd graph, which share the tensors' memory."""
    return on_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs)


def for_reference(inputs):
    """The call in float64 on the CPU. On a GPU, a reference would launch many kernels a token."""
    return on_tensors(lambda x: x.to("cpu", F64 if x.is_floating_point() else x.dtype), inputs)


def attention_call(inputs, state=False, **options):
    """The call on a query, key and value. `state` is False for the call without one."""
    given = dict(zip(("query", "key", "value"), inputs, strict=True)) | options
    return given if state is False else given | {"state": state}
