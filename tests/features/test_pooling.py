import numpy as np
import pytest

from esslocal.features.encoding import QUANTIZATION_SCALE, EncodedFeatures, ImageFeatures
from esslocal.features.pooling import BoxPooler, make_pooling_regions

TEST_BOXES = np.array([[0.0, 0, 40, 24], [4, 8, 20, 16], [28, 4, 36, 20]])
POOLING_REGIONS = make_pooling_regions(2, 0.25)


def compute_rectangles(box):
    return (np.tile(box[:2], 2) + POOLING_REGIONS * np.tile(box[2:] - box[:2], 2)).astype(int)


def assert_pooled_values(encoding, pool_rectangle):
    """Compare `BoxPooler` on a 40 × 24 image with the reference `pool_rectangle`."""
    pooler = BoxPooler(ImageFeatures((40, 24), (encoding,)))
    expected = [list(map(pool_rectangle, compute_rectangles(box))) for box in TEST_BOXES]
    pooled = pooler.pool_boxes(TEST_BOXES, [POOLING_REGIONS])
    assert pooled == pytest.approx(np.reshape(expected, (3, -1)), abs=1e-4)


def test_grid_vectors_are_averaged_by_area():
    grid = np.random.default_rng(0).integers(-99, 99, (4, 5, 3), np.int8)
    xy = (np.indices((4, 5))[::-1].reshape(2, -1).T + 0.5) * (8, 6)
    pixels = grid.repeat(6, axis=0).repeat(8, axis=1) / QUANTIZATION_SCALE
    padded = np.pad(pixels, ((10, 10), (10, 10), (0, 0)))

    def pool_rectangle(rectangle):
        left, top, right, bottom = rectangle + 10
        return padded[top:bottom, left:right].mean(axis=(0, 1))

    encoding = EncodedFeatures(xy.astype(np.float32), np.zeros(20, np.int32), grid, 1)
    assert_pooled_values(encoding, pool_rectangle)


@pytest.mark.parametrize("length", [0, 3])
def test_words_and_vlad_residuals_are_summed_and_normalized(length):
    rng = np.random.default_rng(0)
    xy = np.column_stack([rng.random(200) * 40, np.sort(rng.random(200)) * 24]).astype(np.float32)
    words, vectors = (
        rng.integers(0, 4, 200, np.int32),
        rng.integers(-99, 99, (200, length), np.int8),
    )

    def pool_rectangle(rectangle):
        is_inside = ((rectangle[:2] <= xy) & (xy < rectangle[2:])).all(axis=1)
        values = vectors[is_inside] if length else np.ones((is_inside.sum(), 1))
        sums = np.eye(4)[words[is_inside]].T @ values
        roots = np.sign(sums) * np.sqrt(abs(sums))
        return roots / (np.sqrt(np.mean(roots**2)) or 1)

    assert_pooled_values(EncodedFeatures(xy, words, vectors, 4), pool_rectangle)
