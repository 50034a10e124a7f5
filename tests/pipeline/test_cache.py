"""The cache and its shards, with no work directory."""

from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from esslocal.pipeline import shards
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.workers import Workers
from esslocal.samples import Sample


def make_sample(pixel_value):
    sample = Sample.from_image(np.full((4, 5), pixel_value, np.uint8))
    return replace(sample, digest=f"{pixel_value:x}")


@pytest.mark.parametrize("threaded", [False, True])
def test_only_uncached_images_are_computed_at_any_position(tmp_path, threaded):
    computed_digests = []

    def compute_corners(samples):
        for sample in samples:
            computed_digests.append(sample.digest)
            yield {"corner": sample.pixels()[0, 0]}

    def load_corners(pixel_values, key=0):
        samples, cache = [*map(make_sample, pixel_values)], Cache(tmp_path, Workers(1))
        loaders = cache.load_or_compute_per_image("", samples, compute_corners, key, threaded)
        return [int(load()["corner"][0]) for load in loaders]

    assert load_corners(range(1, 41)) == [*range(1, 41)]
    assert len(list(tmp_path.glob("*/*.pack"))) == 3
    computed_digests.clear()
    assert load_corners([0, 40, 7, 0]) == [0, 40, 7, 0]
    assert computed_digests == ["0"]
    assert load_corners([7], key=1) == [7]
    assert computed_digests == ["0", "7"]


def test_arrays_of_any_dtype_and_shape_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    shapes = [(), (0, 3), (7,), (3, 5, 2), (301, 303)]
    expected = {
        f"key {dtype}": {
            str(shape): (rng.random(shape) * np.ones(()) * 99).astype(dtype).T for shape in shapes
        }
        for dtype in ("f2", "i1", "f8", "?")
    }
    shards.write_shard(tmp_path, expected.items())
    records = shards.find_records(tmp_path, [*expected, "absent"])
    assert records.keys() == expected.keys()
    for key, expected_arrays in expected.items():
        for name, array in records[key]().items():
            np.testing.assert_array_equal(array, expected_arrays[name], strict=True)
            assert array.flags.aligned
            assert not array.flags.writeable


def test_threaded_fit_uses_all_threads_and_resumes_from_its_checkpoint(tmp_path):
    def fit(journal):
        if (state := journal.restore()) is None:
            journal.save({"step": np.array(3)})
            raise KeyboardInterrupt
        return state | {"threads": np.array([pool["num_threads"] for pool in threadpool_info()])}

    cache = Cache(tmp_path, Workers(2))
    with pytest.raises(KeyboardInterrupt):
        cache.load_or_fit("", {"fit": fit}, 0, threaded=True)
    arrays = cache.load_or_fit("", {"fit": fit}, 0, threaded=True)[0]()
    assert (arrays["step"], max(arrays["threads"])) == (3, 2)
    assert not list(tmp_path.glob("*/*.resume"))
