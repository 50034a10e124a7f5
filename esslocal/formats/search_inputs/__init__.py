"""Readers of the files that `esslocal search` takes."""
