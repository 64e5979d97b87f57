"""The README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def fenced(page):
    """Each block of code, as its language and its text."""
    return re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for tag, text in fenced(page) if tag == language]
