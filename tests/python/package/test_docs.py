"""The Python examples and the links in the README and the manual. test_libtorch.py runs the C++."""

import re

import pytest
from pages import PAGES, blocks, fenced


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for example in blocks(page, "python"):
        exec(compile(example, page, "exec"), scope)
    assert scope["out"].isfinite().all()


def test_no_block_escapes_its_test_under_another_tag():
    assert {tag for page in PAGES for tag, _ in fenced(page)} == {"python", "cpp", "cmake", "sh"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
