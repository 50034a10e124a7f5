import json

import pytest

from esslocal.utils.json_cache import load_or_compute


def compute_lengths(keys):
    return [None if key == "failing" else len(key) for key in keys]


def test_only_missing_keys_are_computed_and_failures_are_not_cached(tmp_path):
    path = tmp_path / "cache"
    path.write_text('{"a": 0}')
    assert load_or_compute(path, ["a", "bb", "failing"], compute_lengths) == {"a": 0, "bb": 2}
    assert load_or_compute(path, ["a", "bb"], None) == json.loads(path.read_text())


@pytest.mark.parametrize(("max_unused", "expected"), [(0, "d"), (2, "bcd"), (5, "abcd")])
def test_the_oldest_unused_entries_are_evicted(tmp_path, max_unused, expected):
    for key in "abcd":
        load_or_compute(tmp_path / "cache", [key], compute_lengths, max_unused)
    assert list(json.loads((tmp_path / "cache").read_text())) == list(expected)


@pytest.mark.parametrize("content", [b"{", b"[1]", b"3", b"\xff"])
def test_a_corrupt_or_unwritable_cache_is_not_an_error(tmp_path, content):
    path = tmp_path / "cache"
    path.write_bytes(content)
    for cache_path in (path, path / "below a file", None):
        assert load_or_compute(cache_path, ["a"], compute_lengths) == {"a": 1}
