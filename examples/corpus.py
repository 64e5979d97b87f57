"""Text for the examples."""

import re
from pathlib import Path
from pydoc_data.topics import topics


def read(path: Path | None) -> bytes:
    """The file, or else Python's own reference manual."""
    if path is None:
        paragraphs = (
            re.sub(r"\s+", " ", p).strip() for t in topics.values() for p in t.split("\n\n")
        )
        # Each paragraph once: many topics repeat others.
        return "\n".join(dict.fromkeys(p for p in paragraphs if p[:1].isalpha())).encode()
    try:
        return path.read_bytes()
    except OSError as error:
        raise SystemExit(error) from None
