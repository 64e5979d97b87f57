"""Text for the examples."""

import re
from pathlib import Path
from pydoc_data.topics import topics


def paragraphs(*, are_prose: bool) -> str:
    """Those of Python's reference manual that start with a letter, or else all the others."""
    found = (re.sub(r"\s+", " ", p).strip() for t in topics.values() for p in t.split("\n\n"))
    # Each paragraph once: many topics repeat others.
    return "\n".join(dict.fromkeys(p for p in found if p[:1].isalpha() == are_prose))


def read(path: Path | None) -> bytes:
    """The file, or else Python's own reference manual."""
    if path is None:
        return paragraphs(are_prose=True).encode()
    try:
        return path.read_bytes()
    except OSError as error:
        raise SystemExit(error) from None
