"""User-facing diagnostics: the exception for invalid input, the logger and count formatting."""

import logging

log = logging.getLogger("esslocal")


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message is one line that says what to do."""


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`: `1 image`, `1,200 images`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
