"""What programs and stored files bind to: the manual's calls and the operators' schemas."""

import inspect
import re

import torch
from pages import PAGES

import linattn

NOT_THE_MANUAL = ("architecture.md", "CHANGELOG.md", "CONTRIBUTING.md")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def released():
    """The schemas, and each call that the manual names with the parameters that it names."""
    text = "\n".join(page.read_text() for page in PAGES if page.name not in NOT_THE_MANUAL)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))
    calls = {}
    for name, thing in public_things().items():
        # The signatures of compat are other packages', and its own tests compare them.
        if name.rpartition(".")[2] in words and callable(thing) and ".compat." not in name:
            calls[name] = [x for x in parameters(thing) if is_documented(x, words)]
    return {"calls": calls, "schemas": schemas()}


def is_documented(parameter, words):
    """One that may be given by position counts in any case, since it places those after it."""
    kind, name = re.split("[ =]", parameter)[:2]
    return kind != "KEYWORD_ONLY" or name in words


def schemas():
    """Of the operators on tensors, which are those that a graph can hold."""
    return {
        schema.name: str(schema)
        for schema in sorted(torch._C._jit_get_all_schemas(), key=str)
        if schema.name.startswith("linattn::") and "Tensor" in str(schema)
    }


def public_things(owner=linattn, path="linattn", methods=True):
    """What the modules export, and the methods that classes have from linattn, by dotted name."""
    names = owner.__all__ if inspect.ismodule(owner) else []
    if methods and inspect.isclass(owner):
        ours = [base for base in owner.__mro__ if base.__module__.startswith("linattn")]
        names = sorted({name for base in ours for name in vars(base) if not name.startswith("_")})
    things = {}
    for name in names:
        things[f"{path}.{name}"] = thing = getattr(owner, name)
        things |= public_things(thing, f"{path}.{name}", methods)
    return things


def parameters(function):
    """Each as "KIND name" or "KIND name=default"."""
    return [
        f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={x.default!r}")
        for x in inspect.signature(function).parameters.values()
    ]


def keeps_call(old, function):
    """Whether every call that the parameters `old` allowed still means the same."""
    # A required parameter may gain a default.
    new = [x.partition("=")[0] if x.partition("=")[0] in old else x for x in parameters(function)]
    old_order, new_order = ([x for x in xs if x.startswith(BY_POSITION)] for xs in (old, new))
    return (
        set(old) <= set(new)
        and new_order[: len(old_order)] == old_order
        and all("=" in x or x.startswith("VAR_") for x in set(new) - set(old))
    )


def keeps_schema(old, new):
    """Whether `new` is `old` with more arguments at the end, each with a default."""
    old, new = map(torch._C.parse_schema, (old, new))
    kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    shortened = torch._C.FunctionSchema(
        new.name, new.overload_name, kept, new.returns, False, False
    )
    return str(shortened) == str(old) and all(x.has_default_value() for x in added)
