"""A program that follows a release's manual keeps working, unless the changelog names the call.

The operators' schemas, which stored programs name, may only gain arguments.
"""

import json

import interface
import pytest
from pages import ROOT

FILES = sorted(ROOT.glob("tests/python/stored/*/interface.json"))
each_release = pytest.mark.parametrize("file", FILES, ids=lambda x: x.parent.name)


@each_release
def test_the_manuals_calls_and_the_schemas_stay(file):
    old, things = json.loads(file.read_text()), interface.public_things()
    schemas, changelog = interface.schemas(), (ROOT / "CHANGELOG.md").read_text()
    for name, parameters in old["calls"].items():
        if f"`{name}`" not in changelog:
            assert interface.keeps_call(parameters, things[name]), name
    for name, schema in old["schemas"].items():
        assert interface.keeps_schema(schema, schemas[name]), name


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda x, dim=0, *, eps=1, copy=True: None, True),
        (lambda x=None, *, eps=1: None, True),
        (lambda x, *, eps=2: None, False),
        (lambda x: None, False),
        (lambda y, *, eps=1: None, False),
        (lambda *, x, eps=1: None, False),
        (lambda dim=0, x=None, *, eps=1: None, False),
        (lambda x, *, dim, eps=1: None, False),
    ],
)
def test_a_changed_call_is_noticed(function, is_kept):
    assert interface.keeps_call(interface.parameters(lambda x, *, eps=1: None), function) == is_kept


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        (") ->", ", Tensor? slots=None) ->", True),
        (") ->", ", *, Tensor slots) ->", False),
        ("Tensor(a!) kv", "Tensor kv", False),
        ("bool is_causal", "Tensor? slots=None, bool is_causal", False),
        ("bool is_causal", "*, bool is_causal", False),
        ("=False", "=True", False),
        (", bool is_causal=False", "", False),
        ("SymInt keys", "int keys", False),
        ("keys", "length", False),
        ("-> Tensor", "-> (Tensor, Tensor)", False),
    ],
)
def test_a_changed_schema_is_noticed(before, after, is_kept):
    old = "linattn::step(Tensor(a!) kv, SymInt keys, bool is_causal=False) -> Tensor"
    assert interface.keeps_schema(old, old.replace(before, after)) == is_kept
