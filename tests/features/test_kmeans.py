import numpy as np
import pytest

from esslocal.features import kmeans


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(0, 4, 3), (1, 1, 1), (64, 59, 6), (65, 64, 7), (200, 128, 301)]
)
def test_assignment_matches_the_reference(n, d, k, dtype):
    rng = np.random.default_rng(0)
    points, centres = rng.normal(size=(n, d)).astype(dtype), rng.normal(size=(k, d)).astype("f4")
    expected = ((points[:, None].astype(float) - centres) ** 2).sum(axis=2).argmin(axis=1)
    np.testing.assert_array_equal(
        kmeans.assign_words(points, centres), expected.astype("i4"), strict=True
    )


def test_ties_go_to_the_first_centre():
    centres = np.tile(np.eye(5, dtype=np.float32), (3, 1))
    assert kmeans.assign_words(centres, centres).tolist() == [0, 1, 2, 3, 4] * 3


def test_near_ties_do_not_depend_on_batching():
    rng = np.random.default_rng(1)
    points = rng.random((300, 64), np.float32)
    centres = (rng.random(64) + 1e-7 * rng.normal(size=(50, 64))).astype(np.float32)
    batches = [kmeans.assign_words(batch, centres) for batch in np.split(points, [1, 8, 77, 270])]
    np.testing.assert_array_equal(np.concatenate(batches), kmeans.assign_words(points, centres))


@pytest.mark.parametrize("shape", [(0, 4), (3, 5)])
def test_centres_of_an_invalid_shape_are_rejected(shape):
    with pytest.raises(ValueError, match="cannot assign"):
        kmeans.assign_words(np.zeros((2, 4), np.float32), np.zeros(shape, np.float32))


def test_kmeans_is_deterministic_and_converges_to_the_cluster_means():
    points = np.random.default_rng(2).normal(size=(120, 3)).astype(np.float32)
    original_points = points.copy()
    centres, repeated_centres = (
        kmeans.fit_kmeans(points, 4, np.random.default_rng(3)) for _ in range(2)
    )
    labels = kmeans.assign_words(points, centres)
    np.testing.assert_allclose(centres, [points[labels == k].mean(0) for k in range(4)], atol=1e-5)
    np.testing.assert_allclose(centres, repeated_centres, atol=1e-6)
    np.testing.assert_array_equal(points, original_points)


@pytest.mark.parametrize("distinct_count", [0, 1, 3])
def test_kmeans_returns_no_more_centres_than_distinct_descriptors(distinct_count):
    points = np.eye(4, dtype=np.float16)[:distinct_count].repeat(20, axis=0)
    centres = kmeans.fit_kmeans(points, 10, np.random.default_rng(0))
    assert (centres.shape, centres.dtype) == ((distinct_count, 4), np.float32)
