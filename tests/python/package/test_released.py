"""A released signature or operator schema may be added to, and must not change otherwise."""

import copy
import json
from pathlib import Path

import pytest
from interface import breaks, describe

import linattn

STORED = Path(__file__).parents[1] / "stored"
FIRST = json.loads((STORED / "0.1.0" / "interface.json").read_text())


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("*/interface.json")), ids=lambda x: x.parent.name
)
def test_the_interface_has_only_grown(file):
    assert breaks(json.loads(file.read_text()), describe()) == []


@pytest.mark.parametrize(
    ("replacement", "is_break"),
    [
        (lambda self, indices, dim=0, *, copy=True: None, False),
        (lambda self, indices=None: None, False),
        (lambda self, rows: None, True),
        (lambda self, *, indices: None, True),
        (lambda self, indices, /: None, True),
        (lambda self, dim=0, indices=None: None, True),
        (lambda self, indices, dim: None, True),
        (lambda self, indices, *, dim: None, True),
        (lambda self: None, True),
        (None, True),
    ],
)
def test_a_changed_method_is_noticed(monkeypatch, replacement, is_break):
    monkeypatch.setattr(linattn.State, "select", replacement)
    assert breaks(FIRST, describe()) == ["linattn.State.select"] * is_break


def test_a_changed_default_a_lost_name_and_a_new_field_are_noticed(monkeypatch):
    monkeypatch.setitem(linattn.decode_step.__kwdefaults__, "eps", 0.0)
    monkeypatch.setattr(linattn.models, "__all__", set(linattn.models.__all__) - {"gla"})
    monkeypatch.setattr(linattn.State, "_fields", ("kv", "z", "length"))
    changed = ["linattn.State", "linattn.decode_step", "linattn.models.gla"]
    assert sorted(breaks(FIRST, describe())) == changed


@pytest.mark.parametrize(
    ("operator", "before", "after", "is_break"),
    [
        ("decode_step", ") ->", ", Tensor? slots=None) ->", False),
        ("decode_step", ") ->", ", *, Tensor slots) ->", True),
        ("decode_step", "Tensor(a!) kv", "Tensor kv", True),
        ("decode_step", "Tensor? log_decay", "Tensor? slots=None, Tensor? log_decay", True),
        ("linear_attention", "is_causal=False", "is_causal=True", True),
        ("linear_attention", "bool is_causal", "*, bool is_causal", True),
        ("linear_attention", ", Tensor? beta=None", "", True),
        ("_check_causal_mask", "SymInt keys", "int keys", True),
        ("_backward", "Tensor centre", "Tensor center", True),
        ("_forward", "-> (Tensor", "-> (Tensor, Tensor", True),
    ],
)
def test_a_changed_schema_is_noticed(operator, before, after, is_break):
    name, changed = f"linattn::{operator}.default", copy.deepcopy(FIRST)
    assert before in FIRST["schemas"][name]
    changed["schemas"][name] = FIRST["schemas"][name].replace(before, after)
    assert breaks(FIRST, changed) == [name] * is_break
