"""Includes point one way: a folder may use only itself and the folders listed for it."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TORCH = ("ATen", "c10", "torch", "pybind11")
NOT_KERNELS = ("ops", "include", "python")


def may_include(folder):
    """The include paths' folders that the files of `folder` may name."""
    top, *rest = folder.split("/")
    if top not in ("cpu", "cuda"):  # base, or what the back ends share of an operator
        return rf"base|{top}(/.*)?"
    if not rest:
        return rf"base|{top}"
    if rest[0] == "tiles":
        return rf"base|{top}/tiles"
    return rf"base|{top}|{top}/tiles|({top}/)?{rest[0]}(/.*)?"


def wrong_includes(folder, text):
    ours = re.findall(r'#include "(.*)/[^/]*"', text)
    foreign = re.findall(r"#include <(\w+)/", text)
    allowed = may_include(folder)
    return [x for x in ours if not re.fullmatch(allowed, x)] + [x for x in foreign if x in TORCH]


def kernel_sources():
    for root, base in ((ROOT / "csrc", ROOT / "csrc"), (ROOT / "cuda", ROOT)):
        for file in root.rglob("*.*"):
            path = file.relative_to(base)
            if path.parts[0] not in NOT_KERNELS:
                yield path, file.read_text()


def test_includes_point_one_way():
    found = {str(path): wrong_includes(str(path.parent), text) for path, text in kernel_sources()}
    assert "cuda/tiles/fragments.cuh" in found
    assert {path: wrong for path, wrong in found.items() if wrong} == {}


def test_a_wrong_include_is_noticed():
    assert wrong_includes("cpu/tiles", '#include "attention/plan.h"') == ["attention"]
    assert wrong_includes("attention/rules", '#include "cpu/tiles/simd.h"') == ["cpu/tiles"]
    assert wrong_includes("cuda/conv", '#include "cuda/attention/work.h"') == ["cuda/attention"]
    assert wrong_includes("base", "#include <ATen/ATen.h>") == ["ATen"]


def test_only_its_own_files_read_the_delta_rules_gate():
    readers = {path.stem for path, text in kernel_sources() if re.search(r"\.beta\b", text)}
    assert readers == {"delta"}
