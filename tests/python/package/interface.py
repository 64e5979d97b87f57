"""The interface that programs and stored files bind to, and what counts as breaking it."""

import inspect

import torch

import linattn

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    """The installed library's signatures, named tuples and operator schemas, as JSON data."""
    things = dict(public_things(linattn, "linattn"))
    return {
        "signatures": {name: parameters(x) for name, x in things.items()},
        "fields": {name: list(x._fields) for name, x in things.items() if hasattr(x, "_fields")},
        "schemas": {
            f"{schema.name}.{schema.overload_name or 'default'}": str(schema)
            for schema in sorted(torch._C._jit_get_all_schemas(), key=str)
            if schema.name.startswith("linattn::")
        },
    }


def public_things(owner, path):
    """What a module exports, or the methods that a class has from linattn, by dotted name."""
    if inspect.ismodule(owner):
        names = owner.__all__
    elif inspect.isclass(owner):
        ours = [base for base in owner.__mro__ if base.__module__.startswith("linattn")]
        names = sorted({name for base in ours for name in vars(base) if not name.startswith("_")})
    else:
        return
    for name in names:
        yield f"{path}.{name}", getattr(owner, name)
        yield from public_things(getattr(owner, name), f"{path}.{name}")


def parameters(thing):
    """Each as "KIND name" or "KIND name=default". None for what cannot be called."""
    if not callable(thing):
        return None
    return [
        f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={x.default!r}")
        for x in inspect.signature(thing).parameters.values()
    ]


def breaks(old, new):
    """The names in `old` that `new` has lost, or has changed by more than an addition."""
    extends = {"signatures": extends_signature, "fields": list.__eq__, "schemas": extends_schema}
    return [
        name
        for part, entries in old.items()
        for name, entry in entries.items()
        if name not in new[part] or not extends[part](entry, new[part][name])
    ]


def extends_signature(old, new):
    if old is None or new is None:
        return old == new
    # A required parameter may gain a default.
    new = [x.partition("=")[0] if x.partition("=")[0] in old else x for x in new]
    old_order, new_order = ([x for x in xs if x.startswith(BY_POSITION)] for xs in (old, new))
    return (
        set(old) <= set(new)
        and new_order[: len(old_order)] == old_order
        and all("=" in x or x.startswith("VAR_") for x in set(new) - set(old))
    )


def extends_schema(old, new):
    """Whether `new` is `old` with more arguments at the end, each with a default."""
    old, new = map(torch._C.parse_schema, (old, new))
    kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    shortened = torch._C.FunctionSchema(
        new.name, new.overload_name, kept, new.returns, False, False
    )
    return str(shortened) == str(old) and all(x.has_default_value() for x in added)
