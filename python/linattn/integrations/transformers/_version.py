"""Refuses an installation of ``transformers`` that linattn cannot work with."""

_OLDEST = (5, 25)  # also in pyproject.toml
_NEWEST_TESTED = (5, 27)


def _installed() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))


def is_tested() -> bool:
    return _installed() <= _NEWEST_TESTED


def require_transformers() -> None:
    import transformers

    if _installed() < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise ImportError(
            f"linattn needs transformers {oldest} or newer, but {transformers.__version__} is "
            f"installed. Run: pip install 'transformers>={oldest}'"
        )


def require_kernels() -> None:
    """``transformers`` depends on ``kernels``, and without it has no functions to replace."""
    require_transformers()
    from transformers.utils import is_kernels_available

    if not is_kernels_available():
        raise ImportError(
            "linattn needs the kernels package, in the version that transformers requires. "
            "Run: pip install transformers"
        )


def indexer_reads_documents() -> bool:
    """Before 5.26, indexed attention selects its keys across packed documents."""
    from transformers.utils import __version__  # torch.compile cannot import the lazy root module

    return not __version__.startswith("5.25.")
